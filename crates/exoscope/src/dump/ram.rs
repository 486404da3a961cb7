//! All the RAM of a source, a piece at a time.

use std::ops::Range;

use exoscope_linux::Kernel;
use exoscope_memory::{
    BulkMemory, PAGE_SIZE, PhysAddr, PhysicalMemory, Refusal, Source, SourceLost,
};

/// The most that is read at once, which stays in the processor's cache until it is written.
pub(super) const PIECE: u64 = 1 << 20;
/// A running guest touches new pages, so each stretch is searched for them just before its copy.
const STRETCH: u64 = 128 << 20;
/// Xen counts a few pages of its own as the guest's.
const SLACK: u64 = 4 << 20;

pub(super) struct Ram<'a> {
    memory: &'a dyn PhysicalMemory,
    bulk: Option<&'a dyn BulkMemory>,
    pub ranges: Vec<Range<PhysAddr>>,
}

impl<'a> Ram<'a> {
    pub fn survey(source: &'a Source, kernel: Option<&Kernel>) -> Result<Self, Refusal> {
        let memory = kernel.map_or(&*source.layouts[0], |kernel| kernel.memory(source));
        let bulk = source.bulk.as_deref();
        let ranges = bulk.map_or_else(|| Ok(memory.ranges()), BulkMemory::survey)?;
        Ok(Self { memory, bulk, ranges })
    }

    pub fn size(&self) -> u64 {
        self.ranges.iter().map(|range| range.end - range.start).sum()
    }

    /// How many bytes may be other than zero.
    pub fn populated_bytes(&self) -> u64 {
        self.pieces().map(|(piece, _)| piece.end - piece.start).sum()
    }

    /// Where those bytes lie, each piece with how much RAM comes before it.
    pub fn pieces(&self) -> impl Iterator<Item = (Range<PhysAddr>, u64)> {
        let mut passed = 0;
        self.ranges.iter().flat_map(|range| split(range.clone(), STRETCH)).flat_map(
            move |stretch| {
                let (start, before) = (stretch.start, passed);
                passed += stretch.end - start;
                let parts = if self.bulk.is_some() {
                    vec![stretch]
                } else {
                    self.memory.populated(stretch)
                };
                let pieces = parts.into_iter().flat_map(|part| split(part, PIECE));
                pieces.map(move |piece| (piece.clone(), before + (piece.start - start)))
            },
        )
    }

    /// Returns how many bytes could not be read, and so are zeros.
    pub fn read(&self, at: PhysAddr, into: &mut [u8]) -> Result<u64, SourceLost> {
        if let Some(bulk) = self.bulk {
            return bulk.copy(at, into);
        }
        let mut unreadable = 0;
        if self.memory.read(at, into).is_err() {
            for (index, page) in (0..).zip(into.chunks_mut(PAGE_SIZE as usize)) {
                if self.memory.read(at + index * PAGE_SIZE, page).is_err() {
                    page.fill(0);
                    unreadable += page.len() as u64;
                }
            }
        }
        self.memory.health().map(|()| unreadable)
    }

    /// A warning if the image lacks some of what the guest has.
    pub fn shortfall(&self, unreadable: u64) -> Option<String> {
        let unfound = self.memory.size().saturating_sub(self.size());
        let missing = unreadable + if unfound > SLACK { unfound } else { 0 };
        (missing > 0).then(|| {
            format!("{} KiB of its RAM could not be read, as when a balloon moves", missing >> 10)
        })
    }
}

fn split(range: Range<PhysAddr>, step: u64) -> impl Iterator<Item = Range<PhysAddr>> {
    let starts = (range.start.0..range.end.0).step_by(step as usize);
    starts.map(move |start| PhysAddr(start)..PhysAddr(start.saturating_add(step)).min(range.end))
}
