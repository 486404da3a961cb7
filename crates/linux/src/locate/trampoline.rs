//! The top-level page table that each boot of x86-64 puts in the first MiB, for starting other CPUs.
//!
//! Its last entry is the kernel's own. No user program can write there.

use exoscope_memory::{PAGE_SIZE, PageTables, Paging, PhysAddr, PhysicalMemory};

use super::physical_word;

pub(super) const LAST_ENTRY: u64 = 511 * 8;
/// Video memory and firmware follow.
pub(super) const LOW_RAM_END: u64 = 0xa_0000;
/// The entry is present, writable, accessed and not large, and has no bits above the address.
const FLAG_MASK: u64 = 0x7ff0_0000_0000_0fbb;
const FLAGS: u64 = 0x23;

/// The pages that may be such a table, each with its last entry.
pub(super) fn pages(memory: &dyn PhysicalMemory) -> Vec<(PhysAddr, u64)> {
    let pages = (0..LOW_RAM_END).step_by(PAGE_SIZE as usize).map(PhysAddr);
    let entries = pages.filter_map(|page| Some((page, physical_word(memory, page + LAST_ENTRY)?)));
    entries.filter(|(_, entry)| entry & FLAG_MASK == FLAGS).collect()
}

/// Whether what [`pages`] found in another layout is in this one too.
pub(super) fn still_hold(memory: &dyn PhysicalMemory, pages: &[(PhysAddr, u64)]) -> bool {
    !pages.is_empty()
        && pages
            .iter()
            .all(|&(page, entry)| physical_word(memory, page + LAST_ENTRY) == Some(entry))
}

/// Nothing in the table says how deep it is.
pub(super) fn tables(root: PhysAddr) -> impl Iterator<Item = PageTables> {
    [false, true].into_iter().map(move |five| PageTables { root, paging: Paging::x86_64(five) })
}
