//! One look at physical memory.

use std::cell::RefCell;

use crate::chunk::{ChunkCache, Window, assemble};
use crate::trail::Trail;
use crate::{
    Access, CHUNK_SIZE, Chunk, Hold, MappedMemory, PAGE_SIZE, PhysAddr, PhysicalMemory, ReadError,
    ReadPlan, Word,
};

/// Reads longer than this are copied by the source, and stay out of a plan.
const SMALL_READ: usize = 512;

/// Serves the reads of one job. What it caches dies with it: for fresh bytes, make another.
pub struct View<'a> {
    pub(crate) memory: &'a dyn PhysicalMemory,
    path: Path<'a>,
    chunks: ChunkCache<'a>,
}

enum Path<'a> {
    Mapped(&'a dyn MappedMemory, &'a Trail),
    Paged(Hold<'a>, &'a Trail),
    Planned(RefCell<&'a mut ReadPlan>),
}

impl<'a> View<'a> {
    /// Starts a look. A job that recurs brings the same `plan` each time.
    pub fn new(memory: &'a dyn PhysicalMemory, plan: &'a mut ReadPlan) -> Self {
        let path = match memory.access() {
            Access::Mapped(mapped) => {
                plan.trail.rewind();
                Path::Mapped(mapped, &plan.trail)
            }
            Access::Paged(paged) => {
                plan.trail.rewind();
                Path::Paged(Hold::new(paged), &plan.trail)
            }
            Access::Batched(batched) => {
                plan.refetch(batched);
                Path::Planned(RefCell::new(plan))
            }
        };
        Self { memory, path, chunks: ChunkCache::new() }
    }

    /// Starts another look at the same memory, for a job with a plan of its own.
    pub fn afresh<'b>(&'b self, plan: &'b mut ReadPlan) -> View<'b> {
        View::new(self.memory, plan)
    }

    /// Whether a read is a load, and so costs next to nothing.
    pub fn is_mapped(&self) -> bool {
        !matches!(self.path, Path::Planned(_))
    }

    /// Reads an integer.
    #[inline(always)]
    pub fn word<W: Word>(&self, at: PhysAddr) -> Result<W, ReadError> {
        match self.chunks.load(at.0) {
            Some(word) => Ok(word),
            None => self.word_slowly(at),
        }
    }

    /// Reads bytes.
    pub fn read(&self, at: PhysAddr, into: &mut [u8]) -> Result<(), ReadError> {
        if into.len() > SMALL_READ || at.page_offset() + into.len() as u64 > PAGE_SIZE {
            return self.memory.read(at, into);
        }
        match &self.path {
            Path::Planned(_) if into.is_empty() => Ok(()),
            Path::Planned(plan) => plan.borrow_mut().read(self.memory, at, into),
            _ => (self.window(at, into.len() as u64).and_then(|window| window.copy(into)))
                .map_or_else(|| self.memory.read(at, into), Ok),
        }
    }

    /// Notes that a record is being read, and has the next ones fetched.
    #[inline(always)]
    pub(crate) fn step(&self, window: Window<'_>) {
        if let Path::Mapped(_, trail) | Path::Paged(_, trail) = self.path {
            trail.step(window);
        }
    }

    /// Up to a page of bytes, if they can be loaded.
    pub(crate) fn window(&self, at: PhysAddr, len: u64) -> Option<Window<'_>> {
        match &self.path {
            Path::Paged(hold, _) => hold.window(at, len),
            _ => self.chunk(at).and_then(|_| self.chunks.window(at.0, len)),
        }
    }

    /// The mapped chunk that holds an address.
    pub(crate) fn chunk(&self, at: PhysAddr) -> Option<Chunk<'a>> {
        let Path::Mapped(mapped, _) = self.path else { return None };
        let ask = || {
            mapped.chunk(at - at.0 % CHUNK_SIZE).inspect(|&chunk| self.chunks.insert(at.0, chunk))
        };
        self.chunks.get(at.0).or_else(ask)
    }

    #[inline(never)]
    fn word_slowly<W: Word>(&self, at: PhysAddr) -> Result<W, ReadError> {
        if let Path::Planned(plan) = &self.path
            && at.page_offset() + size_of::<W>() as u64 <= PAGE_SIZE
        {
            return assemble(|bytes| plan.borrow_mut().read(self.memory, at, bytes));
        }
        match self.window(at, size_of::<W>() as u64).and_then(|window| window.load(0)) {
            Some(word) => Ok(word),
            None => assemble(|bytes| self.read(at, bytes)),
        }
    }
}
