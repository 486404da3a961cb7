//! Walks page tables.

mod format;
mod survey;

use std::ops::Range;

use self::format::{
    ACCESSED, DIRTY, FRAME, LARGE, NO_EXECUTE, PRESENT, PROTECTION_KEY, USER, WRITABLE,
};
pub use self::format::{Architecture, Paging};
pub use self::survey::{LeafTable, Survey};
use crate::{CHUNK_SIZE, Glance, PAGE_SIZE, PhysAddr, ReadError, View, VirtAddr, Word};

/// Translations are remembered for aligned parts of this size. No last-level table maps less.
pub(crate) const REGION_SIZE: u64 = CHUNK_SIZE;
/// How many entries are read at once.
const BATCH: usize = (REGION_SIZE / PAGE_SIZE) as usize;

/// Where a walk gets its entries from.
pub(crate) trait Words {
    fn word<W: Word>(&self, at: PhysAddr) -> Result<W, ReadError>;
}

impl Words for View<'_> {
    #[inline(always)]
    fn word<W: Word>(&self, at: PhysAddr) -> Result<W, ReadError> {
        View::word(self, at)
    }
}

/// A tree of page tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PageTables {
    /// The top-level table.
    pub root: PhysAddr,
    /// Their format.
    pub paging: Paging,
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
    /// Whether their last-level entries let user mode in.
    pub user: bool,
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

/// Each step of one translation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Descent {
    /// The physical address.
    pub at: PhysAddr,
    /// The size of its page.
    pub page_size: u64,
    /// Whether the entry of that page lets it be executed.
    pub is_executable: bool,
    /// Where each entry lies and what it holds, from the top table down.
    pub entries: Vec<(PhysAddr, u64)>,
}

/// How one region is mapped: as a large page of its own size, or by a last-level table. Only a table
/// of x86-64's is marked as present, so that one test picks the fastest way.
#[derive(Clone, Copy)]
pub(crate) struct Region(u64);

impl Region {
    /// Where it starts in physical memory, if it is all in one piece.
    pub(crate) fn large_page(self) -> Option<PhysAddr> {
        (self.0 & LARGE != 0).then_some(PhysAddr(self.0 & FRAME))
    }

    #[inline(always)]
    pub(crate) fn translate(
        self,
        paging: Paging,
        view: &impl Words,
        at: VirtAddr,
    ) -> Result<PhysAddr, ReadError> {
        if self.0 & LARGE != 0 {
            Ok(PhysAddr(self.0 & FRAME) + at.0 % REGION_SIZE)
        } else if self.0 & PRESENT != 0 {
            self.through_table(Paging::x86_64(false), view, at)
        } else {
            self.through_any_table(paging, view, at)
        }
    }

    #[inline(never)]
    fn through_any_table(
        self,
        paging: Paging,
        view: &impl Words,
        at: VirtAddr,
    ) -> Result<PhysAddr, ReadError> {
        self.through_table(paging, view, at)
    }

    #[inline(always)]
    fn through_table(
        self,
        paging: Paging,
        view: &impl Words,
        at: VirtAddr,
    ) -> Result<PhysAddr, ReadError> {
        Ok(within(entry(paging, view, PhysAddr(self.0 & FRAME), at, 1)?, paging.span(1), at))
    }
}

impl PageTables {
    /// The tables of a process that runs on the kernel which has these.
    pub fn of_process(self, root: PhysAddr) -> Self {
        Self { root, paging: self.paging.of_processes() }
    }

    pub(crate) fn region(self, view: &impl Words, at: VirtAddr) -> Result<Region, ReadError> {
        let (paging, mut table) = (self.paging, self.root);
        paging.ensure_covers(at)?;
        for level in (2..=paging.levels()).rev() {
            let found = entry(paging, view, table, at, level)?;
            if found & LARGE != 0 {
                if level > 3 {
                    return Err(ReadError::Unmapped(at));
                }
                let start = within(found, paging.span(level), at - at.0 % REGION_SIZE);
                return Ok(Region(found & !FRAME | start.0));
            }
            table = PhysAddr(found & FRAME);
        }
        Ok(Region(
            table.0 | if paging.architecture() == Architecture::X86_64 { PRESENT } else { 0 },
        ))
    }

    /// Walks the tables as an x86-64 processor would, and remembers nothing.
    pub fn reach(self, view: &View<'_>, at: VirtAddr) -> Result<Reach, ReadError> {
        let paging = self.paging;
        paging.ensure_covers(at)?;
        let (mut found, mut level) = (self.root.0, paging.levels());
        let (mut in_all, mut in_any) = (!0, 0);
        loop {
            found = entry(paging, view, PhysAddr(found & FRAME), at, level)?;
            // Page-table isolation forbids execution at the top of the kernel's copy of a process's tables.
            let is_top = level == paging.levels();
            (in_all, in_any) = (in_all & found, if is_top { 0 } else { in_any | found });
            if level == 1 || found & LARGE != 0 {
                break;
            }
            level -= 1;
        }
        let loads_plainly = level <= 3 && found & (ACCESSED | PROTECTION_KEY) == ACCESSED;
        Ok(Reach {
            at: within(found, paging.span(level), at),
            is_user: in_all & USER != 0,
            is_executable: in_any & NO_EXECUTE == 0,
            loads_plainly,
            stores_plainly: loads_plainly && in_all & WRITABLE != 0 && found & DIRTY != 0,
        })
    }

    /// Translates an address, and tells how.
    pub fn descend(self, memory: &Glance<'_>, at: VirtAddr) -> Result<Descent, ReadError> {
        let (paging, mut table, mut entries) = (self.paging, self.root, Vec::new());
        paging.ensure_covers(at)?;
        for level in (1..=paging.levels()).rev() {
            let value = stored(paging, memory, table, at, level)?;
            entries.push((table + paging.slot(at, level) * paging.entry_size(), value));
            let (found, page_size) = (paging.normalise(value, level), paging.span(level));
            if found & PRESENT == 0 || found & LARGE != 0 && level > 3 {
                break;
            }
            if level == 1 || found & LARGE != 0 {
                let (at, is_executable) = (within(found, page_size, at), found & NO_EXECUTE == 0);
                return Ok(Descent { at, page_size, is_executable, entries });
            }
            table = PhysAddr(found & FRAME);
        }
        Err(ReadError::Unmapped(at))
    }

    /// Where the byte at an address is, or why it is nowhere.
    pub fn residence(self, view: &View<'_>, at: VirtAddr) -> Result<Residence, ReadError> {
        let (paging, mut table, mut level) = (self.paging, self.root, self.paging.levels());
        loop {
            let (stored, span) = (stored(paging, view, table, at, level)?, paging.span(level));
            let found = paging.normalise(stored, level);
            if found & PRESENT == 0 {
                return Ok(if stored == 0 {
                    Residence::Vacant(span)
                } else {
                    Residence::Noted(stored, span)
                });
            }
            if level == 1 || found & LARGE != 0 {
                return Ok(Residence::At(within(found, span, at)));
            }
            (table, level) = (PhysAddr(found & FRAME), level - 1);
        }
    }

    /// What is mapped in `range`, which starts and ends on 2 MiB boundaries.
    pub fn mappings(self, view: &View<'_>, range: Range<VirtAddr>) -> Vec<Mapping> {
        let (paging, mut mappings, mut entries) = (self.paging, Vec::new(), [0; BATCH]);
        for start in (range.start.0..range.end.0).step_by(REGION_SIZE as usize).map(VirtAddr) {
            let Ok(Region(found)) = self.region(view, start) else { continue };
            if found & LARGE != 0 {
                extend(&mut mappings, start, found, REGION_SIZE);
                continue;
            }
            let pages = region_entries(paging, view, PhysAddr(found & FRAME), start, &mut entries);
            let size = paging.page_size();
            for (page, &found) in (0..).zip(pages).filter(|(_, found)| *found & PRESENT != 0) {
                extend(&mut mappings, start + page * size, found, size);
            }
        }
        mappings
    }
}

/// Where an address lies in the page of this entry. The low frame bits of a large one may be flags.
#[inline(always)]
fn within(entry: u64, span: u64, at: VirtAddr) -> PhysAddr {
    PhysAddr(entry & FRAME & !(span - 1) | at.0 & (span - 1))
}

fn extend(mappings: &mut Vec<Mapping>, start: VirtAddr, entry: u64, len: u64) {
    let physical = PhysAddr(entry & FRAME);
    let rights @ (writable, executable, user) =
        (entry & WRITABLE != 0, entry & NO_EXECUTE == 0, entry & USER != 0);
    match mappings.last_mut() {
        Some(last)
            if (last.start + last.len, last.physical + last.len) == (start, physical)
                && (last.writable, last.executable, last.user) == rights =>
        {
            last.len += len;
        }
        _ => mappings.push(Mapping { start, physical, len, writable, executable, user }),
    }
}

#[inline(always)]
fn stored(
    paging: Paging,
    view: &impl Words,
    table: PhysAddr,
    at: VirtAddr,
    level: u32,
) -> Result<u64, ReadError> {
    let place = table + paging.slot(at, level) * paging.entry_size();
    if paging.entry_size() == 8 { view.word(place) } else { view.word::<u32>(place).map(u64::from) }
}

#[inline(always)]
fn entry(
    paging: Paging,
    view: &impl Words,
    table: PhysAddr,
    at: VirtAddr,
    level: u32,
) -> Result<u64, ReadError> {
    let found = paging.normalise(stored(paging, view, table, at, level)?, level);
    if found & PRESENT == 0 { Err(ReadError::Unmapped(at)) } else { Ok(found) }
}

/// The entries of a last-level table for the region that starts here.
fn region_entries<'e>(
    paging: Paging,
    view: &View<'_>,
    table: PhysAddr,
    start: VirtAddr,
    room: &'e mut [u64; BATCH],
) -> &'e [u64] {
    let count = (REGION_SIZE / paging.page_size()) as usize;
    entries(
        paging,
        view,
        table + paging.slot(start, 1) * paging.entry_size(),
        1,
        &mut room[..count],
    )
}

/// Fills `room` with adjacent entries, and returns it. If they cannot be read, it returns none.
#[inline]
fn entries<'e>(
    paging: Paging,
    view: &View<'_>,
    first: PhysAddr,
    level: u32,
    room: &'e mut [u64],
) -> &'e [u64] {
    let bytes = &mut [0; 8 * BATCH][..room.len() * paging.entry_size() as usize];
    if view.read(first, bytes).is_err() {
        return &[];
    }
    if paging.entry_size() == 8 {
        room.iter_mut()
            .zip(bytes.as_chunks().0)
            .for_each(|(entry, &bytes)| *entry = u64::from_le_bytes(bytes));
    } else {
        room.iter_mut()
            .zip(bytes.as_chunks().0)
            .for_each(|(entry, &bytes)| *entry = u32::from_le_bytes(bytes).into());
    }
    if paging.architecture() != Architecture::X86_64 {
        room.iter_mut().for_each(|entry| *entry = paging.normalise(*entry, level));
    }
    room
}
