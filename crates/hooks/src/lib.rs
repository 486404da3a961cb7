//! Breakpoints that are set from the hypervisor, and the decoding of system calls.
//!
//! This crate knows nothing of output. It is internal to exoscope, and its interface may change in
//! any release.

mod backend;
mod callbacks;
mod calls;
mod code;
mod control;
mod error;
mod exact;
mod gate;
mod options;
mod owner;
mod qemu;
mod runner;
mod sight;
mod site;
mod skip;
mod trace;
mod traps;
mod xen;

pub use callbacks::{Breakpoint, Callbacks};
pub use calls::{Argument, Value};
pub use control::{Control, Driver, Fate, Reply, Role, Stopped};
pub use error::Fault;
pub use exact::Happenings;
pub use gate::{Keeper, Visitor, keep_gates};
pub use options::{BreakpointOptions, Hiding, Method};
pub use runner::{Session, Subject, lock};
pub use sight::Hit;
pub use site::Site;
pub use trace::{Call, Filter, Tracer};
pub use traps::{Setup, vet_host};
