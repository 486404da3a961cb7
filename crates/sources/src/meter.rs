//! Counts what this process maps of all its guests.

use std::sync::atomic::{AtomicU64, Ordering};

static PAGES: AtomicU64 = AtomicU64::new(0);

/// How many pages have been mapped so far, whether or not they still are.
pub fn pages_mapped() -> u64 {
    PAGES.load(Ordering::Relaxed)
}

pub(crate) fn count_mapped(pages: u64) {
    PAGES.fetch_add(pages, Ordering::Relaxed);
}
