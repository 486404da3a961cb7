use exoscope_linux::{GuestText, Module, Process};

use crate::{CheckName, Finding, Hook};

/// Something that a watcher saw.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The baseline is taken, at the start and after each reboot.
    #[non_exhaustive]
    Attached {
        /// The kernel's release.
        kernel: GuestText,
        /// How many processes there are.
        processes: usize,
        /// How many modules there are.
        modules: usize,
    },
    /// A process has started, or has replaced its program.
    #[non_exhaustive]
    ProcessStart {
        /// The process.
        process: Process,
        /// Whether it was known already, with another program.
        exec: bool,
    },
    /// A process is gone. Its fields are those of its start, with the command line cut at 1 KiB.
    ProcessExit(Process),
    /// A module has been loaded.
    ModuleLoad(Module),
    /// A module has been removed.
    ModuleUnload(Module),
    /// Somebody has hooked the kernel through one of its tracing mechanisms.
    HookAttach(Hook),
    /// A hook has been removed.
    HookDetach(Hook),
    /// A condition has been confirmed. It is reported once.
    Finding(Finding),
    /// A finding's condition has ended.
    #[non_exhaustive]
    Cleared {
        /// The finding's id.
        id: String,
        /// The check that found it.
        check: CheckName,
    },
    /// The guest has stopped running.
    #[non_exhaustive]
    Paused {
        /// How that is known.
        reason: String,
    },
    /// The guest runs again.
    Resumed,
    /// The guest has left its kernel behind. [`Event::Attached`] follows once the next is up.
    Rebooted,
    /// The hypervisor has saved the guest, or moved it to another host. The watch waits for it.
    Saved,
    /// The guest that was saved runs again, in the same boot. What it did meanwhile follows.
    Restored,
    /// The guest has panicked, or the hypervisor has stopped it for a fault. The watch waits for its restart.
    Crashed,
    /// The guest can no longer be read. This is the last event.
    #[non_exhaustive]
    Detached {
        /// Why.
        reason: String,
    },
    /// Something limits what the watcher sees.
    Warning(String),
}
