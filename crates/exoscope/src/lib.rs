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
//! Every answer is read afresh, so there is no cache to flush. [`Watch`] follows a guest over time.
//! [`Trace`], [`Guard`] and [`Breakpoints`] stop it at calls, and are all that changes it.
//!
//! The first file that is mapped installs a handler for SIGBUS, so that a file which shrinks is an
//! error. Faults elsewhere go to the handler that was there before. Each open Xen guest has a thread,
//! which releases its memory when it dies.

mod armed;
mod boots;
mod breakpoints;
mod draft;
mod dump;
mod engines;
mod error;
mod extract;
mod files;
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
mod scan;
mod sockets;
mod trace;
mod watch;
mod xen;

pub use breakpoints::Breakpoints;
pub use dump::*;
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
pub use exoscope_scan::{Counts, Hold, Judge, OpenFilter, Policy, ScannerOptions, Unscanned};
pub use exoscope_sources::{Vm, vms};
pub use extract::{Exhibit, Extraction, Part};
pub use files::Descriptor;
pub use guard::{Guard, GuardEvent, GuardOptions};
pub use guest::{Guest, OpenOptions};
pub use info::Info;
pub use listing::Listing;
pub use log::*;
pub use maps::Mapping;
pub use scan::Scan;
pub use sockets::HeldSocket;
pub use trace::{Trace, TraceEvent, TraceOptions};
pub use watch::{Watch, WatchOptions};
pub use xen::{Xen, xen};
