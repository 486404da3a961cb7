//! x86-64 paging, as in volume 3 of Intel's manual.

mod context;
mod survey;

use std::ops::Range;

pub use self::context::Context;
pub use self::survey::{LeafTable, Survey};
use crate::{CHUNK_SIZE, PAGE_SIZE, PhysAddr, ReadError, View, VirtAddr};

/// The one-byte breakpoint.
pub const INT3: u8 = 0xcc;

const PRESENT: u64 = 1 << 0;
const WRITABLE: u64 = 1 << 1;
const USER: u64 = 1 << 2;
const ACCESSED: u64 = 1 << 5;
const DIRTY: u64 = 1 << 6;
const LARGE: u64 = 1 << 7;
const PROTECTION_KEY: u64 = 0xf << 59;
const NO_EXECUTE: u64 = 1 << 63;
/// The address bits of an entry, and of CR3, whose low bits may hold a PCID.
const FRAME: u64 = 0x000f_ffff_ffff_f000;

const CR0_PAGING: u64 = 1 << 31;
const CR4_PAE: u64 = 1 << 5;
const CR4_FIVE_LEVELS: u64 = 1 << 12;

/// The span of one last-level table, or of one 2 MiB page.
pub(crate) const REGION_SIZE: u64 = CHUNK_SIZE;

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
        let levels = if self.cr4 & CR4_FIVE_LEVELS == 0 { Levels::Four } else { Levels::Five };
        (self.cr0 & CR0_PAGING != 0 && self.cr4 & CR4_PAE != 0)
            .then_some(PageTables { root: PhysAddr(self.cr3 & FRAME), levels })
    }
}

/// How deep page tables are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Levels {
    /// 48-bit addresses.
    Four = 4,
    /// 57-bit addresses.
    Five = 5,
}

/// A tree of page tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PageTables {
    /// The top-level table.
    pub root: PhysAddr,
    /// Their depth.
    pub levels: Levels,
}

/// Adjacent pages with the same rights, which are adjacent in physical memory too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Mapping {
    /// Where they start.
    pub start: VirtAddr,
    /// Where they start in physical memory.
    pub physical: PhysAddr,
    /// How many bytes they hold.
    pub len: u64,
    /// Whether their last-level entries allow writes.
    pub writable: bool,
    /// Whether their last-level entries allow execution.
    pub executable: bool,
}

/// Where a page of a process is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Residence {
    /// In memory, at this address.
    At(PhysAddr),
    /// Its entry, which covers this many bytes, is empty: it was never used, or its contents were dropped.
    Vacant(u64),
    /// Its entry is the operating system's own note, as for a page in swap. The entry comes with
    /// the number of bytes that it stands for.
    Noted(u64, u64),
}

/// Where an address leads, with the rights that all levels of the tables agree on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reach {
    /// The physical address.
    pub at: PhysAddr,
    /// Whether it is user mode's.
    pub is_user: bool,
    /// Whether it can be executed.
    pub is_executable: bool,
    /// Whether a load depends on no protection key, and would leave the tables as they are.
    pub loads_plainly: bool,
    /// Whether a store is allowed, and the same holds.
    pub stores_plainly: bool,
}

/// How one aligned 2 MiB of virtual addresses is mapped: a directory entry, real or equivalent.
#[derive(Clone, Copy)]
pub(crate) struct Region(u64);

impl Region {
    /// Where it starts in physical memory, if it is all in one piece.
    pub(crate) fn large_page(self) -> Option<PhysAddr> {
        (self.0 & LARGE != 0).then_some(PhysAddr(self.0 & FRAME))
    }

    #[inline(always)]
    pub(crate) fn translate(self, view: &View<'_>, at: VirtAddr) -> Result<PhysAddr, ReadError> {
        if self.0 & LARGE != 0 {
            return Ok(PhysAddr(self.0 & FRAME) + at.0 % REGION_SIZE);
        }
        Ok(PhysAddr(entry(view, PhysAddr(self.0 & FRAME), at, 1)? & FRAME) + at.page_offset())
    }
}

impl PageTables {
    pub(crate) fn region(self, view: &View<'_>, at: VirtAddr) -> Result<Region, ReadError> {
        self.ensure_canonical(at)?;
        let mut found = self.root.0;
        for level in (2..=self.levels as u32).rev() {
            found = entry(view, PhysAddr(found & FRAME), at, level)?;
            if found & LARGE != 0 {
                if level > 3 {
                    return Err(ReadError::Unmapped(at));
                }
                // In a large page's entry, the low frame bits select a memory type.
                let within = (span(level) - 1) & FRAME;
                return Ok(Region(found & !within | at.0 & within & !(REGION_SIZE - 1)));
            }
        }
        Ok(Region(found))
    }

    #[inline]
    fn ensure_canonical(self, at: VirtAddr) -> Result<(), ReadError> {
        let unused_bits = 64 - span(self.levels as u32 + 1).ilog2();
        let is_canonical = ((at.0 << unused_bits) as i64 >> unused_bits) as u64 == at.0;
        if is_canonical { Ok(()) } else { Err(ReadError::Unmapped(at)) }
    }

    /// Walks the tables as the processor would, and remembers nothing.
    pub fn reach(self, view: &View<'_>, at: VirtAddr) -> Result<Reach, ReadError> {
        self.ensure_canonical(at)?;
        let (mut found, mut level) = (self.root.0, self.levels as u32);
        let (mut in_all, mut in_any) = (!0, 0);
        loop {
            found = entry(view, PhysAddr(found & FRAME), at, level)?;
            // Page-table isolation forbids execution at the top of the kernel's copy of a process's tables.
            let is_top = level == self.levels as u32;
            (in_all, in_any) = (in_all & found, if is_top { 0 } else { in_any | found });
            if level == 1 || found & LARGE != 0 {
                break;
            }
            level -= 1;
        }
        let within = span(level) - 1;
        let loads_plainly = level <= 3 && found & (ACCESSED | PROTECTION_KEY) == ACCESSED;
        Ok(Reach {
            at: PhysAddr(found & FRAME & !within | at.0 & within),
            is_user: in_all & USER != 0,
            is_executable: in_any & NO_EXECUTE == 0,
            loads_plainly,
            stores_plainly: loads_plainly && in_all & WRITABLE != 0 && found & DIRTY != 0,
        })
    }

    /// Where the byte at an address is, or why it is nowhere.
    pub fn residence(self, view: &View<'_>, at: VirtAddr) -> Result<Residence, ReadError> {
        let (mut table, mut level) = (self.root, self.levels as u32);
        loop {
            let found: u64 = view.word(table + at.0 / span(level) % 512 * 8)?;
            if found & PRESENT == 0 {
                return Ok(if found == 0 {
                    Residence::Vacant(span(level))
                } else {
                    Residence::Noted(found, span(level))
                });
            }
            if level == 1 || found & LARGE != 0 {
                let within = span(level) - 1;
                return Ok(Residence::At(PhysAddr(found & FRAME & !within | at.0 & within)));
            }
            (table, level) = (PhysAddr(found & FRAME), level - 1);
        }
    }

    /// What is mapped in `range`, which starts and ends on 2 MiB boundaries.
    pub fn mappings(self, view: &View<'_>, range: Range<VirtAddr>) -> Vec<Mapping> {
        let mut mappings = Vec::new();
        let mut table = [0; PAGE_SIZE as usize];
        for start in (range.start.0..range.end.0).step_by(REGION_SIZE as usize).map(VirtAddr) {
            let Ok(Region(found)) = self.region(view, start) else { continue };
            if found & LARGE != 0 {
                extend(&mut mappings, start, found, REGION_SIZE);
            } else if view.read(PhysAddr(found & FRAME), &mut table).is_ok() {
                let entries = table.as_chunks().0.iter().map(|&bytes| u64::from_le_bytes(bytes));
                for (page, found) in (0..).zip(entries).filter(|(_, found)| found & PRESENT != 0) {
                    extend(&mut mappings, start + page * PAGE_SIZE, found, PAGE_SIZE);
                }
            }
        }
        mappings
    }
}

fn extend(mappings: &mut Vec<Mapping>, start: VirtAddr, entry: u64, len: u64) {
    let physical = PhysAddr(entry & FRAME);
    let (writable, executable) = (entry & WRITABLE != 0, entry & NO_EXECUTE == 0);
    match mappings.last_mut() {
        Some(last)
            if (last.start + last.len, last.physical + last.len) == (start, physical)
                && (last.writable, last.executable) == (writable, executable) =>
        {
            last.len += len;
        }
        _ => mappings.push(Mapping { start, physical, len, writable, executable }),
    }
}

/// How many bytes one entry of a table at this level maps.
#[inline(always)]
fn span(level: u32) -> u64 {
    PAGE_SIZE << (9 * (level - 1))
}

#[inline(always)]
fn entry(view: &View<'_>, table: PhysAddr, at: VirtAddr, level: u32) -> Result<u64, ReadError> {
    let found: u64 = view.word(table + (at.0 >> span(level).ilog2()) % 512 * 8)?;
    if found & PRESENT == 0 { Err(ReadError::Unmapped(at)) } else { Ok(found) }
}
