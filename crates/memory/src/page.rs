//! Single mapped pages, which last only while their memory is held.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr::NonNull;

use crate::chunk::Window;
use crate::{PAGE_SIZE, PagedMemory, PhysAddr};

/// One page of guest RAM, mapped into this process.
#[derive(Clone, Copy)]
pub struct Page<'a> {
    start: NonNull<u8>,
    memory: PhantomData<&'a ()>,
}

impl<'a> Page<'a> {
    /// The page that starts here. Only the unsafe [`Self::copy`] and a [`Hold`] read from it.
    pub fn new(start: NonNull<u8>) -> Self {
        Self { start, memory: PhantomData }
    }

    /// Copies bytes from the place that `at` has in its own page. They must end within the page.
    ///
    /// # Safety
    ///
    /// The page must be readable.
    pub unsafe fn copy(self, at: PhysAddr, into: &mut [u8]) {
        // SAFETY: the caller has promised it.
        unsafe { self.window(at, PAGE_SIZE) }.copy(into).expect("the bytes end within the page");
    }

    /// Up to `len` bytes, as far as the page goes.
    #[inline(always)]
    unsafe fn window(self, at: PhysAddr, len: u64) -> Window<'a> {
        let offset = at.page_offset();
        // SAFETY: the bytes lie in the page, which the caller knows to be readable.
        unsafe {
            Window::new(self.start.as_ptr().add(offset as usize), len.min(PAGE_SIZE - offset))
        }
    }
}

/// Keeps the pages of a [`PagedMemory`] in place.
pub struct Hold<'a>(&'a dyn PagedMemory);

impl<'a> Hold<'a> {
    /// Holds the memory until this is dropped.
    pub fn new(memory: &'a dyn PagedMemory) -> Self {
        memory.hold();
        Self(memory)
    }

    /// Up to `len` bytes, as far as their page goes.
    #[inline]
    pub(crate) fn window(&self, at: PhysAddr, len: u64) -> Option<Window<'_>> {
        // SAFETY: the page stays readable while this hold lasts, and the window borrows the hold.
        self.0.page(at).map(|page| unsafe { page.window(at, len) })
    }
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        // SAFETY: `new` took the hold, and no window outlives it.
        unsafe { self.0.release() }
    }
}
