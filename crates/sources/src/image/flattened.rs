//! The form in which QEMU and `makedumpfile -F` write a dump to a pipe: a list of writes.

use std::sync::Arc;

use super::pass::Pass;
use super::spliced::Spliced;
use super::store::Bytes;
use super::{MAX_RAM, Progress, absurd};
use crate::OpenError;

pub(super) const MAGIC: &[u8] = b"makedumpfile\0";
const HEADER: u64 = 4096;
const END: u64 = u64::MAX;
/// A write has 16 KiB or more, so this is enough for a file of 256 GiB.
const MAX_WRITES: usize = 1 << 24;

/// The file that the writes would make, and whether the last of them is there.
pub(super) fn parse(store: &Bytes, progress: Progress<'_>) -> Result<(Bytes, bool), OpenError> {
    let (mut pass, mut file) =
        (Pass::new(&**store, HEADER, 0, progress), Spliced::new(store.clone()));
    for _ in 0..MAX_WRITES {
        let Some((start, len)) = pass.big::<8>().zip(pass.big::<8>()) else {
            return Ok((Arc::new(file), false));
        };
        if start == END {
            return Ok((Arc::new(file), true));
        }
        if start.saturating_add(len) > MAX_RAM {
            return Err(absurd("bytes", start.saturating_add(len), MAX_RAM));
        }
        let len = len.min(pass.left());
        file.lay(start, len, pass.position);
        pass.position += len;
    }
    Err(absurd("pieces", MAX_WRITES as u64 + 1, MAX_WRITES as u64))
}
