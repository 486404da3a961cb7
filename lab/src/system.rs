//! A full Debian system.
