//! The soft-dirty bits. They are read and cleared in two steps, so the process is stopped for both.
//!
//! The bit alone misses a page that was discarded, a page table that `mremap` moved whole, and all of
//! hugetlbfs. So each entry is also compared with the one before. The kernel leaves the bit of a pinned
//! page set, but not that of a pinned huge page.

use std::hint::black_box;
use std::os::fd::OwnedFd;

use rustix::fs::OFlags;
use rustix::io::{self, Errno};
use rustix::process::{Pid, getpid};

use super::Backend;
use super::pagemap::{
    self, BLOCK_PAGES, Block, EXCLUSIVE, PLACE, PRESENT, SOFT_DIRTY, SWAPPED, is_own,
};
use crate::error::{Error, Result};
use crate::helper::{Helper, Scratch};
use crate::layout::{Backing, HUGE_PAGE, Layout};
use crate::pages::Pages;
use crate::process::{Claim, Process, has_pins};
use crate::ptrace::while_stopped;
use crate::{Changes, Lapse};

/// The address of a block, and its entries.
type Record = [u64; 1 + BLOCK_PAGES];

pub(super) struct SoftDirty {
    pid: Pid,
    is_own: bool,
    tasks: OwnedFd,
    pagemap: OwnedFd,
    clear_refs: OwnedFd,
    status: OwnedFd,
    /// Whether the process had pinned pages when the bits were last cleared.
    had_pins: bool,
    sees_frames: bool,
    helper: Helper,
    scratch: Scratch,
    /// The blocks that were not empty at the last collection.
    earlier: Vec<Record>,
    _claim: Claim,
}

/// Why it may miss a change here.
pub(super) fn objection() -> Option<Error> {
    let cause = "without CAP_SYS_ADMIN it can miss a large mremap, so it is used only if named";
    (fresh_entry().ok()? & PLACE == 0).then(|| Error::unavailable(cause))
}

/// The entry of a page that has just been written, if this kernel marks that.
fn fresh_entry() -> Result<u64> {
    let mut page = Scratch::new(1).map_err(Error::of("map a page"))?;
    let pagemap = Process::open(getpid())?.file("pagemap", OFlags::RDONLY)?;
    black_box(page.words())[0] = 1;
    let mut entry = [0];
    pagemap::read(&pagemap, page.words().as_ptr() as u64, &mut entry)
        .map_err(Error::of("read pagemap"))?;
    let lacking = || Error::unavailable("this kernel was built without CONFIG_MEM_SOFT_DIRTY");
    Some(entry[0]).filter(|entry| entry & SOFT_DIRTY != 0).ok_or_else(lacking)
}

impl SoftDirty {
    pub fn open(process: &Process) -> Result<Self> {
        Ok(Self {
            sees_frames: fresh_entry()? & PLACE != 0,
            pid: process.pid,
            is_own: process.is_own,
            tasks: process.file("task", OFlags::DIRECTORY)?,
            pagemap: process.file("pagemap", OFlags::RDONLY)?,
            clear_refs: process.file("clear_refs", OFlags::WRONLY)?,
            status: process.file("status", OFlags::RDONLY)?,
            had_pins: false,
            helper: Helper::new().map_err(Error::of("map a stack"))?,
            scratch: Scratch::new(1).map_err(Error::of("map a buffer"))?,
            earlier: Vec::new(),
            _claim: process.claim("smaps")?,
        })
    }

    /// Puts the blocks that are not empty in the scratch, and clears the bits. Returns their number,
    /// and whether the process stood still.
    fn read_and_clear(&mut self, blocks: &[u64], is_held: bool) -> io::Result<(usize, bool)> {
        let words = blocks.len() * (1 + BLOCK_PAGES);
        if self.scratch.words().len() < words {
            self.scratch = Scratch::new(words.next_power_of_two())?;
        }
        let records: &mut [Record] = self.scratch.words().as_chunks_mut().0;
        let (pagemap, clear_refs) = (&self.pagemap, &self.clear_refs);
        let mut job = || {
            let mut count = 0;
            for &block in blocks {
                let [address, entries @ ..] = records.get_mut(count).ok_or(Errno::NOBUFS)?;
                *address = block;
                pagemap::read(pagemap, block, entries)?;
                count += usize::from(
                    entries.iter().fold(0, |all, one| all | one) & (PRESENT | SWAPPED) != 0,
                );
            }
            io::write(clear_refs, b"4").map(|_| count)
        };
        let threads = (self.pid, self.is_own, &self.tasks);
        match (!is_held).then(|| while_stopped(&mut self.helper, threads, &mut job)) {
            Some(Ok(count)) => Ok((count?, true)),
            _ if self.is_own => Ok((self.helper.run(&mut job)?, is_held)),
            _ => Ok((job()?, is_held)),
        }
    }
}

impl Backend for SoftDirty {
    fn collect(&mut self, layout: &Layout, is_held: bool) -> Result<Changes> {
        let blocks = pagemap::blocks(&layout.pages_of(|area| area.backing != Backing::Shared))?;
        let pins_before = has_pins(&self.status)?;
        let (count, stood_still) =
            self.read_and_clear(&blocks, is_held).map_err(Error::of("read and clear the bits"))?;
        let had_pins =
            std::mem::replace(&mut self.had_pins, pins_before || has_pins(&self.status)?);
        let current: &[Record] = &self.scratch.words().as_chunks().0[..count];
        let huge = layout.pages_of(|area| area.may_be_huge);
        let (mut pages, mut old_records, mut new_records) =
            (Pages::default(), &self.earlier[..], current);
        for block in blocks {
            let (old, new) = (take(&mut old_records, block), take(&mut new_records, block));
            if old.is_none() && new.is_none() {
                continue;
            }
            let (old, new) = (old.unwrap_or(&[0; BLOCK_PAGES]), new.unwrap_or(&[0; BLOCK_PAGES]));
            let is_hugetlbfs = huge.within(&(block..block + HUGE_PAGE)).next().is_some();
            if is_hugetlbfs || had_pins && may_be_one_page(old) {
                pagemap::select(&mut pages, block, |at| is_own(old[at]) || is_own(new[at]));
            } else {
                pagemap::select(&mut pages, block, |at| {
                    differs(old[at], new[at], self.sees_frames)
                });
            }
        }
        self.earlier.clear();
        self.earlier.extend_from_slice(current);
        Ok(Changes { pages, lapse: (!stood_still).then_some(Lapse::NotStopped) })
    }
}

/// Moves on to a block, and gives its entries if it has a record.
fn take<'a>(records: &mut &'a [Record], block: u64) -> Option<&'a Block> {
    while records.first()?[0] < block {
        *records = &records[1..];
    }
    let [address, entries @ ..] = records.first()?;
    (*address == block).then_some(entries)
}

/// A caller that sees no frames cannot tell a huge page from any full block.
fn may_be_one_page(block: &Block) -> bool {
    let first = block[0] & PLACE;
    let follows = |(entry, frame): (&u64, u64)| first == 0 || entry & PLACE == frame;
    block.iter().all(|entry| entry & PRESENT != 0) && block.iter().zip(first..).all(follows)
}

#[inline]
fn differs(old: u64, new: u64, sees_frames: bool) -> bool {
    if !is_own(new) || !is_own(old) {
        return is_own(new) || is_own(old);
    }
    // Without frames, a page that is shared with a child looks like the page of zeros.
    let may_be_zeros = !sees_frames && new & (PRESENT | EXCLUSIVE) == PRESENT;
    new & SOFT_DIRTY != 0 || (old ^ new) & (PRESENT | PLACE) != 0 || may_be_zeros
}
