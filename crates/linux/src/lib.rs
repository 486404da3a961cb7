//! Finds the Linux kernel in a guest's memory, and reads its structures.
//!
//! Symbols come from the kernel's own kallsyms and layouts from its own BTF, or else from its code
//! and data, or from a profile. This crate knows no
//! hypervisor and judges nothing. It is internal to exoscope, and its interface may change in any
//! release.

mod allowance;
mod clock;
mod code;
mod cpus;
mod error;
mod fs;
mod happening;
mod helpers;
mod hooks;
mod infer;
mod kallsyms;
mod kernel;
mod knowledge;
mod list;
mod locate;
mod log;
mod look;
mod maple;
mod modules;
mod net_namespaces;
mod nodes;
mod operations;
mod profile;
mod sockets;
mod spaces;
mod syscalls;
mod system;
mod tasks;
mod text;
mod variables;
mod vmlinuz;
pub mod x86;
mod xarray;

pub use clock::Time;
pub use code::{
    CodeMap, FtraceOps, FtraceState, Image, Kprobe, MappedModule, Owner, Site, SiteKind,
    thunk_register, whole_pages,
};
pub use cpus::Cpu;
pub use error::{AttachError, LookError, Missing, Unreadable};
pub use fs::{
    Checkpoint, Dentry, File, FileKind, Files, Inode, Intent, Mount, Mounts, NameCache, OpenFile,
    PageCache, Place, Purpose, Stamp, Stance, Stored,
};
pub use happening::Happening;
pub use helpers::Helper;
pub use hooks::{Attachment, Attachments, BpfProgram, Handler, HookSite, Mechanism};
pub use kallsyms::{Symbol, Symbols};
pub use kernel::Kernel;
pub use knowledge::{Origin, TypesFrom};
pub use list::{Damage, Walk};
pub use locate::{
    FoundBy, Search, attach, bios_clock, doubt_of_life, has_successor, is_alive, is_superseded,
    is_tick, refit, rests_in_kernel,
};
pub use log::*;
pub use look::Look;
pub use modules::{
    Module, ModuleCensus, ModuleMemory, ModuleSighting, ModuleState, ModuleTable, Modules,
    RegionKind,
};
pub use operations::{Role, Slot, SlotFaults, Subject};
pub use profile::{Profile, ProfileError, WrongProfile};
pub use sockets::{Endpoint, Protocol, Socket, SocketState, Sockets};
pub use spaces::{Content, Outline, Region, Space, Spaces};
pub use syscalls::{Calls, SyscallTable};
pub use system::Phase;
pub use tasks::{
    Activity, Bearer, Caller, Census, Credentials, CredentialsReader, Holdings, Motion, Process,
    ProcessName, ProcessState, ProcessTable, Sighting, TaskId, Tasks,
};
pub use text::GuestText;
pub use vmlinuz::{KernelFile, KernelFileError, Reference, WrongKernel};
