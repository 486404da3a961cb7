//! Rings from a writer of the tests' own, which follows the comments in `printk_ringbuffer.c`.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;

use exoscope_memory::{ReadError, VirtAddr};
use exoscope_types::Integer;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::ring::{MAX_MESSAGE, MAX_RECORDS, MAX_TEXT, Ring, RingLayout};
use super::*;
use crate::Damage;

const SLOTS: u64 = 128;
const TEXT_SIZE: u64 = 4096;
const RING: u64 = 8;
const DESCRIPTORS: u64 = 64;
const DETAILS: u64 = 4096;
const TEXT: u64 = 8192;
const ID: u64 = (1 << 62) - 1;

const fn word(index: u64) -> Integer {
    Integer { offset: index * 8, size: 8 }
}

#[rustfmt::skip]
const LAYOUT: RingLayout = RingLayout {
    count_bits: word(0), descriptors: word(1), details: word(2), head_id: word(3), tail_id: word(4),
    size_bits: word(5), text: word(6),
    descriptor_size: 24, state: word(0), begin: word(1), next: word(2),
    detail_size: 32, sequence: word(0), nanoseconds: word(1), length: Integer { offset: 16, size: 2 },
    facility: Integer { offset: 18, size: 1 }, level: Integer { offset: 19, size: 1 },
};

struct Writer {
    memory: Vec<u8>,
    /// As in Linux, ids and positions overflow soon after the start.
    head_id: u64,
    position: u64,
    written: Vec<LogRecord>,
    /// The id and position of each message that is still there.
    held: VecDeque<(u64, u64)>,
}

impl Writer {
    fn with(messages: &[Vec<u8>]) -> Self {
        let mut writer = Self {
            memory: vec![0; (TEXT + TEXT_SIZE) as usize],
            head_id: ID - SLOTS,
            position: TEXT_SIZE.wrapping_neg(),
            written: Vec::new(),
            held: VecDeque::new(),
        };
        writer.put(0, &[RING, 7, DESCRIPTORS, DETAILS, ID - SLOTS, ID - SLOTS, 12, TEXT]);
        messages.iter().for_each(|text| writer.write(text));
        writer
    }

    fn put(&mut self, at: u64, words: &[u64]) {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        self.memory[at as usize..][..bytes.len()].copy_from_slice(&bytes);
    }

    fn write(&mut self, text: &[u8]) {
        let (id, begin, len) = ((self.head_id + 1) & ID, self.position, text.len() as u64);
        let size = if len == 0 { 0 } else { 8 + len.next_multiple_of(8) };
        let left = TEXT_SIZE - begin % TEXT_SIZE;
        let start = if size > left { begin.wrapping_add(left) } else { begin };
        let next = start.wrapping_add(size);
        while let Some(&(old, at)) = self.held.front()
            && (next.wrapping_sub(at) > TEXT_SIZE || self.held.len() as u64 == SLOTS)
        {
            self.put(DESCRIPTORS + old % SLOTS * 24, &[3 << 62 | old]);
            self.held.pop_front();
        }
        self.held.push_back((id, begin));
        if len > 0 {
            self.put(TEXT + start % TEXT_SIZE, &[id]);
            self.memory[(TEXT + start % TEXT_SIZE + 8) as usize..][..text.len()]
                .copy_from_slice(text);
        }
        let sequence = self.written.len() as u64;
        let packed = len | 3 << 16 | (sequence % 8) << 29 | 2 << 24;
        self.put(DETAILS + id % SLOTS * 32, &[sequence, sequence * 7, packed]);
        let [begin, end] = if len == 0 { [3, 3] } else { [begin, next] };
        self.put(DESCRIPTORS + id % SLOTS * 24, &[2 << 62 | id, begin, end]);
        self.put(RING + 24, &[id, self.held[0].0]);
        (self.head_id, self.position) = (id, next);
        self.written.push(LogRecord {
            sequence,
            logged_after: Duration::from_nanos(sequence * 7),
            level: sequence as u8 % 8,
            facility: 3,
            text: text.into(),
        });
    }

    fn read(&self, at: VirtAddr, into: &mut [u8]) -> Result<(), ReadError> {
        let bytes = self.memory.get(at.0 as usize..).and_then(|rest| rest.get(..into.len()));
        bytes.map(|bytes| into.copy_from_slice(bytes)).ok_or(ReadError::Unmapped(at))
    }
}

fn last(
    count: usize,
    read: impl Fn(VirtAddr, &mut [u8]) -> Result<(), ReadError>,
) -> Walk<LogRecord> {
    Ring::open(&LAYOUT, &read, VirtAddr(0)).unwrap().last(count)
}

fn messages() -> impl Strategy<Value = Vec<Vec<u8>>> {
    let text = |longest: usize| prop::collection::vec(any::<u8>(), 0..longest);
    (1..100_usize).prop_flat_map(move |longest| prop::collection::vec(text(longest), 0..300))
}

#[test]
fn a_ring_that_claims_billions_of_messages_ends_at_the_limit() {
    let mut writer = Writer::with(&[]);
    writer.put(RING, &[63, 1 << 40, 1 << 50, ID, 0]);
    let walk = last(usize::MAX, |at, into| writer.read(at, into).or(Ok(())));
    assert_eq!(walk.damage, Some(Damage::TooLong(MAX_RECORDS)));
}

#[test]
fn long_messages_end_at_the_limit_of_text() {
    let mut writer = Writer::with(&[]);
    writer.put(RING, &[20, 1 << 40, 1 << 41, (1 << 20) - 1, 0, 32, 1 << 42]);
    let walk = last(usize::MAX, |at, into| {
        let (offset, words) = (at.0 % (1 << 40) / 8, into.as_chunks_mut::<8>().0);
        let descriptor = |n: u64| [2 << 62 | (n / 3), n / 3 * 8, n / 3 * 8 + 8192][n as usize % 3];
        match at.0 >> 40 {
            0 => return writer.read(at, into),
            1 => (offset..).zip(words).for_each(|(n, word)| *word = descriptor(n).to_le_bytes()),
            2 => into.fill(0xff),
            _ => words[0] = offset.to_le_bytes(),
        }
        Ok(())
    });
    assert_eq!(walk.damage, Some(Damage::TooLong(MAX_TEXT / MAX_MESSAGE as usize)));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_newest_messages_are_read_however_the_rings_have_wrapped(messages in messages(), count in 0..200_usize) {
        let writer = Writer::with(&messages);
        let walk = last(count, |at, into| writer.read(at, into));
        prop_assert_eq!(walk.damage, None);
        prop_assert_eq!(&walk.items, &writer.written[messages.len() - writer.held.len().min(count)..]);
    }

    #[test]
    fn a_writer_that_runs_meanwhile_tears_no_message(messages in messages(), period in 1..9_usize) {
        let (writer, reads) = (RefCell::new(Writer::with(&messages)), Cell::new(0));
        let walk = last(usize::MAX, |at, into| {
            // It also writes in the middle of a copy.
            let (front, back) = into.split_at_mut(into.len().min(8));
            writer.borrow().read(at, front)?;
            if reads.replace(reads.get() + 1) % period == 0 {
                writer.borrow_mut().write(b"a message that takes the place of some others");
            }
            writer.borrow().read(at + 8, back)
        });
        let Writer { written, held, .. } = writer.into_inner();
        prop_assert!(walk.items.iter().all(|record| *record == written[record.sequence as usize]));
        let mut lasting = written[..messages.len()].iter().skip(written.len() - held.len());
        prop_assert!(lasting.all(|record| walk.items.contains(record)));
    }

    #[test]
    fn a_forged_ring_gives_no_more_than_it_has_room_for(
        messages in messages(),
        edits in prop::collection::vec((prop_oneof![1..8_u64, 8..1024_u64], prop_oneof![any::<u64>(), 0..70_u64, 0..13_000_u64]), 1..6),
    ) {
        let mut writer = Writer::with(&messages);
        edits.into_iter().for_each(|(index, value)| writer.put(index * 8, &[value]));
        let walk = last(usize::MAX, |at, into| writer.read(at, into));
        prop_assert!(walk.items.len() <= writer.memory.len() / 24);
        prop_assert!(walk.items.iter().all(|record| record.text.as_bytes().len() as u64 <= MAX_MESSAGE));
    }
}
