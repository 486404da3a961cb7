//! One frame of a domain, mapped for writing.
#![allow(unsafe_code)]

use std::io;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU8, Ordering};

use exoscope_memory::PAGE_SIZE;

use crate::xen::foreign::{Foreign, ForeignMapping};
use crate::xen::leases::Mapping;

/// A page of a domain, which the guest may write at the same time.
pub struct Frame {
    pub(super) start: NonNull<u8>,
    _mapping: ForeignMapping,
}

impl Frame {
    pub(super) fn map(foreign: &'static Foreign, domain: u16, frame: u64) -> io::Result<Self> {
        let mapping = foreign.map_with(libc::PROT_READ | libc::PROT_WRITE, domain, &[frame])?;
        Ok(Self { start: mapping.page(0).ok_or(io::ErrorKind::NotFound)?, _mapping: mapping })
    }

    fn bytes(&self) -> &[AtomicU8; PAGE_SIZE as usize] {
        // SAFETY: the page stays mapped, and atomics may change at any time.
        unsafe { self.start.cast().as_ref() }
    }

    /// The byte at an offset.
    pub fn get(&self, offset: usize) -> u8 {
        self.bytes()[offset].load(Ordering::SeqCst)
    }

    /// Changes one byte.
    pub fn set(&self, offset: usize, byte: u8) {
        self.bytes()[offset].store(byte, Ordering::Release);
    }

    /// Changes one byte, unless the guest has got there first.
    pub fn replace(&self, offset: usize, old: u8, new: u8) {
        let _ = self.bytes()[offset].compare_exchange(old, new, Ordering::SeqCst, Ordering::SeqCst);
    }
}

// SAFETY: a mapping belongs to the process, and its bytes are only touched as atomics.
unsafe impl Send for Frame {}
