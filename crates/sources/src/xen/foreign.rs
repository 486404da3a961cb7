//! Mappings of another domain's frames. Only breakpoints use writable ones, which would crash a PV
//! guest, since such a page can no longer become a page table.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};

use exoscope_memory::{PAGE_SIZE, Page, PhysAddr, SinglePage};

use super::leases::Mapping;
use super::library::{Connection, Library};
use crate::{OpenError, meter};

/// Half of the mappings that Linux allows a process by default.
const MAX_IN_PROCESS: usize = 32_768;
static IN_PROCESS: AtomicUsize = AtomicUsize::new(0);

/// libxenforeignmemory.
pub(super) struct Foreign {
    connection: Connection,
    map: unsafe extern "C" fn(Connection, u32, c_int, usize, *const u64, *mut c_int) -> *mut u8,
    unmap: unsafe extern "C" fn(Connection, *mut u8, usize) -> c_int,
}

/// Some frames, side by side in this process. It keeps them, and their domain, from being freed.
pub(super) struct ForeignMapping {
    foreign: &'static Foreign,
    start: NonNull<u8>,
    /// Zero for each frame that was mapped. A load from any other is a fault.
    errors: Vec<c_int>,
}

// SAFETY: a mapping belongs to the process, not to a thread.
unsafe impl Send for ForeignMapping {}

impl Foreign {
    pub fn open() -> Result<Self, OpenError> {
        let library = Library::load("libxenforeignmemory.so.1")?;
        // SAFETY: the types are those of `xenforeignmemory.h`.
        unsafe {
            Ok(Self {
                map: library.function("xenforeignmemory_map")?,
                unmap: library.function("xenforeignmemory_unmap")?,
                connection: library.connect("xenforeignmemory_open", "xen-privcmd")?,
            })
        }
    }

    /// Whether the mappings of all guests together leave room for more to be kept.
    pub fn has_room(&self) -> bool {
        IN_PROCESS.load(Ordering::Relaxed) < MAX_IN_PROCESS
    }

    pub fn map(&'static self, domain: u16, frames: &[u64]) -> io::Result<ForeignMapping> {
        self.map_with(libc::PROT_READ, domain, frames)
    }

    pub fn map_with(
        &'static self,
        protection: c_int,
        domain: u16,
        frames: &[u64],
    ) -> io::Result<ForeignMapping> {
        let mut errors = vec![0; frames.len()];
        // SAFETY: both arrays have the length that is given.
        let start = unsafe {
            let (count, frames) = (frames.len(), frames.as_ptr());
            (self.map)(
                self.connection,
                domain.into(),
                protection,
                count,
                frames,
                errors.as_mut_ptr(),
            )
        };
        let start = NonNull::new(start).ok_or_else(io::Error::last_os_error)?;
        IN_PROCESS.fetch_add(1, Ordering::Relaxed);
        meter::count_mapped(frames.len() as u64);
        Ok(ForeignMapping { foreign: self, start, errors })
    }
}

impl Mapping for ForeignMapping {
    fn page(&self, index: usize) -> Option<NonNull<u8>> {
        let page = self.start.as_ptr().wrapping_add(index * PAGE_SIZE as usize);
        NonNull::new(page).filter(|_| self.errors[index] == 0)
    }
}

impl SinglePage for ForeignMapping {
    fn copy(&self, at: PhysAddr, into: &mut [u8]) {
        let page = self.page(0).expect("a frame that was refused is not handed out");
        // SAFETY: the page is mapped for as long as `self` lives.
        unsafe { Page::new(page).copy(at, into) };
    }
}

impl Drop for ForeignMapping {
    fn drop(&mut self) {
        // SAFETY: this is the whole of one mapping, which nothing reads any more.
        unsafe {
            (self.foreign.unmap)(self.foreign.connection, self.start.as_ptr(), self.errors.len())
        };
        IN_PROCESS.fetch_sub(1, Ordering::Relaxed);
    }
}
