//! Pages that lie one by one in a file, in any order. Of two copies, the later counts.

use std::collections::BTreeMap;
use std::ops::Range;

use exoscope_memory::{PAGE_SIZE, PhysAddr, SourceLost};

use super::store::{Bytes, Store, read_in_parts};
use crate::ram::{Layout, Region};

const GROUP: u64 = 64;
/// A migration sends a busy page once in each round, and has some tens of rounds.
const MAX_CHANGES: usize = 4096;
const KIND_SHIFT: u32 = 62;

/// Where a page is. It is kept in one word, whose top bits say which of these it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    Nowhere,
    /// At this offset.
    At(u64),
    /// Each of its bytes is this one.
    Filled(u8),
    /// The change of this number makes it.
    Changed(usize),
}

impl Place {
    fn pack(self) -> u64 {
        match self {
            Self::Nowhere => 0,
            Self::At(offset) => 1 << KIND_SHIFT | offset,
            Self::Filled(byte) => 2 << KIND_SHIFT | u64::from(byte),
            Self::Changed(number) => 3 << KIND_SHIFT | number as u64,
        }
    }

    fn unpack(word: u64) -> Self {
        let value = word & ((1 << KIND_SHIFT) - 1);
        [Self::Nowhere, Self::At(value), Self::Filled(value as u8), Self::Changed(value as usize)]
            [(word >> KIND_SHIFT) as usize]
    }
}

/// QEMU's XBZRLE: runs of bytes to keep, and of bytes to replace.
struct Change {
    before: Place,
    runs: Range<u64>,
}

pub(super) struct Scattered {
    store: Bytes,
    groups: BTreeMap<u64, Box<[u64; GROUP as usize]>>,
    changes: Vec<Change>,
}

impl Scattered {
    pub fn new(store: Bytes) -> Self {
        Self { store, groups: BTreeMap::new(), changes: Vec::new() }
    }

    pub fn put(&mut self, frame: u64, place: Place) {
        let group = self.groups.entry(frame / GROUP).or_insert_with(|| Box::new([0; _]));
        group[(frame % GROUP) as usize] = place.pack();
    }

    pub fn change(&mut self, frame: u64, runs: Range<u64>) {
        self.changes.push(Change { before: self.place(frame), runs });
        self.put(frame, Place::Changed(self.changes.len() - 1));
    }

    /// The frames among these that it has, in order.
    pub fn frames(&self, among: Range<u64>) -> impl Iterator<Item = u64> {
        let groups = self.groups.range(among.start / GROUP..=among.end / GROUP);
        let all = groups.flat_map(|(number, group)| (number * GROUP..).zip(group.iter()));
        all.filter(move |(frame, word)| **word != 0 && among.contains(frame))
            .map(|(frame, _)| frame)
    }

    /// Each frame at its own address.
    pub fn layout(&self) -> Layout {
        let mut regions: Vec<Region> = Vec::new();
        for offset in self.frames(0..u64::MAX).map(|frame| frame * PAGE_SIZE) {
            match regions.last_mut() {
                Some(last) if last.end().0 == offset => last.len += PAGE_SIZE,
                _ => regions.push(Region {
                    start: PhysAddr(offset),
                    len: PAGE_SIZE,
                    block: 0,
                    offset,
                }),
            }
        }
        Layout::new(regions)
    }

    fn place(&self, frame: u64) -> Place {
        Place::unpack(
            self.groups.get(&(frame / GROUP)).map_or(0, |group| group[(frame % GROUP) as usize]),
        )
    }

    fn copy(&self, mut place: Place, within: usize, into: &mut [u8]) -> Option<()> {
        match place {
            Place::Nowhere => None,
            Place::At(offset) => self.store.read(offset + within as u64, into),
            Place::Filled(byte) => {
                into.fill(byte);
                Some(())
            }
            Place::Changed(_) => {
                let (mut changes, mut page) = (Vec::new(), [0; PAGE_SIZE as usize]);
                while let Place::Changed(number) = place {
                    (changes.len() < MAX_CHANGES)
                        .then(|| changes.push(&self.changes[number].runs))?;
                    place = self.changes[number].before;
                }
                self.copy(place, 0, &mut page)?;
                for runs in changes.into_iter().rev() {
                    apply(&self.store.bytes(runs.start, runs.end - runs.start)?, &mut page)?;
                }
                into.copy_from_slice(&page[within..][..into.len()]);
                Some(())
            }
        }
    }
}

fn apply(mut runs: &[u8], mut page: &mut [u8]) -> Option<()> {
    let number = |runs: &mut &[u8]| match usize::from(*runs.split_off_first()?) {
        low @ 0x80.. => Some(low & 0x7f | usize::from(*runs.split_off_first()?) << 7),
        small => Some(small),
    };
    while !runs.is_empty() {
        page.split_off_mut(..number(&mut runs)?)?;
        let len = number(&mut runs)?;
        page.split_off_mut(..len)?.copy_from_slice(runs.split_off(..len)?);
    }
    Some(())
}

impl Store for Scattered {
    fn len(&self) -> u64 {
        self.groups.last_key_value().map_or(0, |(number, _)| (number + 1) * GROUP * PAGE_SIZE)
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> Option<()> {
        read_in_parts(offset, into, |offset, into| {
            let within = (offset % PAGE_SIZE) as usize;
            let len = into.len().min(PAGE_SIZE as usize - within);
            self.copy(self.place(offset / PAGE_SIZE), within, &mut into[..len]).map(|()| len)
        })
    }

    fn health(&self) -> Result<(), SourceLost> {
        self.store.health()
    }
}
