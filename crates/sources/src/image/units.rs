//! Keeps the parts of a compressed image that were unpacked last.

use std::sync::{Mutex, PoisonError};

const BUDGET: u64 = 16 << 20;

/// `T` is the state of the decompressor.
pub(super) struct Units<T>(Mutex<(T, Vec<Slot>)>);

#[derive(Clone, Default)]
struct Slot {
    number: Option<u64>,
    bytes: Vec<u8>,
}

impl<T> Units<T> {
    /// For units of up to this size.
    pub fn new(size: u64, state: T) -> Self {
        Self(Mutex::new((state, vec![Slot::default(); (BUDGET / size) as usize])))
    }

    /// Copies from an offset in a unit, as far as that goes, and says how much it was.
    pub fn copy(
        &self,
        number: u64,
        offset: u64,
        into: &mut [u8],
        unpack: impl FnOnce(&mut T, &mut Vec<u8>) -> Option<()>,
    ) -> Option<usize> {
        let (state, slots) = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let index = number % slots.len() as u64;
        let slot = &mut slots[index as usize];
        if slot.number != Some(number) {
            slot.number = None;
            unpack(state, &mut slot.bytes)?;
            slot.number = Some(number);
        }
        let rest = slot.bytes.get(offset as usize..)?;
        let len = rest.len().min(into.len());
        into[..len].copy_from_slice(&rest[..len]);
        Some(len)
    }
}
