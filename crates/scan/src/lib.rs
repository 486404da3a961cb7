//! Scans a guest's files as they are used, and the memory of its processes.
//!
//! This crate knows nothing of output. It is internal to exoscope, and its interface may change in
//! any release.

mod engine;
mod guard;
mod process;
mod scanner;
mod spool;

pub use engine::{EngineError, Judge, Rules};
pub use guard::{Counts, Desk, Hold, Notice, OpenFilter, Policy, Unscanned};
pub use process::{Coverage, ProcessScan};
pub use scanner::{Scanner, ScannerOptions};
