//! What the user can choose about breakpoints.

use std::fmt;
use std::path::PathBuf;

use exoscope_linux::Profile;

/// How the instruction beneath a breakpoint comes to run. The cheapest is first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Method {
    /// exoscope carries it out, by changing the vCPU's registers.
    Skip,
    /// Xen emulates it.
    Emulation,
    /// The vCPU steps through it in a clean view of memory, and Xen switches back by itself.
    Altp2mFast,
    /// It is put back for one step. On Xen, other vCPUs can pass unseen meanwhile.
    Repair,
    /// The vCPU steps through it in a clean view of memory, and exoscope switches back.
    Altp2m,
}

/// How breakpoints are kept from a guest that reads its own code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Hiding {
    /// On Xen, each read of a trapped page is answered with the original bytes.
    Answer,
    /// On Xen, the trap lies in a copy of the page, and each read runs in a view without it.
    View,
    /// On QEMU, the trap is a hardware breakpoint and not in memory at all.
    Hardware,
    /// The guest may read them.
    Off,
}

/// How to set breakpoints. Start from the default and change fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct BreakpointOptions {
    /// The method for every site. By default, each gets the cheapest that is safe there.
    pub method: Option<Method>,
    /// The way to hide them. By default it is the best that the host has, which may be none.
    pub hiding: Option<Hiding>,
    /// Whether to go on with a method that can miss calls, an unhidden breakpoint in a process, or an address that seems to lie inside an
    /// instruction.
    pub force: bool,
    /// The Unix socket of QEMU's GDB stub. By default, it is found or one is started.
    pub gdb: Option<PathBuf>,
    /// A description of the kernel, which one that has no BTF needs.
    pub profile: Option<Profile>,
}

impl Method {
    /// All of them.
    pub const ALL: &[Self] =
        &[Self::Skip, Self::Emulation, Self::Altp2mFast, Self::Repair, Self::Altp2m];

    /// Its name on the command line.
    pub fn name(self) -> &'static str {
        ["skip", "emulation", "altp2m-fast", "repair", "altp2m"][self as usize]
    }
}

impl Hiding {
    /// All of them.
    pub const ALL: &[Self] = &[Self::Answer, Self::View, Self::Hardware, Self::Off];

    /// Its name on the command line.
    pub fn name(self) -> &'static str {
        ["answer", "view", "hardware", "off"][self as usize]
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl fmt::Display for Hiding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
