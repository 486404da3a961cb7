//! Copies of structures whose layout is sought.

use exoscope_memory::VirtAddr;

use crate::look::little_endian;

#[derive(Clone)]
pub(super) struct Specimen {
    pub address: VirtAddr,
    pub bytes: Vec<u8>,
    pub word: u64,
}

impl Specimen {
    /// What lies outside the copy reads as zero.
    pub fn integer(&self, offset: u64, size: u64) -> u64 {
        let rest = self.bytes.get(offset as usize..).unwrap_or_default();
        rest.get(..size as usize).map_or(0, little_endian)
    }

    pub fn int(&self, offset: u64) -> u64 {
        self.integer(offset, 4)
    }

    pub fn long(&self, offset: u64) -> u64 {
        self.integer(offset, self.word)
    }

    pub fn pointer(&self, offset: u64) -> VirtAddr {
        VirtAddr(self.long(offset))
    }

    /// The string there, if it is printable, not empty, and ends within `room` bytes.
    pub fn text(&self, offset: u64, room: usize) -> Option<&[u8]> {
        let rest = self.bytes.get(offset as usize..)?;
        let text = &rest[..rest.iter().take(room).position(|&byte| byte == 0)?];
        (!text.is_empty() && text.iter().all(|byte| (b' '..=b'~').contains(byte))).then_some(text)
    }

    /// The offset of each member that could have this alignment.
    pub fn places(&self, alignment: u64) -> impl Iterator<Item = u64> + Clone + use<> {
        (0..self.bytes.len() as u64).step_by(alignment as usize)
    }

    /// The offset of each pointer to this address.
    pub fn pointers_to(&self, target: VirtAddr) -> impl Iterator<Item = u64> {
        self.places(self.word).filter(move |&offset| self.pointer(offset) == target)
    }
}

/// Whether there are any, and three in four pass.
pub(super) fn most<T>(all: &[T], passes: impl Fn(&T) -> bool) -> bool {
    !all.is_empty() && all.iter().filter(|item| !passes(item)).nth(all.len() / 4).is_none()
}

/// The candidate, if there is just one.
pub(super) fn only<T>(mut candidates: impl Iterator<Item = T>) -> Option<T> {
    candidates.next().filter(|_| candidates.next().is_none())
}

/// The candidate that has the highest score to itself.
pub(super) fn best<T>(candidates: impl Iterator<Item = (T, usize)>) -> Option<T> {
    let candidates = Vec::from_iter(candidates);
    let top = candidates.iter().map(|candidate| candidate.1).max()?;
    only(candidates.into_iter().filter(|candidate| candidate.1 == top)).map(|candidate| candidate.0)
}
