//! `/proc/PID/pagemap`, in blocks of one page table each.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::slice;

use rustix::io::{self, Errno};

use crate::PAGE_SIZE;
use crate::error::{Error, Result};
use crate::layout::HUGE_PAGE;
use crate::pages::Pages;

/// The file has an entry for each page, used or not, so a sparse process costs as much as a full one.
const MOST_BYTES: u64 = 4 << 40;

pub(super) const BLOCK_PAGES: usize = (HUGE_PAGE / PAGE_SIZE) as usize;
pub(super) type Block = [u64; BLOCK_PAGES];

/// The frame or the place in swap. It is zero for a reader without `CAP_SYS_ADMIN`.
pub(super) const PLACE: u64 = (1 << 55) - 1;
pub(super) const SOFT_DIRTY: u64 = 1 << 55;
pub(super) const EXCLUSIVE: u64 = 1 << 56;
pub(super) const PROTECTED: u64 = 1 << 57;
const FILE: u64 = 1 << 61;
pub(super) const SWAPPED: u64 = 1 << 62;
pub(super) const PRESENT: u64 = 1 << 63;

/// Whether the process has a page of its own here, and not a hole or a page of a file.
pub(super) fn is_own(entry: u64) -> bool {
    entry & (PRESENT | SWAPPED) != 0 && entry & FILE == 0
}

/// The address of each block that holds some of the pages.
pub(super) fn blocks(pages: &Pages) -> Result<Vec<u64>> {
    if pages.bytes() > MOST_BYTES {
        return Err(Error::unavailable(format!(
            "the process maps {} GiB, and this method reads at most {}; track ranges of it",
            pages.bytes() >> 30,
            MOST_BYTES >> 30
        )));
    }
    let starts = |range: &Range<u64>| {
        (range.start & !(HUGE_PAGE - 1)..range.end).step_by(HUGE_PAGE as usize)
    };
    let mut blocks: Vec<u64> = pages.ranges().iter().flat_map(starts).collect();
    blocks.dedup();
    Ok(blocks)
}

pub(super) fn read(pagemap: &OwnedFd, address: u64, entries: &mut [u64]) -> io::Result<()> {
    // SAFETY: any bytes are valid as words.
    let bytes = unsafe {
        slice::from_raw_parts_mut(entries.as_mut_ptr().cast::<u8>(), size_of_val(entries))
    };
    match io::retry_on_intr(|| io::pread(pagemap, &mut *bytes, address / PAGE_SIZE * 8))? {
        0 => return Err(Errno::SRCH),
        // The file ends one page before the last block does.
        length => bytes[length..].fill(0),
    }
    Ok(())
}

/// Adds the pages of a block whose index `is_wanted` accepts.
#[inline]
pub(super) fn select(into: &mut Pages, address: u64, is_wanted: impl Fn(usize) -> bool) {
    let mut index = 0;
    while let Some(first) = (index..BLOCK_PAGES).find(|&index| is_wanted(index)) {
        index = (first + 1..BLOCK_PAGES).find(|&index| !is_wanted(index)).unwrap_or(BLOCK_PAGES);
        into.push(address + first as u64 * PAGE_SIZE..address + index as u64 * PAGE_SIZE);
    }
}
