//! The kernel's log.
