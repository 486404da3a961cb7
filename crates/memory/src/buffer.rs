//! Room for large copies.

use std::alloc::{Layout, handle_alloc_error};
use std::ops::{Deref, DerefMut};

use memmap2::{Advice, MmapMut};

const HUGE_PAGE: usize = 2 << 20;

/// Zeros that are about to be overwritten.
///
/// Faulting megabytes in page by page costs more than filling them does, so they are backed at
/// once, with huge pages where the host has them.
pub struct Buffer {
    pages: MmapMut,
    len: usize,
}

impl Buffer {
    /// A buffer of `len` zeros.
    pub fn new(len: usize) -> Self {
        // Linux aligns a mapping to huge pages only if its size is a multiple of them.
        let pages = MmapMut::map_anon(len.next_multiple_of(HUGE_PAGE))
            .unwrap_or_else(|_| handle_alloc_error(Layout::new::<[u8; HUGE_PAGE]>()));
        // Both are only advice. The last huge page is not worth having if most would be waste.
        let _ =
            pages.advise_range(Advice::HugePage, 0, (len + HUGE_PAGE / 2) / HUGE_PAGE * HUGE_PAGE);
        let _ = pages.advise_range(Advice::PopulateWrite, 0, len);
        Self { pages, len }
    }

    /// Moves to the pool's copy of these bytes, if it gives one.
    pub fn share(&mut self, pool: Pool<'_>) {
        if let Some(shared) = pool(self) {
            *self = shared;
        }
    }
}

/// Gives the same bytes in memory that other readers of them use too.
pub type Pool<'a> = &'a dyn Fn(&[u8]) -> Option<Buffer>;

impl From<MmapMut> for Buffer {
    fn from(pages: MmapMut) -> Self {
        Self { len: pages.len(), pages }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.pages[..self.len]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.pages[..self.len]
    }
}
