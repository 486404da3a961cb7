//! The emulated machine under Xen.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};

use super::bochs::{self, Bochs};
use super::{XEN_MIB, emulator};
use crate::lines::PATIENCE;
use crate::{Guest, KernelFiles, Shell};

const BOCHS_MIB: u64 = 2048;

/// Whose virtualization the machine has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Processor {
    /// AMD's, on QEMU. No breakpoint of a guest reaches dom0.
    #[default]
    Amd,
    /// Intel's, on Bochs, which is much slower. There is one processor, whose TSC counts
    /// instructions.
    Intel,
}

impl Processor {
    /// Fetches its emulator, unless the cache has it.
    pub fn fetch(self) -> Result<()> {
        match self {
            Self::Amd => emulator::BUILD.files().map(drop),
            Self::Intel => bochs::packages::program(None).map(drop),
        }
    }

    pub(super) fn dom0_mib(self, guest_mib: u64) -> Result<u64> {
        match (self, BOCHS_MIB.saturating_sub(XEN_MIB + guest_mib)) {
            (Self::Amd, _) => Ok(1536),
            // Its boot takes longer with each page. The most leaves room for a saved guest.
            (Self::Intel, left @ 512..) => Ok(left.min(768)),
            _ => bail!("Bochs has {BOCHS_MIB} MiB, too few for guests of {guest_mib}; use QEMU"),
        }
    }

    pub(super) fn xen_arguments(self) -> &'static str {
        match self {
            // Without these, emulation corrupts the vector registers of every domain.
            Self::Amd => "spec-ctrl=no,eager-fpu=1",
            // Xen fails with Bochs's virtual APIC, and spins in its sleep states. Mitigations would
            // add to every count.
            Self::Intel => "altp2m=1 apicv=0 cpuidle=0 spec-ctrl=no xpti=no pv-l1tf=no",
        }
    }
}

/// What a machine boots.
pub(super) struct Boot {
    pub(super) xen: PathBuf,
    pub(super) xen_arguments: String,
    pub(super) kernel: KernelFiles,
    pub(super) linux_arguments: String,
    pub(super) initramfs: PathBuf,
    pub(super) mib: u64,
}

/// A machine that runs.
pub(super) enum Machine {
    Qemu(Guest),
    Bochs(Bochs),
}

impl Machine {
    pub(super) fn processor(&self) -> Processor {
        match self {
            Self::Qemu(_) => Processor::Amd,
            Self::Bochs(_) => Processor::Intel,
        }
    }

    pub(super) fn shell(&self) -> &Shell {
        match self {
            Self::Qemu(qemu) => qemu,
            Self::Bochs(bochs) => &bochs.shell,
        }
    }

    pub(super) fn folder(&self) -> &Path {
        match self {
            Self::Qemu(qemu) => qemu.folder(),
            Self::Bochs(bochs) => bochs.folder(),
        }
    }

    /// Opens the host's end of a port.
    pub(super) fn connect(&self, port: usize) -> Result<UnixStream> {
        match self {
            Self::Qemu(qemu) => Ok(UnixStream::connect(qemu.folder().join(format!("port{port}")))?),
            Self::Bochs(bochs) => bochs.connect(port),
        }
    }

    /// The redirections that put a command's input and output on dom0's end of a port.
    pub(super) fn redirections(&self, port: usize) -> String {
        match self {
            Self::Qemu(_) => format!("<>/dev/vport0p{port} >&0"),
            Self::Bochs(_) => format!("</dev/vport0p{port} >/dev/vport0p{port}.out"),
        }
    }

    /// How long to wait for a port, whose lines may come through two layers of emulation.
    pub(super) fn patience(&self) -> Duration {
        match self {
            Self::Qemu(_) => 4 * PATIENCE,
            Self::Bochs(_) => bochs::PATIENCE,
        }
    }
}
