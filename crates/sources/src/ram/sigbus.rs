//! Survives a mapped file that shrinks.
//!
//! A load beyond a file's end raises SIGBUS, and no test beforehand can rule that out. The handler
//! puts zeros over the whole mapping and marks it, so the load completes and its look is discarded.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::{io, mem, ptr};

/// A signal handler can take no lock, so the table has a fixed size.
static SLOTS: [Slot; 4096] = [const { Slot::free() }; 4096];
static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();

struct Slot {
    start: AtomicUsize,
    len: AtomicUsize,
    faulted: AtomicBool,
}

impl Slot {
    const fn free() -> Self {
        Self {
            start: AtomicUsize::new(0),
            len: AtomicUsize::new(0),
            faulted: AtomicBool::new(false),
        }
    }
}

/// Guards one mapping, and must be dropped before it.
pub(super) struct Guard(&'static Slot);

impl Guard {
    pub fn new(mapping: &memmap2::MmapRaw) -> io::Result<Self> {
        PREVIOUS.get_or_init(install);
        let start = mapping.as_ptr() as usize;
        let slot =
            SLOTS.iter().find(|slot| slot.start.compare_exchange(0, start, SeqCst, SeqCst).is_ok());
        let slot = slot
            .ok_or_else(|| io::Error::other(format!("{} files are mapped already", SLOTS.len())))?;
        slot.faulted.store(false, SeqCst);
        slot.len.store(mapping.len(), SeqCst);
        Ok(Self(slot))
    }

    pub fn has_faulted(&self) -> bool {
        self.0.faulted.load(SeqCst)
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.len.store(0, SeqCst);
        self.0.start.store(0, SeqCst);
    }
}

fn install() -> libc::sigaction {
    // SAFETY: zeros are a valid `sigaction`, and the handler has the form that SA_SIGINFO needs.
    unsafe {
        let (mut action, mut previous): (libc::sigaction, libc::sigaction) = mem::zeroed();
        action.sa_sigaction = handle as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, &mut previous);
        previous
    }
}

extern "C" fn handle(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t`.
    let address = unsafe { (*info).si_addr() } as usize;
    for slot in &SLOTS {
        let (start, len) = (slot.start.load(SeqCst), slot.len.load(SeqCst));
        // The second load rules out a length that belongs to the slot's next owner.
        if address.wrapping_sub(start) < len && slot.start.load(SeqCst) == start {
            slot.faulted.store(true, SeqCst);
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
            // SAFETY: the range is a mapping of ours, kept alive by the load that faulted in it.
            let zeros =
                unsafe { libc::mmap(start as *mut c_void, len, libc::PROT_READ, flags, -1, 0) };
            if zeros != libc::MAP_FAILED {
                return;
            }
        }
    }
    // The fault is somebody else's. It recurs on return, and meets the earlier handler.
    if let Some(previous) = PREVIOUS.get() {
        // SAFETY: this action came from the kernel.
        unsafe { libc::sigaction(libc::SIGBUS, previous, ptr::null_mut()) };
    }
}
