//! Finds the Linux kernel in a guest's memory, and reads its structures.
//!
//! Symbols come from the kernel's own kallsyms and layouts from its own BTF. This crate knows no
//! hypervisor and judges nothing. It is internal to exoscope, and its interface may change in any
//! release.

mod clock;
mod error;
mod kallsyms;
mod kernel;
mod list;
mod locate;
mod log;
mod look;
mod modules;
mod system;
mod tasks;
mod text;
pub mod x86;
mod xarray;

pub use clock::Time;
pub use error::{AttachError, LookError, Missing, Unreadable};
pub use kallsyms::{Symbol, Symbols};
pub use kernel::Kernel;
pub use list::{Damage, Walk};
pub use locate::{
    FoundBy, Search, attach, doubt_of_life, is_alive, is_superseded, is_tick, rests_in_kernel,
};
pub use log::*;
pub use look::Look;
pub use modules::{Module, ModuleCensus, ModuleSighting, ModuleState, ModuleTable, Modules};
pub use system::Phase;
pub use tasks::{
    Activity, Census, Process, ProcessName, ProcessState, ProcessTable, Sighting, TaskId, Tasks,
};
pub use text::GuestText;
