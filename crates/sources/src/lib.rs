//! Guest memory from images and hypervisors, and the discovery of guests.
//!
//! This crate knows nothing of what a guest runs. It is internal to exoscope, and its interface
//! may change in any release.

mod error;
mod guardian;
mod image;
mod loan;
mod meter;
mod qemu;
mod ram;
mod scout;
mod target;
mod traps;
mod wire;
mod xen;

use std::path::PathBuf;

use exoscope_memory::{Paused, Refusal, Source};

pub use error::{OpenError, OpenErrorKind};
pub use image::{Context, Plan, Progress, open_bytes};
pub use loan::{Borrower, Lender, Lent};
pub use meter::pages_mapped;
pub use qemu::{Kind, Stub, StubDoor};
pub use scout::{Machine, Scout};
pub use target::{Vm, open, open_with, vms};
pub use traps::{Door, Waker};
pub use wire::{SharedPages, Wire};
pub use xen::{
    Abilities, Action, Answer, Cause, Claimed, DirtyLog, Frame, LogReading, Lookout, MAX_READ,
    Monitor, MonitorDoor, Request, Rights, Vchan, View, Violation, XenHost, vms as xen_vms,
    xen_host,
};

/// A target that has been opened.
pub struct Opened {
    /// What can be read from it.
    pub source: Source,
    /// The way to its breakpoints, if it is a live guest.
    pub door: Option<Door>,
    /// The file that was opened, until its writer has been looked for.
    file: Option<PathBuf>,
    /// Its RAM, if all of that is in files.
    files: Option<ram::RamFiles>,
}

impl Opened {
    /// The process that runs it, if that is a QEMU.
    pub fn pid(&self) -> Option<i32> {
        if let Some(Door::Qemu(door)) = &self.door { Some(door.pid) } else { None }
    }

    /// Pauses the guest in whichever way there is. One that does not run, or an image, gives nothing.
    pub fn hold(&self) -> Result<Option<Box<dyn Paused>>, Refusal> {
        match (&self.source.pause, self.libvirt_domain(), &self.source.presence) {
            (Some(pause), ..) => pause.pause(),
            (None, Some(domain), _) => qemu::libvirt::pause(domain),
            (None, None, None) => Ok(None),
            (None, None, Some(_)) => Err(Refusal::new(
                "that needs a free QMP socket, or the system's libvirt",
                "name the guest, or give qmp:SOCKET; QEMU takes several -qmp options",
            )),
        }
    }

    /// Makes a file a live source if it is the RAM of a running guest, which may be booting or may
    /// go away. This reads the host's whole list of processes, so it is left to those who need it.
    pub fn find_writer(&mut self) {
        let Some(file) = self.file.take() else { return };
        let writer = qemu::processes().into_iter().find(|process| process.holds_open(&file));
        let Some(writer) = writer else { return };
        self.source.presence = writer.presence().ok().map(|presence| Box::new(presence) as _);
        self.source.cpu_clocks = qemu::cpu_clocks(&writer);
        self.door = Some(Door::Qemu(StubDoor::new(&writer, None)));
    }
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        cases: 2000,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
