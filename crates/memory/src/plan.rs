//! Turns a pointer chase into one batch, by fetching up front what the last chase read.
//!
//! Only the places are remembered. Their bytes are fetched anew for each view, so the chase
//! verifies every link against fresh memory, and reads singly only what has moved.

use std::ops::Range;

use foldhash::HashMap;

use crate::trail::Trail;
use crate::{BatchedMemory, PAGE_SIZE, PhysAddr, PhysicalMemory, Piece, ReadError};

/// A read that was not foreseen fetches this much, since a structure's fields lie close.
const READ_AROUND: usize = 1024;
/// A torn walk stops early, and must not make the plan forget the rest of the list.
const KEPT_FOR_VIEWS: u8 = 4;
/// What was fetched unforeseen is dropped at this size, and fetched again if it is wanted again.
const MAX_UNFORESEEN: usize = 256 << 10;
/// What lies beyond these is never foreseen.
const MAX_BYTES: usize = 64 << 20;
const MAX_PAGES: usize = 1 << 20;

/// The places that one recurring job reads.
#[derive(Default)]
pub struct ReadPlan {
    /// All that a mapped source needs.
    pub(crate) trail: Trail,
    spans: Vec<Span>,
    by_page: HashMap<PhysAddr, usize>,
    /// The span that served the last read. A repeated job next wants it or its successor.
    cursor: usize,
    pieces: Vec<Piece>,
    /// The batch, which ends at `foreseen`, and then the bytes of the `unforeseen` spans.
    bytes: Vec<u8>,
    foreseen: usize,
    unforeseen: Vec<usize>,
}

/// The part of one page that the job reads.
struct Span {
    page: PhysAddr,
    wanted: Range<usize>,
    /// The part that has been fetched for this view, and where it starts in `bytes`.
    held: Range<usize>,
    offset: usize,
    idle_views: u8,
}

impl ReadPlan {
    /// Drops every byte of the last view, and fetches those places again.
    pub(crate) fn refetch(&mut self, memory: &dyn BatchedMemory) {
        let before = self.spans.len();
        self.spans.retain(|span| span.idle_views < KEPT_FOR_VIEWS);
        if self.spans.len() != before {
            self.by_page.clear();
            self.by_page
                .extend(self.spans.iter().enumerate().map(|(index, span)| (span.page, index)));
        }
        self.pieces.clear();
        let mut total = 0;
        for span in &mut self.spans {
            span.idle_views += 1;
            span.held = 0..0;
            if total < MAX_BYTES {
                span.offset = total;
                self.pieces.push(Piece {
                    at: span.page + span.wanted.start as u64,
                    len: span.wanted.len(),
                });
                total += span.wanted.len();
            }
        }
        self.bytes.resize(total, 0);
        self.bytes.shrink_to(2 * total);
        let fetched = memory.read_batch(&self.pieces, &mut self.bytes);
        for span in &mut self.spans[..fetched] {
            span.held = span.wanted.clone();
        }
        (self.cursor, self.foreseen) = (0, total);
        self.unforeseen.clear();
    }

    /// Reads some bytes that lie within one page.
    #[inline(always)]
    pub(crate) fn read(
        &mut self,
        memory: &dyn PhysicalMemory,
        at: PhysAddr,
        into: &mut [u8],
    ) -> Result<(), ReadError> {
        let start = at.page_offset() as usize;
        let part = start..start + into.len();
        let page = at - at.page_offset();
        let index = self.find(page);
        let held = index.map_or(0..0, |index| self.spans[index].held.clone());
        let index = match index {
            Some(index) if held.start <= part.start && part.end <= held.end => index,
            None if self.spans.len() >= MAX_PAGES => {
                return memory.read(at, into);
            }
            // A page that is absent does not join the plan, where it would cut every batch short.
            _ => self.fetch(memory, index, page, &part).map_err(|_| ReadError::Absent(at))?,
        };
        let span = &mut self.spans[index];
        span.wanted = cover(&span.wanted, &part);
        span.idle_views = 0;
        into.copy_from_slice(&self.bytes[span.offset + start - span.held.start..][..into.len()]);
        self.cursor = index;
        Ok(())
    }

    #[inline]
    fn find(&self, page: PhysAddr) -> Option<usize> {
        (self.cursor..self.cursor + 2)
            .find(|&index| self.spans.get(index).is_some_and(|span| span.page == page))
            .or_else(|| self.by_page.get(&page).copied())
    }

    #[cold]
    fn fetch(
        &mut self,
        memory: &dyn PhysicalMemory,
        index: Option<usize>,
        page: PhysAddr,
        part: &Range<usize>,
    ) -> Result<usize, ReadError> {
        let wanted = index.map_or(part.clone(), |index| cover(&self.spans[index].wanted, part));
        let held =
            wanted.start / READ_AROUND * READ_AROUND..wanted.end.next_multiple_of(READ_AROUND);
        let fetched = &mut [0; PAGE_SIZE as usize][held.clone()];
        memory.read(page + held.start as u64, fetched)?;
        if self.bytes.len() - self.foreseen >= MAX_UNFORESEEN {
            self.unforeseen.drain(..).for_each(|index| self.spans[index].held = 0..0);
            self.bytes.truncate(self.foreseen);
        }
        let span = Span { page, wanted, held, offset: self.bytes.len(), idle_views: 0 };
        self.bytes.extend_from_slice(fetched);
        let index = index.unwrap_or(self.spans.len());
        if index < self.spans.len() {
            self.spans[index] = span;
        } else {
            self.by_page.insert(page, index);
            self.spans.push(span);
        }
        self.unforeseen.push(index);
        Ok(index)
    }
}

#[inline]
fn cover(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.min(b.start)..a.end.max(b.end)
}
