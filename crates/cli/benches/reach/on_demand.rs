//! The baselines on Xen: the same engine over memory that is mapped as it is read.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::HashSet;
use std::ffi::{c_int, c_uint, c_void};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use exoscope_memory::{
    Access, Chunk, MappedMemory, PAGE_SIZE, PhysAddr, PhysicalMemory, ReadError, SourceLost,
};

const PROT_READ: c_int = 1;
/// A PV guest's reads alternate between a page table and the page that it maps.
const KEPT: usize = 2;

/// Maps each page as it is read, and unmaps it once the reader has moved on.
pub struct OnDemand {
    domain: u32,
    handle: *mut c_void,
    map: unsafe extern "C" fn(*mut c_void, u32, c_int, usize, *const u64, *mut c_int) -> *mut u8,
    unmap: unsafe extern "C" fn(*mut c_void, *mut u8, usize) -> c_int,
    /// The pages that were read last, the latest first.
    recent: Cell<[Option<(u64, *mut u8)>; KEPT]>,
    /// Each frame that it has mapped.
    pub frames: Arc<Mutex<HashSet<u64>>>,
    _library: libloading::Library,
}

// SAFETY: the handle and the mappings belong to the process.
unsafe impl Send for OnDemand {}

impl OnDemand {
    pub fn new(domain: u32) -> Result<Self> {
        type Open = unsafe extern "C" fn(*mut c_void, c_uint) -> *mut c_void;
        // SAFETY: the types are those of `xenforeignmemory.h`.
        unsafe {
            let library = libloading::Library::new("libxenforeignmemory.so.1")?;
            let handle = library.get::<Open>(b"xenforeignmemory_open")?(std::ptr::null_mut(), 0);
            ensure!(!handle.is_null(), "Xen's device cannot be opened");
            Ok(Self {
                domain,
                handle,
                map: *library.get(b"xenforeignmemory_map")?,
                unmap: *library.get(b"xenforeignmemory_unmap")?,
                recent: Cell::default(),
                frames: Arc::default(),
                _library: library,
            })
        }
    }

    fn page(&self, frame: u64) -> Option<*mut u8> {
        self.frames.lock().unwrap().insert(frame);
        let mut recent = self.recent.get();
        let known = recent.iter().position(|page| page.is_some_and(|page| page.0 == frame));
        recent[..=known.unwrap_or(KEPT - 1)].rotate_right(1);
        if known.is_none() {
            // SAFETY: the old page is no longer read, and the new one is a single frame.
            unsafe {
                recent[0].map(|(_, page)| (self.unmap)(self.handle, page, 1));
                let page = (self.map)(
                    self.handle,
                    self.domain,
                    PROT_READ,
                    1,
                    &frame,
                    std::ptr::null_mut(),
                );
                recent[0] = (!page.is_null()).then_some((frame, page));
            }
        }
        self.recent.set(recent);
        recent[0].map(|(_, page)| page)
    }
}

impl PhysicalMemory for OnDemand {
    fn ranges(&self) -> Vec<Range<PhysAddr>> {
        vec![PhysAddr(0)..PhysAddr(1 << 52)]
    }

    fn populated(&self, _: Range<PhysAddr>) -> Vec<Range<PhysAddr>> {
        Vec::new()
    }

    fn read(&self, mut at: PhysAddr, mut into: &mut [u8]) -> Result<(), ReadError> {
        while !into.is_empty() {
            let (part, rest) =
                into.split_at_mut(into.len().min((PAGE_SIZE - at.page_offset()) as usize));
            let page = self.page(at.0 / PAGE_SIZE).ok_or(ReadError::Absent(at))?;
            // SAFETY: the bytes lie within the page, which is mapped.
            unsafe { page.add(at.page_offset() as usize).copy_to(part.as_mut_ptr(), part.len()) };
            (at, into) = (at + part.len() as u64, rest);
        }
        Ok(())
    }

    fn access(&self) -> Access<'_> {
        Access::Mapped(self)
    }

    fn health(&self) -> Result<(), SourceLost> {
        Ok(())
    }
}

impl MappedMemory for OnDemand {
    fn chunk(&self, _: PhysAddr) -> Option<Chunk<'_>> {
        None
    }
}
