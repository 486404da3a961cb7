//! One look at physical memory.

use std::cell::{Cell, RefCell};

use crate::chunk::assemble;
use crate::{
    Access, CHUNK_SIZE, Chunk, MappedMemory, PAGE_SIZE, PhysAddr, PhysicalMemory, ReadError,
    ReadPlan, Word,
};

const SLOTS: usize = 128;
/// Reads longer than this are copied by the source, and stay out of a plan.
const SMALL_READ: usize = 512;

/// Serves the reads of one job. What it caches dies with it: for fresh bytes, make another.
pub struct View<'a> {
    memory: &'a dyn PhysicalMemory,
    path: Path<'a>,
    chunks: [Cell<Option<(u64, Chunk<'a>)>>; SLOTS],
}

enum Path<'a> {
    Mapped(&'a dyn MappedMemory),
    Planned(RefCell<&'a mut ReadPlan>),
}

impl<'a> View<'a> {
    /// Starts a look. A job that recurs brings the same `plan` each time.
    pub fn new(memory: &'a dyn PhysicalMemory, plan: &'a mut ReadPlan) -> Self {
        let path = match memory.access() {
            Access::Mapped(mapped) => Path::Mapped(mapped),
            Access::Batched(batched) => {
                plan.refetch(batched);
                Path::Planned(RefCell::new(plan))
            }
        };
        Self { memory, path, chunks: [const { Cell::new(None) }; SLOTS] }
    }

    /// Reads an integer.
    #[inline(always)]
    pub fn word<W: Word>(&self, at: PhysAddr) -> Result<W, ReadError> {
        match self.load(at) {
            Some(word) => Ok(word),
            None => self.word_slowly(at),
        }
    }

    /// Reads bytes.
    pub fn read(&self, at: PhysAddr, into: &mut [u8]) -> Result<(), ReadError> {
        if into.len() > SMALL_READ || at.page_offset() + into.len() as u64 > PAGE_SIZE {
            return self.memory.read(at, into);
        }
        let mapped = match &self.path {
            Path::Planned(_) if into.is_empty() => return Ok(()),
            Path::Planned(plan) => return plan.borrow_mut().read(self.memory, at, into),
            Path::Mapped(mapped) => *mapped,
        };
        self.find_chunk(mapped, at);
        self.copy(at, into).map_or_else(|| self.memory.read(at, into), Ok)
    }

    /// Loads a word if that takes no call to the source.
    #[inline(always)]
    pub(crate) fn load<W: Word>(&self, at: PhysAddr) -> Option<W> {
        let number = at.0 / CHUNK_SIZE;
        match self.chunks[number as usize % SLOTS].get() {
            Some((cached, chunk)) if cached == number => chunk.load(at),
            _ => None,
        }
    }

    #[inline(never)]
    fn word_slowly<W: Word>(&self, at: PhysAddr) -> Result<W, ReadError> {
        if let Path::Mapped(mapped) = self.path {
            self.find_chunk(mapped, at);
            if let Some(word) = self.load(at) {
                return Ok(word);
            }
        }
        assemble(|bytes| self.read(at, bytes))
    }

    fn find_chunk(&self, mapped: &'a dyn MappedMemory, at: PhysAddr) {
        let number = at.0 / CHUNK_SIZE;
        let slot = &self.chunks[number as usize % SLOTS];
        if slot.get().is_none_or(|(cached, _)| cached != number) {
            slot.set(mapped.chunk(PhysAddr(number * CHUNK_SIZE)).map(|chunk| (number, chunk)));
        }
    }

    fn copy(&self, mut at: PhysAddr, into: &mut [u8]) -> Option<()> {
        let (words, rest) = into.as_chunks_mut();
        for word in words {
            *word = self.load::<u64>(at)?.to_le_bytes();
            at = at + 8;
        }
        for byte in rest {
            *byte = self.load(at)?;
            at = at + 1;
        }
        Some(())
    }
}
