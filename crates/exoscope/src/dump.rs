//! Writes a memory image.
