//! Finds all that is executable in the kernel's half of an address space.

use super::{FRAME, LARGE, Mapping, NO_EXECUTE, PRESENT, PageTables, extend, span};
use crate::{PAGE_SIZE, PhysAddr, View, VirtAddr};

/// The upper half starts with 16 slots that are left to a hypervisor.
const FIRST_KERNEL_SLOT: u64 = 272;
/// Enough to map 16 TiB in large pages, or 2 TiB in small ones.
const MAX_DIRECTORIES: usize = 1 << 14;
const MAX_LEAVES: usize = 1 << 20;

/// The upper levels of the tables. The last level is most of them, and is left to be read in parts.
#[derive(Default)]
pub struct Survey {
    /// The large pages that are executable.
    pub large: Vec<Mapping>,
    /// The last-level tables that may map something executable, by address.
    pub leaves: Vec<LeafTable>,
    /// Whether there are more tables than any real guest has, as when they form a loop.
    pub is_cut_short: bool,
    directories: usize,
}

/// A last-level table.
#[derive(Clone, Copy)]
pub struct LeafTable {
    /// The first address that it maps.
    pub start: VirtAddr,
    table: PhysAddr,
}

impl PageTables {
    /// Reads the upper levels of the kernel's half.
    pub fn survey(self, view: &View<'_>) -> Survey {
        let (mut survey, top) = (Survey::default(), self.levels as u32);
        survey.descend(view, self.root, top, VirtAddr(0) - 512 * span(top), FIRST_KERNEL_SLOT);
        survey
    }
}

impl Survey {
    fn descend(
        &mut self,
        view: &View<'_>,
        table: PhysAddr,
        level: u32,
        base: VirtAddr,
        first: u64,
    ) {
        self.directories += 1;
        self.is_cut_short |=
            self.directories > MAX_DIRECTORIES || self.leaves.len() + self.large.len() > MAX_LEAVES;
        if self.is_cut_short {
            return;
        }
        for (slot, entry) in executable_entries(view, table).filter(|&(slot, _)| slot >= first) {
            let (start, table) = (base + slot * span(level), PhysAddr(entry & FRAME));
            if entry & LARGE != 0 {
                extend(&mut self.large, start, entry & !(FRAME & (span(level) - 1)), span(level));
            } else if level == 2 {
                self.leaves.push(LeafTable { start, table });
            } else {
                self.descend(view, table, level - 1, start, 0);
            }
        }
    }
}

impl LeafTable {
    /// Adds its executable pages.
    pub fn add_executable(self, view: &View<'_>, mappings: &mut Vec<Mapping>) {
        for (slot, entry) in executable_entries(view, self.table) {
            extend(mappings, self.start + slot * PAGE_SIZE, entry, PAGE_SIZE);
        }
    }
}

fn executable_entries(
    view: &View<'_>,
    table: PhysAddr,
) -> impl Iterator<Item = (u64, u64)> + use<> {
    let mut entries = [[0; 8]; 512];
    let is_executable =
        |entry: [u8; 8]| u64::from_le_bytes(entry) & (PRESENT | NO_EXECUTE) == PRESENT;
    // Most tables have none. Asking with no early exit lets the compiler use vector instructions.
    let has_any = view.read(table, entries.as_flattened_mut()).is_ok()
        && entries.iter().fold(false, |found, &entry| found | is_executable(entry));
    (0..if has_any { 512 } else { 0 }).filter_map(move |slot| {
        let entry = entries[slot as usize];
        is_executable(entry).then(|| (slot, u64::from_le_bytes(entry)))
    })
}
