//! The processor's log of written addresses, which the module epml passes on through a mapped ring.
#![allow(unsafe_code)]

use std::num::NonZeroU64;
use std::os::fd::AsRawFd;
use std::ptr;

use rustix::fs::OFlags;
use rustix::ioctl::{Getter, Opcode, Updater, ioctl, opcode};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::Backend;
use super::device::{self, GROUP};
use crate::Changes;
use crate::error::{Error, Result};
use crate::forks::ParentOnly;
use crate::layout::Layout;
use crate::process::Process;

const TRACK: Opcode = opcode::read_write::<Start>(GROUP, 0x48);
const COLLECT: Opcode = opcode::read::<Harvest>(GROUP, 0x49);

/// `struct ooh_span`.
type Span = [u64; 2];

/// `struct epml_start`.
#[repr(C)]
struct Start {
    memory: i32,
    ring_spans: u32,
}

/// `struct epml_harvest`.
#[repr(C)]
struct Harvest {
    first: u64,
    count: u64,
    lapse: u64,
    revision: Option<NonZeroU64>,
}

pub(super) struct Epml {
    device: ParentOnly,
    ring: *mut Span,
    /// A power of two.
    ring_spans: usize,
    revision: Option<NonZeroU64>,
}

// SAFETY: the mapping belongs to this value, and to no thread.
unsafe impl Send for Epml {}

impl Epml {
    pub fn open(process: &Process) -> Result<Self> {
        let device = device::open("epml")?;
        let memory = process.file("mem", OFlags::RDONLY)?;
        let mut start = Start { memory: memory.as_raw_fd(), ring_spans: 0 };
        // SAFETY: the request has this structure.
        unsafe { ioctl(&device, Updater::<TRACK, _>::new(&mut start)) }
            .map_err(device::refusal("ask the module to track"))?;
        let ring_spans = start.ring_spans as usize;
        let bytes = ring_spans * size_of::<Span>();
        // SAFETY: the kernel chooses the place. A shared mapping would be named by each collection of
        // this process, and a private one that is never written shows the same pages.
        let ring = unsafe {
            mm::mmap(ptr::null_mut(), bytes, ProtFlags::READ, MapFlags::PRIVATE, &device, 0)
        };
        let ring = ring.map_err(Error::of("map the module's ring"))?;
        let own = Self { device, ring: ring.cast(), ring_spans, revision: None };
        // SAFETY: a child never uses this back end. Its copy of the mapping would keep the tracker alive.
        unsafe { mm::madvise(ring, bytes, Advice::LinuxDontFork) }
            .map_err(Error::of("keep the module's ring from children"))?;
        Ok(own)
    }
}

impl Backend for Epml {
    fn collect(&mut self, _layout: &Layout, _is_held: bool) -> Result<Changes> {
        // SAFETY: the request fills this structure.
        let harvest = unsafe { ioctl(&self.device, Getter::<COLLECT, Harvest>::new()) }
            .map_err(Error::of("ask the module for changes"))?;
        let spans = (harvest.first..harvest.first + harvest.count).map(|slot| {
            // SAFETY: it lies in the ring, where the module leaves it alone until the next request.
            let [start, end] =
                unsafe { self.ring.add(slot as usize & (self.ring_spans - 1)).read() };
            start..end
        });
        let pages = spans.collect();
        self.revision = harvest.revision;
        Ok(Changes { pages, lapse: device::lapse(harvest.lapse) })
    }

    fn needs_layout(&self) -> bool {
        false
    }

    fn revision(&self) -> Option<NonZeroU64> {
        self.revision
    }
}

impl Drop for Epml {
    fn drop(&mut self) {
        // SAFETY: nothing refers to the mapping any more.
        let _ = unsafe { mm::munmap(self.ring.cast(), self.ring_spans * size_of::<Span>()) };
    }
}
