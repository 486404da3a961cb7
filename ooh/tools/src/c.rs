//! The functions of `ooh.h`, which says what each pointer must be.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int, c_uint};
use std::os::fd::BorrowedFd;
use std::sync::Once;
use std::{ptr, slice};

use exoscope_ooh::Options;

use crate::{Failure, Report, keeper};

const HELD: c_uint = 1;

thread_local! {
    /// With a destructor, its first use would call `malloc`.
    static LAST_ERROR: RefCell<[u8; 1024]> = const { RefCell::new([0; 1024]) };
}

struct Tracker {
    inner: exoscope_ooh::Tracker,
    method: CString,
}

/// `struct ooh_changes`, and what it points to.
#[repr(C)]
struct Changes {
    ranges: *const [u64; 2],
    count: usize,
    lapse: *const c_char,
    method: *const c_char,
    owned: (Vec<[u64; 2]>, Option<CString>, CString),
}

impl From<Report> for Changes {
    fn from(Report { ranges, lapse, method }: Report) -> Self {
        let (lapse, method) = (lapse.map(text), text(method));
        Self {
            ranges: ranges.as_ptr(),
            count: ranges.len(),
            lapse: lapse.as_deref().map_or(ptr::null(), CStr::as_ptr),
            method: method.as_ptr(),
            owned: (ranges, lapse, method),
        }
    }
}

fn text(words: impl Into<Vec<u8>>) -> CString {
    CString::new(words).unwrap_or_default()
}

fn report(Failure { errno, message }: Failure) {
    LAST_ERROR.with_borrow_mut(|last| {
        let length = message.floor_char_boundary(last.len() - 1);
        last[..length].copy_from_slice(&message.as_bytes()[..length]);
        last[length] = 0;
    });
    drop(message);
    nix::errno::Errno::set_raw(errno);
}

fn boxed<T>(job: impl FnOnce() -> Result<T, Failure>) -> Option<Box<T>> {
    static ALLOW_FORKS: Once = Once::new();
    // SAFETY: this is called once, and not during an allocation.
    ALLOW_FORKS.call_once(|| unsafe { dlmalloc::enable_alloc_after_fork() });
    job().map(Box::new).map_err(report).ok()
}

fn process(pid: libc::pid_t) -> Result<u32, Failure> {
    let known = u32::try_from(pid).ok().filter(|&pid| pid != 0);
    known.ok_or_else(|| Failure::invalid(format!("{pid} is no process id")))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ooh_start(
    pid: libc::pid_t,
    method: *const c_char,
    ranges: *const [u64; 2],
    count: usize,
    flags: c_uint,
) -> Option<Box<Tracker>> {
    boxed(|| {
        if flags & !HELD != 0 {
            return Err(Failure::invalid(format!("the flags {flags:#x} are not known")));
        }
        let mut options = Options::new().held(flags == HELD);
        if pid != 0 {
            options = options.pid(process(pid)?);
        }
        if !method.is_null() {
            // SAFETY: it is a string.
            options = options.method(unsafe { CStr::from_ptr(method) }.to_string_lossy().parse()?);
        }
        let ranges = match count {
            0 => &[],
            _ if ranges.is_null() => return Err(Failure::invalid("the ranges are NULL")),
            // SAFETY: there are this many.
            _ => unsafe { slice::from_raw_parts(ranges, count) },
        };
        let inner =
            ranges.iter().fold(options, |all, &[start, end]| all.range(start..end)).start()?;
        Ok(Tracker { method: text(inner.method().name()), inner })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ooh_method(tracker: Option<&Tracker>) -> *const c_char {
    tracker.map_or(ptr::null(), |tracker| tracker.method.as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn ooh_collect(tracker: Option<&mut Tracker>) -> Option<Box<Changes>> {
    boxed(|| {
        let tracker = &mut tracker.ok_or_else(|| Failure::invalid("the tracker is NULL"))?.inner;
        Ok(Report::new(&tracker.collect()?, tracker.method()).into())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ooh_stop(_tracker: Option<Box<Tracker>>) {}

#[unsafe(no_mangle)]
extern "C" fn ooh_changed(changes: Option<&Changes>, address: u64) -> c_int {
    // Without an answer, any page may have changed.
    let Some(Changes { owned: (ranges, ..), .. }) = changes else { return 1 };
    let next = ranges.get(ranges.partition_point(|&[_, end]| end <= address));
    next.is_some_and(|&[start, _]| start <= address).into()
}

#[unsafe(no_mangle)]
extern "C" fn ooh_free_changes(_changes: Option<Box<Changes>>) {}

#[unsafe(no_mangle)]
extern "C" fn ooh_error() -> *const c_char {
    LAST_ERROR.with(|last| last.as_ptr().cast_const().cast())
}

#[unsafe(no_mangle)]
extern "C" fn ooh_prepare(pid: libc::pid_t) -> c_int {
    boxed(|| keeper::prepare(process(pid)?)).map_or(-1, |_| 0)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ooh_checkpoint(
    pid: libc::pid_t,
    parent: c_int,
    images: c_int,
) -> Option<Box<Changes>> {
    // SAFETY: the caller keeps both open during the call.
    let folder =
        |descriptor| (descriptor >= 0).then(|| unsafe { BorrowedFd::borrow_raw(descriptor) });
    boxed(|| {
        let images =
            folder(images).ok_or_else(|| Failure::invalid("there is no folder for the mark"))?;
        Ok(keeper::checkpoint(process(pid)?, folder(parent), images)?.into())
    })
}
