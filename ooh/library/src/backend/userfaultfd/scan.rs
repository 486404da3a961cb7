//! `PAGEMAP_SCAN`, which skips empty page tables and answers in ranges.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::ptr;
use std::sync::LazyLock;

use linux_raw_sys::general::{
    PAGE_IS_FILE, PAGE_IS_PRESENT, PAGE_IS_SWAPPED, PAGE_IS_WRITTEN, PM_SCAN_WP_MATCHING,
    page_region, pm_scan_arg,
};
use rustix::fs::OFlags;
use rustix::io;
use rustix::ioctl::{Ioctl, IoctlOutput, Opcode, ioctl, opcode};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use rustix::process::getpid;

use super::Survey;
use super::descriptor::{Descriptor, Mode};
use crate::PAGE_SIZE;
use crate::layout::HUGE_PAGE;
use crate::pages::Pages;
use crate::process::Process;

/// The kernel's own buffer has this many. With more, some releases misreport where they stopped.
const REGIONS: usize = 512;
const WRITTEN: u64 = PAGE_IS_WRITTEN as u64;

/// Open runs that lie closer than this are protected in one call.
const NEAR: u64 = 16 * PAGE_SIZE;

/// Its open pages may be holes, so only those that `protect` finds are known to be the process's own.
/// Pages of `registered` count even if they are flagged as a file's, as
/// the huge page of zeros is.
pub(super) fn survey(pagemap: &OwnedFd, pages: &Pages, registered: &Pages) -> io::Result<Survey> {
    static IS_QUICK: LazyLock<bool> = LazyLock::new(|| holes_count_as_written().unwrap_or(false));
    let (mut own, mut open) = (Pages::default(), Pages::default());
    for range in registered.ranges() {
        let request = if *IS_QUICK { unprotected() } else { existing() };
        run(pagemap, range.clone(), request, |run, is_written| {
            if is_written { &mut open } else { &mut own }.push(run);
        })?;
    }
    if *IS_QUICK {
        own = registered.without(&open);
    }
    let file = PAGE_IS_FILE.into();
    let not_of_a_file = pm_scan_arg { category_mask: file, category_inverted: file, ..existing() };
    let mut unregistered = Pages::default();
    for range in pages.without(registered).ranges() {
        run(pagemap, range.clone(), not_of_a_file, |run, _| unregistered.push(run))?;
    }
    Ok(Survey { own: own.union(&unregistered), open })
}

/// Protects the pages of these runs that exist, and adds them to `protected`.
pub(super) fn protect(
    pagemap: &OwnedFd,
    runs: impl Iterator<Item = Range<u64>>,
    protected: &mut Pages,
) -> io::Result<()> {
    let request =
        pm_scan_arg { flags: PM_SCAN_WP_MATCHING.into(), category_mask: WRITTEN, ..existing() };
    let mut runs = runs.peekable();
    while let Some(mut range) = runs.next() {
        while let Some(next) = runs.next_if(|next| next.start - range.end < NEAR) {
            range.end = next.end;
        }
        run(pagemap, range, request, |run, _| protected.push(run))?;
    }
    Ok(())
}

/// The kernel answers this one request in a tenth of the time of any other.
fn unprotected() -> pm_scan_arg {
    pm_scan_arg { category_mask: WRITTEN, category_anyof_mask: 0, ..existing() }
}

/// Early releases leave a hole that has no page table out of that answer, and with it a huge page that
/// was discarded.
fn holes_count_as_written() -> Option<bool> {
    const SIZE: usize = 2 * HUGE_PAGE as usize;
    let own = Process::open(getpid()).ok()?;
    let (pagemap, descriptor) = (
        own.file("pagemap", OFlags::RDONLY).ok()?,
        Descriptor::open(&own, Mode::Asynchronous).ok()?,
    );
    // SAFETY: the mapping is new, and is never touched.
    let start = unsafe {
        mmap_anonymous(ptr::null_mut(), SIZE, ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE)
    }
    .ok()?;
    let (hole, mut found) = (start as u64..start as u64 + SIZE as u64, Pages::default());
    let outcome = descriptor
        .register(&hole)
        .and_then(|()| run(&pagemap, hole.clone(), unprotected(), |run, _| found.push(run)));
    // SAFETY: nothing else knows of the mapping.
    let _ = unsafe { munmap(start, SIZE) };
    Some(outcome.is_ok() && found.covers(&hole))
}

fn existing() -> pm_scan_arg {
    pm_scan_arg {
        size: size_of::<pm_scan_arg>() as u64,
        category_anyof_mask: (PAGE_IS_PRESENT | PAGE_IS_SWAPPED).into(),
        return_mask: WRITTEN,
        // SAFETY: the structure is plain numbers.
        ..unsafe { std::mem::zeroed() }
    }
}

fn run(
    pagemap: &OwnedFd,
    Range { mut start, end }: Range<u64>,
    request: pm_scan_arg,
    mut visit: impl FnMut(Range<u64>, bool),
) -> io::Result<()> {
    let mut regions = Vec::<page_region>::with_capacity(REGIONS);
    while start < end {
        let (vec, vec_len) = (regions.as_mut_ptr() as u64, REGIONS as u64);
        let mut request = pm_scan_arg { start, end, vec, vec_len, ..request };
        // SAFETY: the kernel fills at most `vec_len` regions, and returns how many.
        unsafe { regions.set_len(ioctl(pagemap, Scan(&mut request))?) };
        regions.iter().for_each(|region| visit(region.start..region.end, region.categories != 0));
        start = request.walk_end;
    }
    Ok(())
}

struct Scan<'a>(&'a mut pm_scan_arg);

// SAFETY: this is the request of `linux/fs.h`, with its structure and its result.
unsafe impl Ioctl for Scan<'_> {
    type Output = usize;
    const IS_MUTATING: bool = true;

    fn opcode(&self) -> Opcode {
        opcode::read_write::<pm_scan_arg>(b'f', 16)
    }

    fn as_ptr(&mut self) -> *mut c_void {
        ptr::from_mut(self.0).cast()
    }

    unsafe fn output_from_ptr(count: IoctlOutput, _: *mut c_void) -> io::Result<usize> {
        Ok(count as usize)
    }
}
