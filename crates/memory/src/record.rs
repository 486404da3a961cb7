//! Several fields of one structure, for the price of one translation.

use std::ops::Range;

use crate::chunk::Window;
use crate::{AddressSpace, ReadError, VirtAddr, Word};

/// A structure in an address space.
#[derive(Clone, Copy)]
pub struct Record<'s, 'a> {
    space: &'s AddressSpace<'a>,
    /// Where it starts.
    pub address: VirtAddr,
    /// The part that can be loaded from as it is, and that part's offset. It may be empty.
    window: Window<'s>,
    first: u64,
}

impl<'a> AddressSpace<'a> {
    /// The structure at an address. Any of its fields can be read, and those in `fields` fastest.
    #[inline(always)]
    pub fn record(&self, address: VirtAddr, fields: &Range<u64>) -> Record<'_, 'a> {
        let window = self.window(address + fields.start, fields.end.wrapping_sub(fields.start));
        self.view().step(window);
        Record { space: self, address, window, first: fields.start }
    }
}

impl Record<'_, '_> {
    /// Reads the integer at an offset.
    #[inline(always)]
    pub fn word<W: Word>(&self, offset: u64) -> Result<W, ReadError> {
        match self.window.load(offset.wrapping_sub(self.first)) {
            Some(word) => Ok(word),
            None => self.space.word_slowly(self.address + offset),
        }
    }
}
