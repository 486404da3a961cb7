//! Single reads, for a caller that makes them one by one and at any pace.

use crate::chunk::{Window, assemble};
use crate::paging::{REGION_SIZE, Region, Words};
use crate::{
    Access, CHUNK_SIZE, Hold, MappedMemory, PAGE_SIZE, PageTables, PhysAddr, PhysicalMemory,
    ReadError, VirtAddr, Word,
};

const SLOTS: usize = 256;

/// Reads memory as it is now. Unlike a [`View`](crate::View), it costs next to nothing to make.
pub struct Glance<'a> {
    memory: &'a dyn PhysicalMemory,
    path: Path<'a>,
}

enum Path<'a> {
    Mapped(&'a dyn MappedMemory),
    Paged(Hold<'a>),
    Copied,
}

/// What the upper levels of one tree of page tables said, until it is cleared.
pub struct Regions([Option<(u64, Region)>; SLOTS]);

impl Default for Regions {
    fn default() -> Self {
        Self([None; SLOTS])
    }
}

impl Regions {
    /// Reads up to a page, if that is in a large page which is known and mapped.
    #[inline(always)]
    pub fn peek(&self, memory: &dyn PhysicalMemory, at: VirtAddr, into: &mut [u8]) -> Option<()> {
        let (number, len) = (at.0 / REGION_SIZE, into.len() as u64);
        let (_, region) = self.0[number as usize % SLOTS].filter(|known| known.0 == number)?;
        let start = region.large_page().filter(|_| (1..=PAGE_SIZE).contains(&len))?;
        let Access::Mapped(mapped) = memory.access() else { return None };
        mapped.chunk(start)?.window(at.0, len)?.copy_value(into)
    }
}

impl<'a> Glance<'a> {
    /// It should last no longer than one job.
    #[inline(always)]
    pub fn new(memory: &'a dyn PhysicalMemory) -> Self {
        let path = match memory.access() {
            Access::Mapped(mapped) => Path::Mapped(mapped),
            Access::Paged(paged) => Path::Paged(Hold::new(paged)),
            Access::Batched(_) => Path::Copied,
        };
        Self { memory, path }
    }

    /// Reads bytes.
    #[inline(always)]
    pub fn read(&self, at: PhysAddr, into: &mut [u8]) -> Result<(), ReadError> {
        match self.window(at, into.len() as u64) {
            Some(window) if window.copy_value(into).is_some() => Ok(()),
            _ => self.memory.read(at, into),
        }
    }

    /// The physical address behind a virtual one.
    pub fn translate(&self, tables: PageTables, at: VirtAddr) -> Result<PhysAddr, ReadError> {
        tables.region(self, at)?.translate(tables.paging, self, at)
    }

    /// The same, with what is known of these very tables. Their last level is always read afresh.
    #[inline(always)]
    pub fn translate_by(
        &self,
        known: &mut Regions,
        tables: PageTables,
        at: VirtAddr,
    ) -> Result<PhysAddr, ReadError> {
        let number = at.0 / REGION_SIZE;
        let region = match &mut known.0[number as usize % SLOTS] {
            Some((cached, region)) if *cached == number => *region,
            slot => slot.insert((number, tables.region(self, at)?)).1,
        };
        region.translate(tables.paging, self, at)
    }

    #[inline(always)]
    fn window(&self, at: PhysAddr, len: u64) -> Option<Window<'_>> {
        match &self.path {
            _ if len > PAGE_SIZE => None,
            Path::Mapped(mapped) => mapped.chunk(at - at.0 % CHUNK_SIZE)?.window(at.0, len),
            Path::Paged(hold) => hold.window(at, len),
            Path::Copied => None,
        }
    }
}

impl Words for Glance<'_> {
    #[inline]
    fn word<W: Word>(&self, at: PhysAddr) -> Result<W, ReadError> {
        assemble(|bytes| self.read(at, bytes))
    }
}
