//! Finds all that is executable in the kernel's half of an address space.

use super::format::{FRAME, LARGE, NO_EXECUTE, PRESENT};
use super::{
    Architecture, BATCH, Mapping, PageTables, Paging, REGION_SIZE, entries, extend, region_entries,
};
use crate::{PhysAddr, View, VirtAddr};

/// The upper half of x86-64 starts with 16 slots that are left to a hypervisor.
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

/// The part of a last-level table that maps 2 MiB.
#[derive(Clone, Copy)]
pub struct LeafTable {
    /// The first address that it maps.
    pub start: VirtAddr,
    table: PhysAddr,
    paging: Paging,
}

impl PageTables {
    /// Reads the upper levels of the kernel's own tables.
    pub fn survey(self, view: &View<'_>) -> Survey {
        let (mut survey, paging) = (Survey::default(), self.paging);
        let first =
            if paging.architecture() == Architecture::X86_64 { FIRST_KERNEL_SLOT } else { 0 };
        survey.descend(view, self, paging.levels(), paging.kernel_base(), first);
        survey
    }
}

impl Survey {
    fn descend(
        &mut self,
        view: &View<'_>,
        below: PageTables,
        level: u32,
        base: VirtAddr,
        first: u64,
    ) {
        let (paging, span, mut room) = (below.paging, below.paging.span(level), [0; BATCH]);
        for batch in (first..paging.slots(level)).step_by(BATCH) {
            self.directories += 1;
            self.is_cut_short |= self.directories > MAX_DIRECTORIES
                || self.leaves.len() + self.large.len() > MAX_LEAVES;
            if self.is_cut_short {
                return;
            }
            let room = &mut room[..BATCH.min((paging.slots(level) - batch) as usize)];
            let found =
                entries(paging, view, below.root + batch * paging.entry_size(), level, room);
            for (slot, entry) in executable(found) {
                let (start, table) = (base + (batch + slot) * span, PhysAddr(entry & FRAME));
                if entry & LARGE != 0 {
                    extend(&mut self.large, start, entry & !(FRAME & (span - 1)), span);
                } else if level == 2 {
                    let starts = (0..span / REGION_SIZE).map(|part| start + part * REGION_SIZE);
                    self.leaves.extend(starts.map(|start| LeafTable { start, table, paging }));
                } else {
                    self.descend(view, PageTables { root: table, paging }, level - 1, start, 0);
                }
            }
        }
    }
}

impl LeafTable {
    /// Adds its executable pages.
    pub fn add_executable(self, view: &View<'_>, mappings: &mut Vec<Mapping>) {
        let (mut room, size) = ([0; BATCH], self.paging.page_size());
        for (slot, entry) in
            executable(region_entries(self.paging, view, self.table, self.start, &mut room))
        {
            extend(mappings, self.start + slot * size, entry, size);
        }
    }
}

fn executable(entries: &[u64]) -> impl Iterator<Item = (u64, u64)> {
    let is_executable = |entry: u64| entry & (PRESENT | NO_EXECUTE) == PRESENT;
    // Most tables have none. Asking with no early exit lets the compiler use vector instructions.
    let has_any = entries.iter().fold(false, |found, &entry| found | is_executable(entry));
    let entries = if has_any { entries } else { &[] };
    (0..).zip(entries.iter().copied()).filter(move |&(_, entry)| is_executable(entry))
}
