//! Breakpoints that are set from the hypervisor, and the decoding of system calls.
//!
//! This crate knows nothing of output. It is internal to exoscope, and its interface may change in
//! any release.

pub mod calls;
pub mod skip;
