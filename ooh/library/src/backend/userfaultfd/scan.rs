//! `PAGEMAP_SCAN`, which skips empty page tables and answers in ranges.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::ptr;

use linux_raw_sys::general::{
    PAGE_IS_FILE, PAGE_IS_PRESENT, PAGE_IS_SWAPPED, PAGE_IS_WRITTEN, PM_SCAN_WP_MATCHING,
    page_region, pm_scan_arg,
};
use rustix::io;
use rustix::ioctl::{Ioctl, IoctlOutput, Opcode, ioctl, opcode};

use super::Survey;
use crate::pages::Pages;

/// The kernel's own buffer has this many. With more, some releases misreport where they stopped.
const REGIONS: usize = 512;
const WRITTEN: u64 = PAGE_IS_WRITTEN as u64;

/// Pages of `registered` count even if they are flagged as a file's, as the huge page of zeros is.
pub(super) fn survey(pagemap: &OwnedFd, pages: &Pages, registered: &Pages) -> io::Result<Survey> {
    let file = PAGE_IS_FILE.into();
    let not_of_a_file = pm_scan_arg { category_mask: file, category_inverted: file, ..existing() };
    let (mut survey, mut unregistered) = (Survey::default(), Pages::default());
    for range in registered.ranges() {
        run(pagemap, range.clone(), existing(), |run, is_written| {
            survey.own.push(run.clone());
            if is_written {
                survey.open.push(run);
            }
        })?;
    }
    for range in pages.without(registered).ranges() {
        run(pagemap, range.clone(), not_of_a_file, |run, _| unregistered.push(run))?;
    }
    Ok(Survey { own: survey.own.union(&unregistered), ..survey })
}

/// Protects the pages that exist and are open, and adds them to `protected`.
pub(super) fn protect(
    pagemap: &OwnedFd,
    range: Range<u64>,
    protected: &mut Pages,
) -> io::Result<()> {
    let request =
        pm_scan_arg { flags: PM_SCAN_WP_MATCHING.into(), category_mask: WRITTEN, ..existing() };
    run(pagemap, range, request, |run, _| protected.push(run))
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
