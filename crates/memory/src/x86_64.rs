//! The registers of x86 processors.

mod context;
mod register_set;

pub use self::context::Context;
pub use self::register_set::{GENERAL, RegisterSet};
use crate::{PageTables, Paging, VirtAddr};

/// The one-byte breakpoint.
pub const INT3: u8 = 0xcc;

const CR0_PAGING: u64 = 1 << 31;
const CR4_PAE: u64 = 1 << 5;
const CR4_FIVE_LEVELS: u64 = 1 << 12;

/// The state of one vCPU. What its source does not give is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Vcpu {
    /// The hypervisor's number for it, from 0.
    pub index: u32,
    /// Says whether paging is on.
    pub cr0: u64,
    /// Names the top-level table.
    pub cr3: u64,
    /// Says how deep the tables are.
    pub cr4: u64,
    /// Where its interrupt table lies. A PV guest has none of its own.
    pub idt_base: Option<VirtAddr>,
    /// Where `syscall` leads: LSTAR, or a PV guest's callback.
    pub syscall_entry: Option<VirtAddr>,
    /// The instruction that it runs next.
    pub instruction_pointer: Option<VirtAddr>,
    /// Whether it waits for an interrupt.
    pub is_halted: Option<bool>,
    /// Whether it takes interrupts.
    pub interrupts_enabled: Option<bool>,
    /// Whether it is in system management mode, where the registers are the firmware's.
    pub in_smm: Option<bool>,
}

impl Vcpu {
    /// The bit of RFLAGS that lets interrupts in.
    pub const INTERRUPT_FLAG: u64 = 1 << 9;

    /// The tables that this vCPU uses, unless it is in a mode that no 64-bit kernel runs in.
    pub fn page_tables(self) -> Option<PageTables> {
        let paging = Paging::x86_64(self.cr4 & CR4_FIVE_LEVELS != 0);
        (self.cr0 & CR0_PAGING != 0 && self.cr4 & CR4_PAE != 0).then(|| self.tables_as(paging))
    }

    /// The tables that it uses if its kernel has 32 bits, unless paging is off.
    pub fn narrow_page_tables(self) -> Option<PageTables> {
        let paging = if self.cr4 & CR4_PAE == 0 { Paging::X86 } else { Paging::X86_PAE };
        (self.cr0 & CR0_PAGING != 0).then(|| self.tables_as(paging))
    }

    fn tables_as(self, paging: Paging) -> PageTables {
        PageTables { root: paging.root_in(self.cr3), paging }
    }
}
