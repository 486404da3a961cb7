//! LiME's own format, and AVML's, which is the same with each range as a stream of snappy's.

use std::io::Read;
use std::sync::Arc;

use exoscope_memory::{PhysAddr, SourceLost};

use super::pass::Pass;
use super::store::{Bytes, Store, read_in_parts};
use super::units::Units;
use super::{Image, MAX_RAM, Progress, absurd, damaged};
use crate::OpenError;
use crate::ram::{Layout, Region};

pub(super) const LIME: &[u8] = b"EMiL\x01\0\0\0";
pub(super) const AVML: &[u8] = b"AVML\x02\0\0\0";
/// AVML makes one of each 16 MiB.
const MAX_RANGES: usize = 1 << 20;
const STREAM_START: &[u8] = b"\xff\x06\0\0sNaPpY";
const MAX_CHUNK: u64 = 64 << 10;
const CHECKSUM: u64 = 4;

pub(super) fn parse(
    store: Bytes,
    magic: &[u8],
    progress: Progress<'_>,
) -> Result<Image, OpenError> {
    let mut pass = Pass::new(&*store, 0, 0, progress);
    let (mut regions, mut chunks, mut cut_off) = (Vec::new(), Vec::new(), None);
    while pass.left() > 0 && cut_off.is_none() {
        let Some(header) = pass.fields::<32>() else {
            cut_off = Some(0);
            break;
        };
        let (first, last) = (header.little(8, 8), header.little(16, 8));
        if !header.0.starts_with(magic) || last < first {
            // On a block device, the image is followed by whatever was there.
            if regions.is_empty() {
                return Err(damaged("its first header"));
            }
            cut_off = Some(0).filter(|_| header.0 != [0; 32]);
            break;
        }
        if last >= MAX_RAM {
            return Err(absurd("bytes of RAM", last.saturating_add(1), MAX_RAM));
        }
        if regions.len() >= MAX_RANGES {
            return Err(absurd("ranges", MAX_RANGES as u64 + 1, MAX_RANGES as u64));
        }
        let claimed = last + 1 - first;
        let (offset, len) = if magic == LIME {
            let held = (pass.position, claimed.min(pass.left()));
            pass.position += held.1;
            held
        } else {
            index_stream(&mut pass, claimed, &mut chunks)
        };
        regions.push(Region { start: PhysAddr(first), len, block: 0, offset });
        cut_off = (len < claimed).then(|| claimed - len);
    }
    let mut image = if magic == LIME {
        Image::new("LiME image", store.clone(), Layout::new(regions))
    } else {
        let stream = Chunks { store: store.clone(), chunks, units: Units::new(MAX_CHUNK, ()) };
        Image::new("AVML image", Arc::new(stream), Layout::new(regions))
    };
    // AVML leaves out the ranges that hold only zeros, in either format.
    (image.account.cut_off, image.account.is_selective) = (cut_off, true);
    image.account.is_open_ended = true;
    Ok(image)
}

struct Chunk {
    /// Where it ends among the unpacked bytes.
    end: u64,
    offset: u64,
    size: u64,
}

/// Adds the chunks of one stream. Returns where it starts among the unpacked bytes, and how long it is.
fn index_stream(pass: &mut Pass<'_, '_>, claimed: u64, chunks: &mut Vec<Chunk>) -> (u64, u64) {
    let start = chunks.last().map_or(0, |last| last.end);
    let mut len = 0;
    while len < claimed {
        let offset = pass.position;
        let Some(unpacked) = pass_chunk(pass) else { break };
        if unpacked > 0 {
            len += unpacked;
            chunks.push(Chunk { end: start + len, offset, size: pass.position - offset });
        }
    }
    // The stream is followed by its own length.
    pass.position += pass.left().min(8);
    (start, len.min(claimed))
}

/// Says how many bytes the next chunk holds, if it is whole.
fn pass_chunk(pass: &mut Pass<'_, '_>) -> Option<u64> {
    // The header, a checksum, and the start of a length.
    let head = pass.peek(pass.left().min(4 + CHECKSUM + 5))?;
    let &[kind, low, middle, high] = head.first_chunk()?;
    let size = u64::from(u32::from_le_bytes([low, middle, high, 0]));
    let unpacked = match kind {
        0 => snap::raw::decompress_len(head.get(4 + CHECKSUM as usize..)?).ok()? as u64,
        1 => size.checked_sub(CHECKSUM)?,
        0x80.. => 0,
        _ => return None,
    };
    (unpacked <= MAX_CHUNK && size <= 2 * MAX_CHUNK).then_some(())?;
    pass.skip(4 + size).map(|_| unpacked)
}

struct Chunks {
    store: Bytes,
    chunks: Vec<Chunk>,
    units: Units<()>,
}

impl Store for Chunks {
    fn len(&self) -> u64 {
        self.chunks.last().map_or(0, |last| last.end)
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> Option<()> {
        read_in_parts(offset, into, |offset, into| {
            let index = self.chunks.partition_point(|chunk| chunk.end <= offset);
            let (chunk, start) =
                (self.chunks.get(index)?, self.chunks[..index].last().map_or(0, |last| last.end));
            self.units.copy(index as u64, offset - start, into, |(), bytes| {
                let packed = self.store.bytes(chunk.offset, chunk.size)?;
                bytes.resize((chunk.end - start) as usize, 0);
                snap::read::FrameDecoder::new(STREAM_START.chain(&packed[..]))
                    .read_exact(bytes)
                    .ok()
            })
        })
    }

    fn health(&self) -> Result<(), SourceLost> {
        self.store.health()
    }
}
