//! The registers of a vCPU that has stopped at a trap.

use super::{CR0_PAGING, Vcpu};
use crate::{PageTables, VirtAddr};

/// The registers of a vCPU that has stopped. Only the first three can be changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Context {
    /// In the order of their encoding: RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI, then R8 to R15.
    pub general: [u64; 16],
    /// The instruction that it runs next.
    pub rip: u64,
    /// Its flags.
    pub rflags: u64,
    /// Names the top-level table.
    pub cr3: u64,
    /// Says how deep the tables are, and which protections are on.
    pub cr4: u64,
    /// The base of FS.
    pub fs_base: u64,
    /// The base of GS.
    pub gs_base: u64,
    /// The base that `swapgs` would give GS.
    pub other_gs_base: u64,
    /// Whether it runs at privilege level 3.
    pub is_user: bool,
    /// Whether it runs 64-bit code.
    pub is_64_bit: bool,
    /// Whether the guest is known to have a debug register in use.
    pub has_watchpoints: bool,
}

impl Context {
    /// The place of RAX in [`Self::general`].
    pub const RAX: usize = 0;
    /// The place of RSP.
    pub const RSP: usize = 4;
    /// The places of a function's integer arguments, by the System V convention.
    pub const ARGUMENTS: [usize; 6] = [7, 6, 2, 1, 8, 9];

    /// The tables that it uses, if they are of the 64-bit kind.
    pub fn page_tables(&self) -> Option<PageTables> {
        Vcpu { cr0: CR0_PAGING, cr3: self.cr3, cr4: self.cr4, ..Vcpu::default() }.page_tables()
    }

    /// Its stack pointer.
    pub fn stack(&self) -> VirtAddr {
        VirtAddr(self.general[Self::RSP])
    }

    /// The integer arguments of a 64-bit function at its start.
    pub fn arguments(&self) -> [u64; 6] {
        Self::ARGUMENTS.map(|index| self.general[index])
    }
}
