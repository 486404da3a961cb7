//! The sections of a stream that hold RAM: a list of blocks, and then pages.

use std::ops::Range;

use exoscope_memory::PAGE_SIZE;

use super::{Stop, name, need, unsupported};
use crate::image::pass::Pass;
use crate::image::scattered::{Place, Scattered};
use crate::image::store::Bytes;
use crate::image::{MAX_RAM, absurd, damaged};

/// QEMU allows 128 NUMA nodes and 256 DIMMs, and each device may have a ROM.
const MAX_BLOCKS: usize = 4096;

const FILLED: u64 = 0x02;
const BLOCK_LIST: u64 = 0x04;
const PAGE: u64 = 0x08;
const SECTION_END: u64 = 0x10;
const SAME_BLOCK: u64 = 0x20;
const CHANGED: u64 = 0x40;
const DEFLATED: u64 = 0x100;
const CHANNELS_FLUSHED: u64 = 0x200;

pub(super) struct Block {
    pub name: String,
    pub size: u64,
    /// Where it starts among the pages, in which the blocks lie end to end.
    pub offset: u64,
}

impl Block {
    fn frames(&self) -> Range<u64> {
        self.offset / PAGE_SIZE..(self.offset + self.size) / PAGE_SIZE
    }
}

pub(super) struct Ram {
    store: Bytes,
    pub blocks: Vec<Block>,
    pub pages: Scattered,
    current: Option<usize>,
}

impl Ram {
    pub fn new(store: Bytes) -> Self {
        Self { pages: Scattered::new(store.clone()), store, blocks: Vec::new(), current: None }
    }

    pub fn held_bytes(&self, block: &Block) -> u64 {
        self.pages.frames(block.frames()).count() as u64 * PAGE_SIZE
    }

    pub fn read_section(&mut self, pass: &mut Pass<'_, '_>, is_mapped: bool) -> Result<(), Stop> {
        loop {
            let word = need(pass.big::<8>())?;
            let (offset, flags) = (word & !(PAGE_SIZE - 1), word % PAGE_SIZE);
            match flags & !SAME_BLOCK {
                SECTION_END => return Ok(()),
                CHANNELS_FLUSHED if is_mapped => {}
                CHANNELS_FLUSHED => {
                    return Err(unsupported("sent its pages through other channels (multifd)"));
                }
                DEFLATED => return Err(unsupported("has its pages compressed one by one")),
                BLOCK_LIST if self.blocks.is_empty() => {
                    self.read_blocks(pass, offset, is_mapped)?
                }
                kind @ (FILLED | PAGE | CHANGED) => {
                    if flags & SAME_BLOCK == 0 {
                        let name = name(pass)?;
                        self.current = self.blocks.iter().position(|block| block.name == name);
                    }
                    let block = need(
                        self.current
                            .map(|index| &self.blocks[index])
                            .filter(|block| offset < block.size),
                    )?;
                    self.read_page(pass, (block.offset + offset) / PAGE_SIZE, kind)?;
                }
                _ => return Err(Stop::CutOff),
            }
        }
    }

    fn read_page(&mut self, pass: &mut Pass<'_, '_>, frame: u64, kind: u64) -> Result<(), Stop> {
        match kind {
            FILLED => self.pages.put(frame, Place::Filled(need(pass.big::<1>())? as u8)),
            PAGE => self.pages.put(frame, Place::At(need(pass.skip(PAGE_SIZE))?)),
            _ => {
                let len = need(pass.fields::<3>())?.big(1, 2);
                let start = need(pass.skip(len))?;
                self.pages.change(frame, start..start + len);
            }
        }
        Ok(())
    }

    fn read_blocks(
        &mut self,
        pass: &mut Pass<'_, '_>,
        total: u64,
        is_mapped: bool,
    ) -> Result<(), Stop> {
        if total > MAX_RAM {
            return Err(Stop::Refused(absurd("bytes of RAM", total, MAX_RAM)));
        }
        let mut offset = 0;
        while offset < total {
            let (name, size) = (name(pass)?, need(pass.big::<8>())?);
            if size > total - offset || size % PAGE_SIZE != 0 || self.blocks.len() >= MAX_BLOCKS {
                return Err(Stop::Refused(damaged("its list of RAM blocks")));
            }
            let block = Block { name, size, offset };
            offset += size;
            let outcome = if is_mapped { self.read_map(pass, &block) } else { Some(()) };
            self.blocks.push(block);
            need(outcome)?;
        }
        Ok(())
    }

    /// A bitmap says which of a block's pages were written to their places. The others hold zeros.
    fn read_map(&mut self, pass: &mut Pass<'_, '_>, block: &Block) -> Option<()> {
        let header = pass.fields::<28>().filter(|header| header.big(4, 8) == PAGE_SIZE)?;
        let (bitmap, pages) = (header.big(12, 8), header.big(20, 8));
        let held =
            self.store.len().checked_sub(pages).filter(|_| pages >= pass.position)?.min(block.size)
                / PAGE_SIZE;
        let bitmap = self.store.bytes(bitmap, held.div_ceil(8))?;
        for (index, frame) in (0..held).zip(block.frames()) {
            let is_written = bitmap[index as usize / 8] >> (index % 8) & 1 != 0;
            self.pages.put(
                frame,
                if is_written { Place::At(pages + index * PAGE_SIZE) } else { Place::Filled(0) },
            );
        }
        pass.position = pages;
        pass.skip(block.size).map(drop)
    }
}
