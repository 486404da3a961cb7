//! The compressed dumps of `makedumpfile` and QEMU: two bitmaps of frames, then a descriptor for each
//! frame that was kept, then the pages.

use std::sync::Arc;

use exoscope_memory::{PhysAddr, SourceLost};
use flate2::{Decompress, FlushDecompress, Status};
use zstd::bulk::Decompressor;

use super::notes::{MAX_NOTE_BYTES, Notes};
use super::pass::Pass;
use super::store::{Bytes, Fields, Store, read_in_parts};
use super::units::Units;
use super::{Image, MAX_RAM, absurd, damaged};
use crate::OpenError;
use crate::ram::{Layout, Region};

pub(super) const MAGIC: &[u8] = b"KDUMP   ";
const DESCRIPTOR: u64 = 24;
/// Filtering leaves a run in each few hundred KiB, so this is enough for some terabytes.
const MAX_RUNS: usize = 1 << 23;
const ZLIB: u64 = 0x1;
const LZO: u64 = 0x2;
const SNAPPY: u64 = 0x4;
const ZSTD: u64 = 0x20;
/// The bit of the status that says that the disk was full.
const INCOMPLETE: u64 = 0x8;

struct Header {
    status: u64,
    block: u64,
    bitmaps: u64,
    bitmap_len: u64,
    frames: u64,
    is_split: bool,
    notes: (u64, u64),
    kernel_note: (u64, u64),
}

impl Header {
    /// Both headers have C's `long`s in them, and nothing says how wide those are.
    fn read(store: &dyn Store) -> Option<Self> {
        let main = store.fields::<452>(0)?;
        let is_block = |at| [4 << 10, 16 << 10, 64 << 10].contains(&main.little(at, 4));
        let (long, status) = [(8, 424), (4, 412)].into_iter().find(|&(_, at)| is_block(at + 4))?;
        let [status, block, sub_blocks, bitmap_blocks, frames] =
            [0, 1, 2, 3, 4].map(|index| main.little(status + 4 * index, 4));
        let (version, sub) = (main.little(8, 4), store.fields::<104>(block)?);
        // Each place is an offset of 8 bytes and a `long`.
        let first_place = 3 * long + 8;
        let place = |index: usize, since: u64| {
            let at = first_place + index * (8 + long);
            if version >= since { (sub.little(at, 8), sub.little(at + 8, long)) } else { (0, 0) }
        };
        Some(Self {
            status,
            block,
            bitmaps: (1 + sub_blocks) * block,
            bitmap_len: bitmap_blocks * block / 2,
            frames: if version >= 6 {
                sub.little(first_place + 3 * (8 + long) + 16, 8)
            } else {
                frames
            },
            is_split: version >= 2 && sub.little(long + 4, 4) != 0,
            kernel_note: place(0, 3),
            notes: place(1, 4),
        })
    }
}

pub(super) fn parse(store: Bytes) -> Result<Image, OpenError> {
    let header = Header::read(&*store).ok_or_else(|| damaged("its kdump header"))?;
    let Header { block, bitmaps, bitmap_len, frames, .. } = header;
    if frames.max(8 * bitmap_len) > MAX_RAM / block {
        return Err(absurd("pages", frames.max(8 * bitmap_len), MAX_RAM / block));
    }
    if header.is_split {
        return Err(OpenError::unusable(
            "it is one part of a split dump",
            "join the parts with `makedumpfile --reassemble`",
        ));
    }
    let text = |(offset, len): (u64, u64)| {
        store.bytes(offset, len.min(MAX_NOTE_BYTES)).unwrap_or_default()
    };
    let mut notes = Notes::parse(&text(header.notes))?;
    notes.take_kernel_note(&text(header.kernel_note));

    let descriptors = bitmaps + 2 * bitmap_len;
    let lost_bitmap = || damaged("its map of pages");
    let bitmap = |index: u64| Bitmap {
        store: &*store,
        start: bitmaps + index * bitmap_len,
        len: bitmap_len.min(frames.div_ceil(8)),
    };
    let room = store.written().checked_sub(2 * bitmap_len).ok_or_else(lost_bitmap)? / DESCRIPTOR;
    let (mut regions, mut kept, mut ram) = (Vec::new(), 0, 0);
    bitmap(0).each_run(|_, count| ram += count).ok_or_else(lost_bitmap)?;
    let outcome = bitmap(1).each_run(|first, count| {
        if kept < room && regions.len() <= MAX_RUNS {
            let (start, len, offset) = (PhysAddr(first * block), count * block, kept * block);
            regions.push(Region { start, len, block: 0, offset });
        }
        kept += count;
    });
    outcome.ok_or_else(lost_bitmap)?;
    if regions.len() > MAX_RUNS {
        return Err(absurd("runs of pages", MAX_RUNS as u64 + 1, MAX_RUNS as u64));
    }

    let pages = Pages {
        units: Units::new(block, Codecs::default()),
        store,
        block,
        descriptors,
        count: kept,
    };
    let held = pages.count_held();
    let mut image = Image::new(
        format!("kdump ({})", codec_name(header.status)),
        Arc::new(Pages { count: held, ..pages }),
        Layout::new(regions),
    );
    image.take_notes(notes);
    if held < kept || header.status & INCOMPLETE != 0 {
        image.account.cut_off = Some((kept - held) * block);
    }
    image.note_filtered(ram.saturating_sub(kept) * block);
    Ok(image)
}

fn codec_name(status: u64) -> &'static str {
    let names = [(ZLIB, "zlib"), (LZO, "LZO"), (SNAPPY, "snappy"), (ZSTD, "zstd")];
    names.into_iter().find(|name| status & name.0 != 0).map_or("not compressed", |name| name.1)
}

struct Bitmap<'s> {
    store: &'s dyn Store,
    start: u64,
    len: u64,
}

impl Bitmap<'_> {
    /// Visits runs of frames whose bits are set, by their first and their number.
    fn each_run(&self, mut visit: impl FnMut(u64, u64)) -> Option<()> {
        let (quiet, mut run) = (&mut |_, _| {}, 0..0);
        let mut pass = Pass::new(self.store, self.start, 64 << 10, quiet);
        for base in (0..self.len).step_by(8).map(|offset| 8 * offset) {
            let mut word = pass.fields::<8>()?.little(0, 8);
            while word != 0 {
                let first = word.trailing_zeros();
                let end = first + (word >> first).trailing_ones();
                if run.end != base + u64::from(first) {
                    visit(run.start, run.end - run.start);
                    run.start = base + u64::from(first);
                }
                run.end = base + u64::from(end);
                word &= u64::MAX.unbounded_shl(end);
            }
        }
        visit(run.start, run.end - run.start);
        Some(())
    }
}

/// The pages that were kept, end to end.
struct Pages {
    store: Bytes,
    block: u64,
    descriptors: u64,
    count: u64,
    units: Units<Codecs>,
}

#[derive(Default)]
struct Codecs {
    packed: Vec<u8>,
    zlib: Option<Decompress>,
    zstd: Option<Decompressor<'static>>,
}

impl Pages {
    /// Where a page lies, its size there and its compression, if the file has it.
    fn describe(&self, descriptor: Fields<24>) -> Option<(u64, u64, u64)> {
        let (offset, size) = (descriptor.little(0, 8), descriptor.little(8, 4));
        let is_held =
            (1..=self.block).contains(&size) && offset <= self.store.len().saturating_sub(size);
        is_held.then(|| (offset, size, descriptor.little(12, 4)))
    }

    /// Pages are written in order, but all that hold zeros share the first. So the file is whole up
    /// to the last other page that it has.
    fn count_held(&self) -> u64 {
        const BATCH: u64 = 4096;
        let zeros = self.descriptors + self.count * DESCRIPTOR;
        let (mut held, mut end) = (self.count, self.count);
        if zeros > self.store.len() || self.count > self.store.written() {
            return 0;
        }
        while end > 0 {
            let first = end.saturating_sub(BATCH);
            let batch =
                self.store.bytes(self.descriptors + first * DESCRIPTOR, (end - first) * DESCRIPTOR);
            for (index, &bytes) in batch.unwrap_or_default().as_chunks().0.iter().enumerate().rev()
            {
                match self.describe(Fields(bytes)) {
                    None => held = first + index as u64,
                    Some((offset, ..)) if offset == zeros => {}
                    Some(_) => return held,
                }
            }
            end = first;
        }
        held
    }

    fn unpack(&self, number: u64, codecs: &mut Codecs, page: &mut Vec<u8>) -> Option<()> {
        let (offset, size, codec) =
            self.describe(self.store.fields(self.descriptors + number * DESCRIPTOR)?)?;
        codecs.packed.resize(size as usize, 0);
        self.store.read(offset, &mut codecs.packed)?;
        page.resize(self.block as usize, 0);
        let (packed, page) = (&codecs.packed[..], &mut page[..]);
        let len = match codec & (ZLIB | LZO | SNAPPY | ZSTD) {
            0 => (packed.len() == page.len())
                .then(|| page.copy_from_slice(packed))
                .map(|()| page.len()),
            ZLIB => {
                let zlib = codecs.zlib.get_or_insert_with(|| Decompress::new(true));
                zlib.reset(true);
                let status = zlib.decompress(packed, page, FlushDecompress::Finish).ok()?;
                (status == Status::StreamEnd).then(|| zlib.total_out() as usize)
            }
            LZO => lzokay::decompress::decompress(packed, page).ok(),
            SNAPPY => snap::raw::Decoder::new().decompress(packed, page).ok(),
            ZSTD => codecs.zstd.get_or_insert_default().decompress_to_buffer(packed, page).ok(),
            _ => None,
        };
        (len == Some(page.len())).then_some(())
    }
}

impl Store for Pages {
    fn len(&self) -> u64 {
        self.count * self.block
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> Option<()> {
        read_in_parts(offset, into, |offset, into| {
            let number = Some(offset / self.block).filter(|&number| number < self.count)?;
            self.units.copy(number, offset % self.block, into, |codecs, page| {
                self.unpack(number, codecs, page)
            })
        })
    }

    fn health(&self) -> Result<(), SourceLost> {
        self.store.health()
    }
}
