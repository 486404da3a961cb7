//! The log buffer.
