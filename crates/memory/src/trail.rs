//! Lets the processor fetch the structures ahead of a pointer chase, from where they lay last time.
//!
//! A stale place costs one useless fetch. Nothing is read from it.

use std::cell::Cell;

use crate::chunk::Window;

/// How many structures ahead the fetches run.
const LEAD: usize = 12;
const MAX_PLACES: usize = 1 << 21;
/// The hints that fetch into the first cache, and into the second.
const NEAR: i32 = 3;
pub(crate) const FAR: i32 = 2;

/// Where in this process the records of one job lay, in the order in which it read them.
#[derive(Default)]
pub(crate) struct Trail {
    places: Vec<Cell<usize>>,
    next: Cell<usize>,
}

impl Trail {
    /// Goes back to the start, with room for as many places as were wanted last time.
    pub fn rewind(&mut self) {
        let wanted = (self.next.take() + LEAD).min(MAX_PLACES);
        if self.places.len() < wanted {
            self.places.resize(wanted, Cell::new(0));
        }
    }

    #[inline(always)]
    pub fn step(&self, window: Window<'_>) {
        let index = self.next.get();
        self.next.set(index + 1);
        if let Some(ahead) = self.places.get(index + LEAD) {
            let bytes = window.addresses();
            self.places[index].set(bytes.start);
            // The link to the next structure is likely at one end of those fields.
            prefetch::<NEAR>(ahead.get());
            prefetch::<NEAR>(ahead.get() + bytes.len().saturating_sub(1));
        }
    }
}

#[inline(always)]
#[allow(unsafe_code)]
pub(crate) fn prefetch<const CACHE: i32>(_address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, whatever its address, and every x86-64 has the instruction.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<CACHE>(_address as *const i8);
    }
}
