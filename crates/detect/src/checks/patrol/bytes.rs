//! Hashes and compares bytes.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use exoscope_linux::Look;
use exoscope_memory::{ReadError, VirtAddr};
use twox_hash::XxHash3_64;

const SECRET_WORDS: u64 = 24;
const BLOCK: usize = 64;

/// XXH3, which picks the host's vector instructions. Its secret keeps a guest from making a collision.
pub(super) struct Hasher {
    secret: Vec<u8>,
    buffer: Vec<u8>,
}

impl Hasher {
    pub fn new() -> Self {
        let random = RandomState::new();
        Self {
            secret: (0..SECRET_WORDS)
                .flat_map(|index| random.hash_one(index).to_le_bytes())
                .collect(),
            buffer: Vec::new(),
        }
    }

    pub fn of(&self, bytes: &[u8]) -> u64 {
        XxHash3_64::oneshot_with_secret(&self.secret, bytes).expect("the secret is long enough")
    }

    pub fn of_memory(
        &mut self,
        look: &Look<'_>,
        range: &Range<VirtAddr>,
    ) -> Result<u64, ReadError> {
        let len = (range.end - range.start) as usize;
        self.buffer.resize(self.buffer.len().max(len), 0);
        look.space.read_often(range.start, &mut self.buffer[..len])?;
        Ok(self.of(&self.buffer[..len]))
    }
}

/// The offsets at which two slices of one length differ.
pub(in crate::checks) fn differences<'b>(
    old: &'b [u8],
    new: &'b [u8],
) -> impl Iterator<Item = usize> + 'b {
    let blocks =
        old.chunks(BLOCK).zip(new.chunks(BLOCK)).enumerate().filter(|(_, (old, new))| old != new);
    blocks.flat_map(|(number, (old, new))| {
        (0..old.len()).filter(move |&at| old[at] != new[at]).map(move |at| number * BLOCK + at)
    })
}
