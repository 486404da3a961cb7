//! Reads and watches a running Linux guest from its host, with no agent, no profile and no pause.
//!
//! A target is a guest's name, UUID or Proxmox VMID; `qmp:SOCKET`; `libvirt:NAME`; `xen:NAME` or
//! `xen:ID`; `pid:N` for the QEMU with that process id; or the path of a memory image or a guest's
//! RAM file.
//!
//! ```no_run
//! let mut guest = exoscope::Guest::open("web-1")?;
//! for process in guest.processes()?.rows {
//!     println!("{} {}", process.pid, process.name);
//! }
//! for finding in guest.check()?.findings {
//!     println!("{}: {}", finding.check, finding.summary);
//! }
//! # Ok::<(), exoscope::Error>(())
//! ```
//!
//! On Xen, opening a guest pauses each vCPU for a moment, to read its registers.
//!
//! [`Guest::read`], [`Guest::symbol`] and [`Object`] reach any memory and any structure. The crate's
//! `examples` folder has a whole program for each of these jobs.
//!
//! Every answer is read afresh, so there is no cache to flush. [`Watch`] follows a guest over time.
//! [`Trace`], [`Guard`] and [`Breakpoints`] stop it at calls, and are all that changes it.
//!
//! The first file that is mapped installs a handler for SIGBUS, so that a file which shrinks is an
//! error. Faults elsewhere go to the handler that was there before. Each open Xen guest has a thread,
//! which releases its memory when it dies.
// What only scanning uses is compiled, and checked, in the whole library.
#![cfg_attr(feature = "lean", allow(dead_code))]

mod armed;
mod boots;
mod breakpoints;
mod draft;
mod dump;
#[cfg(not(feature = "lean"))]
mod engines;
mod error;
mod export;
mod extract;
mod files;
#[cfg(not(feature = "lean"))]
mod guard;
mod guest;
mod holders;
mod hooks;
mod info;
#[doc(hidden)]
pub mod internal;
mod listing;
mod log;
mod maps;
mod memory;
mod object;
#[cfg(not(feature = "lean"))]
mod scan;
mod sockets;
mod symbols;
mod trace;
mod vcpus;
mod watch;
mod xen;

pub use breakpoints::Breakpoints;
pub use dump::*;
#[cfg(not(feature = "lean"))]
pub use engines::{Rules, Scanner};
pub use error::{Error, ErrorKind, Result};
pub use exoscope_detect::{
    AllowList, AllowListError, CheckName, CheckOptions, Event, Fact, FileUse, Finding, Hook,
    Report, Severity,
};
pub use exoscope_hooks::{
    Argument, Breakpoint, BreakpointOptions, Call, Filter, Hiding, Hit, Method, Setup, Site, Value,
};
pub use exoscope_linux::{
    Caller, Endpoint, FileKind, GuestText, KernelFile, KernelFileError, Mechanism, Module,
    ModuleState, Origin, Process, ProcessName, ProcessState, Profile, ProfileError, Protocol,
    Purpose, Socket, SocketState, TypesFrom,
};
pub use exoscope_memory::Architecture;
pub use exoscope_memory::x86_64::RegisterSet;
#[cfg(not(feature = "lean"))]
pub use exoscope_scan::{Counts, Hold, Judge, OpenFilter, Policy, ScannerOptions, Unscanned};
pub use exoscope_sources::{Vm, vms};
pub use extract::{Exhibit, Extraction, Part};
pub use files::Descriptor;
#[cfg(not(feature = "lean"))]
pub use guard::{Guard, GuardEvent, GuardOptions};
pub use guest::{Guest, OpenOptions};
pub use info::Info;
pub use listing::{Listing, ProcessOutline};
pub use log::*;
pub use maps::Mapping;
pub use memory::Space;
pub use object::{Object, Shape};
#[cfg(not(feature = "lean"))]
pub use scan::Scan;
pub use sockets::HeldSocket;
pub use symbols::Symbol;
pub use trace::{Trace, TraceEvent, TraceOptions};
pub use vcpus::Pause;
pub use watch::{Watch, WatchOptions};
pub use xen::{Xen, xen};
