//! One look at virtual memory.

use std::cell::Cell;

use crate::chunk::{ChunkCache, Window, assemble};
use crate::paging::{PageTables, REGION_SIZE, Region};
use crate::{PAGE_SIZE, PhysAddr, ReadError, View, VirtAddr, Word};

const SLOTS: usize = 64;

/// Reads through one set of page tables. Its translations live as long as its view does.
pub struct AddressSpace<'a> {
    view: View<'a>,
    tables: PageTables,
    regions: [Cell<Option<(u64, Region)>>; SLOTS],
    /// Large pages that are each one mapped chunk, so that a read is one look-up and a load.
    shortcuts: ChunkCache<'a>,
    copied: Cell<u64>,
}

impl<'a> AddressSpace<'a> {
    /// The address space that `tables` describe.
    #[inline]
    pub fn new(view: View<'a>, tables: PageTables) -> Self {
        Self {
            view,
            tables,
            regions: [const { Cell::new(None) }; SLOTS],
            shortcuts: ChunkCache::new(),
            copied: Cell::new(0),
        }
    }

    /// The physical memory beneath.
    pub fn view(&self) -> &View<'a> {
        &self.view
    }

    /// The physical address behind a virtual one.
    #[inline(always)]
    pub fn translate(&self, at: VirtAddr) -> Result<PhysAddr, ReadError> {
        let number = at.0 / REGION_SIZE;
        let region = match self.regions[number as usize % SLOTS].get() {
            Some((cached, region)) if cached == number => region,
            _ => self.walk(at)?,
        };
        region.translate(self.tables.paging, &self.view, at)
    }

    /// Reads an integer.
    #[inline(always)]
    pub fn word<W: Word>(&self, at: VirtAddr) -> Result<W, ReadError> {
        match self.shortcuts.load(at.0) {
            Some(word) => Ok(word),
            None => self.word_slowly(at),
        }
    }

    /// Reads bytes.
    pub fn read(&self, at: VirtAddr, into: &mut [u8]) -> Result<(), ReadError> {
        self.copied.set(self.copied.get() + into.len() as u64);
        read_runs(|at| self.translate(at), at, into, |at, part| self.view.read(at, part))
    }

    /// Does a job, and adds to `total` the bytes that it asks of [`Self::read`].
    pub fn metered<T>(&self, total: &Cell<u64>, job: impl FnOnce() -> T) -> T {
        let before = self.copied.get();
        let outcome = job();
        total.set(total.get() + (self.copied.get() - before));
        outcome
    }

    /// Reads bytes that are read time and again, which makes it worth faulting their pages in.
    pub fn read_often(&self, mut at: VirtAddr, mut into: &mut [u8]) -> Result<(), ReadError> {
        if !self.view.is_mapped() {
            let copy = |at, part: &mut [u8]| self.view.memory.read_often(at, part);
            return read_runs(|at| self.translate(at), at, into, copy);
        }
        let in_page = |at: VirtAddr, left: usize| left.min((PAGE_SIZE - at.page_offset()) as usize);
        let mut window = self.window(at, in_page(at, into.len()) as u64);
        while !into.is_empty() {
            let (part, rest) = into.split_at_mut(in_page(at, into.len()));
            let next = at + part.len() as u64;
            let ahead = if rest.is_empty() {
                Window::EMPTY
            } else {
                self.window(next, in_page(next, rest.len()) as u64)
            };
            if window.copy_before(ahead, part).is_none() {
                self.read(at, part)?;
            }
            (at, into, window) = (next, rest, ahead);
        }
        Ok(())
    }

    /// Reads bytes of another address space, such as a process's, in the same view.
    pub fn read_other(
        &self,
        tables: PageTables,
        at: VirtAddr,
        into: &mut [u8],
    ) -> Result<(), ReadError> {
        let translate =
            |at| tables.region(&self.view, at)?.translate(tables.paging, &self.view, at);
        read_runs(translate, at, into, |at, part| self.view.read(at, part))
    }

    /// As many of these bytes as can be loaded from, which may be none.
    #[inline(always)]
    pub(crate) fn window(&self, at: VirtAddr, len: u64) -> Window<'_> {
        match self.shortcuts.window(at.0, len) {
            Some(window) => window,
            None if self.view.is_mapped() => self.window_slowly(at, len),
            None => Window::EMPTY,
        }
    }

    #[inline(never)]
    fn window_slowly(&self, at: VirtAddr, len: u64) -> Window<'_> {
        let in_page = len.min(PAGE_SIZE - at.page_offset());
        self.translate(at)
            .ok()
            .and_then(|at| self.view.window(at, in_page))
            .unwrap_or(Window::EMPTY)
    }

    #[inline(never)]
    pub(crate) fn word_slowly<W: Word>(&self, at: VirtAddr) -> Result<W, ReadError> {
        if at.page_offset() + size_of::<W>() as u64 > PAGE_SIZE {
            return assemble(|bytes| self.read(at, bytes));
        }
        self.view.word(self.translate(at)?)
    }

    #[inline(never)]
    fn walk(&self, at: VirtAddr) -> Result<Region, ReadError> {
        let number = at.0 / REGION_SIZE;
        let region = self.tables.region(&self.view, at)?;
        self.regions[number as usize % SLOTS].set(Some((number, region)));
        if let Some(chunk) = region.large_page().and_then(|start| self.view.chunk(start)) {
            self.shortcuts.insert(at.0, chunk);
        }
        Ok(region)
    }
}

/// Reads each run of pages that are physically adjacent in one go.
fn read_runs(
    translate: impl Fn(VirtAddr) -> Result<PhysAddr, ReadError>,
    mut at: VirtAddr,
    mut into: &mut [u8],
    copy: impl Fn(PhysAddr, &mut [u8]) -> Result<(), ReadError>,
) -> Result<(), ReadError> {
    while !into.is_empty() {
        let start = translate(at)?;
        let mut run = PAGE_SIZE - at.page_offset();
        while run < into.len() as u64 && translate(at + run)? == start + run {
            run += PAGE_SIZE;
        }
        let (part, rest) = into.split_at_mut(into.len().min(run as usize));
        copy(start, part)?;
        (at, into) = (at + run, rest);
    }
    Ok(())
}
