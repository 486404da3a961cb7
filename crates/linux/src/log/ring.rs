//! `struct printk_ringbuffer`: a ring of descriptors, each of which names a block in a ring of text.

use std::time::Duration;

use exoscope_memory::{ReadError, VirtAddr};
use exoscope_types::{Integer, Structure};

use super::LogRecord;
use crate::{Damage, Kernel, Missing, Walk};

/// What `log_buf_len=64M` holds.
pub(super) const MAX_RECORDS: usize = 1 << 21;
pub(super) const MAX_TEXT: usize = 64 << 20;
/// Writers cut a message at 1 KiB.
pub(super) const MAX_MESSAGE: u64 = 4096;
/// A descriptor has 24 bytes, and its details about 100.
const MAX_ENTRY: u64 = 1024;
/// How many descriptors are copied at once. So long a read is never served from an earlier copy.
const BATCH: u64 = 64;

const COMMITTED: u64 = 1;
const FINALIZED: u64 = 2;
/// The position of a message that has no text. Any other odd one is of a message that was lost.
const EMPTY_LINE: u64 = 3;
/// The level is a bit field at the top of its byte.
const LEVEL_SHIFT: u32 = 5;

pub(super) struct RingLayout {
    pub count_bits: Integer,
    pub descriptors: Integer,
    pub details: Integer,
    pub head_id: Integer,
    pub tail_id: Integer,
    pub size_bits: Integer,
    pub text: Integer,
    pub descriptor_size: u64,
    pub state: Integer,
    pub begin: Integer,
    pub next: Integer,
    pub detail_size: u64,
    pub sequence: Integer,
    pub nanoseconds: Integer,
    pub length: Integer,
    pub facility: Integer,
    pub level: Integer,
}

impl RingLayout {
    /// Ids and positions are as wide as the kernel's `long`.
    fn long(&self) -> u64 {
        u64::MAX >> (64 - 8 * self.state.size)
    }

    /// A descriptor's state is the two bits above its id.
    fn id(&self) -> u64 {
        self.long() >> 2
    }

    pub fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let ring = kernel.structure("printk_ringbuffer")?;
        let descriptor = ring.require("desc_ring.descs")?.pointee()?;
        let detail = ring.require("desc_ring.infos")?.pointee()?;
        let size = |of: &Structure<'_>| -> Result<u64, Missing> {
            let size = of.size();
            let is_plausible = (1..=MAX_ENTRY).contains(&size);
            is_plausible.then_some(size).ok_or(Missing::Mechanism("a log of plausible records"))
        };
        Ok(Self {
            count_bits: ring.integer("desc_ring.count_bits")?,
            descriptors: ring.integer("desc_ring.descs")?,
            details: ring.integer("desc_ring.infos")?,
            head_id: ring.integer("desc_ring.head_id")?,
            tail_id: ring.integer("desc_ring.tail_id")?,
            size_bits: ring.integer("text_data_ring.size_bits")?,
            text: ring.integer("text_data_ring.data")?,
            descriptor_size: size(&descriptor)?,
            state: descriptor.integer("state_var")?,
            begin: descriptor.integer("text_blk_lpos.begin")?,
            next: descriptor.integer("text_blk_lpos.next")?,
            detail_size: size(&detail)?,
            sequence: detail.integer("seq")?,
            nanoseconds: detail.integer("ts_nsec")?,
            length: detail.integer("text_len")?,
            facility: detail.integer("facility")?,
            level: Integer { offset: detail.offset("level")?, size: 1 },
        })
    }
}

type Read<'a> = &'a dyn Fn(VirtAddr, &mut [u8]) -> Result<(), ReadError>;

pub(super) struct Ring<'a> {
    layout: &'a RingLayout,
    read: Read<'a>,
    descriptors: VirtAddr,
    details: VirtAddr,
    slots: u64,
    head_id: u64,
    tail_id: u64,
    text: VirtAddr,
    text_size: u64,
}

impl<'a> Ring<'a> {
    /// The ring that `pointer` names. With `log_buf_len=`, that is not the one that it booted with.
    pub fn open(
        layout: &'a RingLayout,
        read: Read<'a>,
        pointer: VirtAddr,
    ) -> Result<Self, ReadError> {
        let integer = |base: VirtAddr, member: Integer| {
            let mut bytes = [0; 8];
            read(base + member.offset, &mut bytes[..member.size.into()])?;
            Ok(u64::from_le_bytes(bytes))
        };
        let ring = VirtAddr(integer(pointer, Integer { offset: 0, ..layout.state })?);
        let power = |bits| integer(ring, bits).map(|bits| 1 << bits.min(u32::BITS.into()));
        Ok(Self {
            layout,
            read,
            descriptors: VirtAddr(integer(ring, layout.descriptors)?),
            details: VirtAddr(integer(ring, layout.details)?),
            slots: power(layout.count_bits)?,
            // The tail first, so that it cannot have passed the head.
            tail_id: integer(ring, layout.tail_id)?,
            head_id: integer(ring, layout.head_id)?,
            text: VirtAddr(integer(ring, layout.text)?),
            text_size: power(layout.size_bits)?,
        })
    }

    /// Up to `count` of the newest messages, oldest first.
    pub fn last(&self, count: usize) -> Walk<LogRecord> {
        let mut walk = Walk::gather(|records| {
            let in_use =
                ((self.head_id.wrapping_sub(self.tail_id) & self.layout.id()) + 1).min(self.slots);
            let (mut visited, mut text) = (0, 0);
            while visited < in_use && records.len() < count {
                if visited >= MAX_RECORDS as u64 || text >= MAX_TEXT {
                    return Err(Damage::TooLong(visited as usize));
                }
                let newest = self.head_id.wrapping_sub(visited);
                let len = (newest % self.slots % BATCH + 1).min(in_use - visited);
                let batch = self.batch(newest, len)?;
                text += batch.iter().map(|record| record.text.as_bytes().len()).sum::<usize>();
                records.extend(batch);
                visited += len;
            }
            Ok(())
        });
        walk.items.truncate(count);
        walk.items.reverse();
        walk
    }

    /// The messages of `len` ids in one batch, from `newest` back. A writer frees a descriptor before
    /// it takes its text, so a message is whole if its descriptor is the same after as before.
    fn batch(&self, newest: u64, len: u64) -> Result<Vec<LogRecord>, ReadError> {
        let layout = self.layout;
        let first = newest % self.slots / BATCH * BATCH;
        let copy = |table: VirtAddr, size: u64| {
            let mut bytes = vec![0; (BATCH.min(self.slots) * size) as usize];
            (self.read)(table + first * size, &mut bytes).map(|()| bytes)
        };
        let before = copy(self.descriptors, layout.descriptor_size)?;
        let details = copy(self.details, layout.detail_size)?;
        let entry = |id: u64, size: u64| {
            let start = (id % self.slots - first) * size;
            start as usize..(start + size) as usize
        };
        let mut found = Vec::new();
        for id in (0..len).map(|age| newest.wrapping_sub(age) & layout.id()) {
            let place = entry(id, layout.descriptor_size);
            let detail = &details[entry(id, layout.detail_size)];
            found.extend(self.record(id, &before[place.clone()], detail)?.zip(Some(place)));
        }
        let after = copy(self.descriptors, layout.descriptor_size)?;
        found.retain(|(_, place)| before[place.clone()] == after[place.clone()]);
        Ok(found.into_iter().map(|(record, _)| record).collect())
    }

    fn record(
        &self,
        id: u64,
        descriptor: &[u8],
        detail: &[u8],
    ) -> Result<Option<LogRecord>, ReadError> {
        let layout = self.layout;
        let state = field(descriptor, layout.state);
        // The kernel holds back a line that may yet be continued, but it may be a last word.
        if state & layout.id() != id
            || ![COMMITTED, FINALIZED].contains(&(state >> layout.id().count_ones()))
        {
            return Ok(None);
        }
        let (begin, next) = (field(descriptor, layout.begin), field(descriptor, layout.next));
        let text = self.text(id, begin, next, field(detail, layout.length))?;
        Ok(text.map(|text| LogRecord {
            sequence: field(detail, layout.sequence),
            logged_after: Duration::from_nanos(field(detail, layout.nanoseconds)),
            level: field(detail, layout.level) as u8 >> LEVEL_SHIFT,
            facility: field(detail, layout.facility) as u8,
            text: text[..].into(),
        }))
    }

    fn text(&self, id: u64, begin: u64, next: u64, len: u64) -> Result<Option<Vec<u8>>, ReadError> {
        if begin % 2 == 1 {
            return Ok((begin == EMPTY_LINE).then(Vec::new));
        }
        // A block starts with its descriptor's id.
        let (size, header) = (self.text_size, u64::from(self.layout.state.size));
        let (start, room) = match (begin % size, next.wrapping_sub(begin) & self.layout.long()) {
            (start, room) if room <= size - start => (start, room),
            // A block that would cross the end lies at the start instead.
            _ => (0, next % size),
        };
        if header + len.min(MAX_MESSAGE) > room {
            return Ok(None);
        }
        let mut block = vec![0; (header + len.min(MAX_MESSAGE)) as usize];
        (self.read)(self.text + start, &mut block)?;
        Ok(block.strip_prefix(&id.to_le_bytes()[..header as usize]).map(Vec::from))
    }
}

/// A member of a copied structure. Forged types may place it outside, where it reads as zero.
fn field(bytes: &[u8], member: Integer) -> u64 {
    let bytes = bytes.iter().skip(member.offset as usize).take(member.size.into());
    bytes.rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
}
