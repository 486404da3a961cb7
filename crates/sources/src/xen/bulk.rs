//! All of a domain's memory, mapped a piece at a time and not kept.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;

use exoscope_memory::{BulkMemory, PAGE_SIZE, Page, PhysAddr, Refusal, SourceLost};

use super::domain::{Domain, Handle};
use super::leases::{Mapper, Mapping};

const GET_FRAME_TYPES: u32 = 61;
/// The types from this one up are broken frames, and those that the domain does not own.
const FIRST_ABSENT_TYPE: u64 = 0xd << 28;
/// With its request, a batch fits the buffers of one page that Xen's library keeps.
const BATCH: usize = 480;
/// A PVH or HVM guest can put a page at any address, so the search ends this far above its size.
const MAX_GAPS: u64 = (1 << 40) / PAGE_SIZE;

/// `struct xen_domctl_getpageframeinfo3`. Xen replaces each frame with its type.
#[repr(C)]
struct TypesRequest {
    count: u64,
    frames: *mut [u64; BATCH],
}

impl Domain {
    /// Which of the frames from `first` on are its own.
    fn owns(&self, first: u64) -> io::Result<[bool; BATCH]> {
        let body = |frames: *mut [u64; BATCH]| {
            // SAFETY: this is the room for the answer.
            unsafe { frames.write(std::array::from_fn(|index| first + index as u64)) };
            TypesRequest { count: BATCH as u64, frames }
        };
        // SAFETY: the body is this command's, and it names only the answer, with its length.
        let (_, types) = unsafe { self.xen.control.domctl(GET_FRAME_TYPES, self.id, body) }?;
        Ok(types.map(|kind| kind < FIRST_ABSENT_TYPE))
    }
}

impl BulkMemory for Handle {
    fn survey(&self) -> Result<Vec<Range<PhysAddr>>, Refusal> {
        let Domain { xen, id, .. } = *self.0;
        if xen.control.is_overcommitted(id) {
            return Err(Refusal {
                cause: "Xen has fewer pages for it than it has frames, and touching them all would crash it".into(),
                hint: "wait until its balloon has filled, or raise its memory with `xl mem-set`".into(),
            });
        }
        let failed = |error| Refusal {
            cause: format!("Xen does not list the domain's frames: {error}"),
            hint: "check that the domain still exists, and Xen's XSM policy".into(),
        };
        let info = self.0.info();
        let mut last = xen.control.last_frame(id, info.is_paravirtualized()).map_err(failed)?;
        if !info.is_paravirtualized() {
            last = last.min(info.pages + MAX_GAPS);
        }
        let mut ranges: Vec<Range<PhysAddr>> = Vec::new();
        for first in (0..=last).step_by(BATCH) {
            let frames = (first..).zip(self.0.owns(first).map_err(failed)?);
            for at in
                frames.filter(|&(_, is_own)| is_own).map(|(frame, _)| PhysAddr(frame * PAGE_SIZE))
            {
                match ranges.last_mut() {
                    Some(range) if range.end == at => range.end = at + PAGE_SIZE,
                    _ => ranges.push(at..at + PAGE_SIZE),
                }
            }
        }
        Ok(ranges)
    }

    fn copy(&self, at: PhysAddr, into: &mut [u8]) -> Result<u64, SourceLost> {
        let pages = into.chunks_exact_mut(PAGE_SIZE as usize);
        let frames: Vec<u64> = (at.0 / PAGE_SIZE..).take(pages.len()).collect();
        let mapping = self.0.map(&frames);
        let mut absent = 0;
        for (index, part) in pages.enumerate() {
            if let Some(page) = mapping.as_ref().and_then(|mapping| mapping.page(index)) {
                // SAFETY: the page stays mapped until the end of this function.
                unsafe { Page::new(page).copy(PhysAddr(0), part) };
            } else {
                part.fill(0);
                absent += PAGE_SIZE;
            }
        }
        if absent > 0 {
            self.0.explain_absence();
        }
        self.0.health().map(|()| absent)
    }
}
