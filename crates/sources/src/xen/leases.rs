//! Which of a domain's frames are mapped, and until when.
//!
//! A mapping holds the machine's page, not the guest's number for it. If the guest gives that page
//! back, the mapping keeps it from being freed and goes on showing it. So each mapping is a lease,
//! which ends at a random moment. Only the pages that are still being read are then mapped again.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::ops::{Range, RangeInclusive};
use std::ptr::NonNull;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};

/// A first read maps the aligned chunk of this many frames around it.
const CHUNK: u64 = 16;
const LONGEST_CALL: usize = 512;
/// Renewal packs pages together, but not so many that it stops being a trickle.
const RENEWED_TOGETHER: usize = 64;
const LEASE: Range<Duration> = Duration::from_secs(5)..Duration::from_secs(25);
const BETWEEN_RENEWALS: Range<Duration> = Duration::from_millis(250)..Duration::from_millis(750);
/// A page that was read within this time is in use. Every check runs more often.
const IN_USE: Duration = Duration::from_secs(2);
/// A guest can see an old page being freed. By then, every check has read the one that replaced it.
const OVERLAP: Duration = Duration::from_secs(2);

const MAX_PAGES: usize = 65_536;
const MAX_MAPPINGS: usize = 4096;
/// Past those limits, this many more pages are mapped in passing.
const MAX_PASSING: usize = 64;

/// Makes mappings of one domain.
pub(super) trait Mapper {
    type Mapping: Mapping;

    /// Maps those of the frames that exist, or fails as a whole.
    fn map(&self, frames: &[u64]) -> Option<Self::Mapping>;

    /// Whether the process can afford to keep another mapping.
    fn has_room(&self) -> bool;
}

/// Frames that are readable until this is dropped.
pub(super) trait Mapping {
    /// Where the frame that was asked for at this index lies, unless it was refused.
    fn page(&self, index: usize) -> Option<NonNull<u8>>;
}

pub(super) struct Leases<M: Mapper> {
    mapper: M,
    /// Whether to map no page but those that are read.
    pub is_sparing: bool,
    /// Each frame of each lease.
    index: HashMap<u64, Slot>,
    /// Frames that were refused since the last upkeep.
    absent: HashSet<u64>,
    leases: Vec<Lease<M::Mapping>>,
    /// Leases that were renewed, and are no longer read.
    retired: Vec<Lease<M::Mapping>>,
    passing: VecDeque<(u64, M::Mapping)>,
    /// How many frames `leases` and `retired` hold.
    pages: usize,
    /// The time of the last upkeep.
    now: Instant,
    next_renewal: Instant,
}

struct Slot {
    page: NonNull<u8>,
    read_at: Option<Instant>,
}

// SAFETY: the pointer leads into a mapping that moves between threads with it.
#[allow(unsafe_code)]
unsafe impl Send for Slot {}

struct Lease<T> {
    frames: Vec<u64>,
    ends: Instant,
    _mapping: T,
}

impl<M: Mapper> Leases<M> {
    pub fn new(mapper: M, now: Instant) -> Self {
        Self {
            mapper,
            is_sparing: false,
            index: HashMap::default(),
            absent: HashSet::default(),
            leases: Vec::new(),
            retired: Vec::new(),
            passing: VecDeque::new(),
            pages: 0,
            now,
            next_renewal: now,
        }
    }

    /// A frame's page, which stays readable until [`Self::upkeep`] or [`Self::clear`].
    #[inline]
    pub fn kept(&mut self, frame: u64) -> Option<NonNull<u8>> {
        match self.index.get_mut(&frame) {
            Some(slot) => {
                slot.read_at = Some(self.now);
                Some(slot.page)
            }
            None => self.keep_anew(frame),
        }
    }

    #[cold]
    fn keep_anew(&mut self, frame: u64) -> Option<NonNull<u8>> {
        self.prepare(frame..=frame);
        self.index.contains_key(&frame).then(|| self.kept(frame))?
    }

    /// A frame's page even if there is no room to keep it. It may be gone after the next call.
    pub fn passing(&mut self, frame: u64) -> Option<NonNull<u8>> {
        if let Some(page) = self.kept(frame) {
            return Some(page);
        }
        if self.absent.contains(&frame) {
            return None;
        }
        if self.passing.iter().all(|(known, _)| *known != frame) {
            self.passing.truncate(MAX_PASSING - 1);
            self.passing.push_front((frame, self.mapper.map(&[frame])?));
        }
        self.passing.iter().find(|(known, _)| *known == frame)?.1.page(0)
    }

    /// Maps what is missing of these frames and their chunks, as far as there is room.
    pub fn prepare(&mut self, frames: RangeInclusive<u64>) {
        let is_new = |frame: &u64| !self.index.contains_key(frame) && !self.absent.contains(frame);
        if !self.has_room_for(1) || !frames.clone().any(|frame| is_new(&frame)) {
            return;
        }
        let chunk = if self.is_sparing { 1 } else { CHUNK };
        let chunks = frames.start() / chunk * chunk..(frames.end() / chunk + 1) * chunk;
        let missing: Vec<u64> = chunks.filter(is_new).collect();
        missing.chunks(LONGEST_CALL).for_each(|frames| self.lease(frames));
    }

    /// Ends the leases that are due, and renews those of their pages that are in use.
    pub fn upkeep(&mut self, now: Instant) {
        self.now = now;
        self.absent.clear();
        if now < self.next_renewal {
            return;
        }
        // Chunks hold much that is never read, so an early renewal makes room.
        let is_crowded = !self.passing.is_empty();
        self.passing.clear();
        self.next_renewal = now + any_of(BETWEEN_RENEWALS);
        for lease in self.retired.extract_if(.., |lease| lease.ends <= now) {
            self.pages -= lease.frames.len();
        }
        let is_in_use = |slot: &Slot| slot.read_at.is_some_and(|then| now - then <= IN_USE);
        let is_wasteful = |lease: &Lease<_>| {
            let used = lease.frames.iter().filter_map(|frame| self.index.get(frame));
            used.filter(|slot| is_in_use(slot)).count() <= CHUNK as usize / 2
        };
        let is_due = |lease: &mut Lease<_>| lease.ends <= now || is_crowded && is_wasteful(lease);
        let mut in_use = Vec::new();
        for lease in self.leases.extract_if(.., is_due).collect::<Vec<_>>() {
            let before = in_use.len();
            for &frame in &lease.frames {
                in_use
                    .extend(self.index.remove(&frame).filter(is_in_use).map(|slot| (frame, slot)));
            }
            if in_use.len() > before && !is_crowded {
                self.retired.push(Lease { ends: now + OVERLAP, ..lease });
            } else {
                self.pages -= lease.frames.len();
            }
        }
        for batch in in_use.chunks(RENEWED_TOGETHER) {
            self.lease(&batch.iter().map(|&(frame, _)| frame).collect::<Vec<_>>());
            for (frame, old) in batch {
                self.index.entry(*frame).and_modify(|slot| slot.read_at = old.read_at);
            }
        }
    }

    /// A frame that is mapped.
    pub fn any_frame(&self) -> Option<u64> {
        self.index.keys().next().copied()
    }

    /// Unmaps everything.
    pub fn clear(&mut self) {
        self.index.clear();
        self.absent.clear();
        (self.leases, self.retired, self.pages) = (Vec::new(), Vec::new(), 0);
        self.passing.clear();
    }

    fn has_room_for(&self, pages: usize) -> bool {
        self.pages + pages <= MAX_PAGES
            && self.leases.len() + self.retired.len() < MAX_MAPPINGS
            && self.mapper.has_room()
    }

    fn lease(&mut self, frames: &[u64]) {
        let mapping = self.has_room_for(frames.len()).then(|| self.mapper.map(frames));
        let Some(mapping) = mapping.flatten() else { return };
        if self.absent.len() > MAX_PAGES {
            self.absent.clear();
        }
        let mut mapped = Vec::new();
        for (place, &frame) in frames.iter().enumerate() {
            if let Some(page) = mapping.page(place) {
                self.index.insert(frame, Slot { page, read_at: None });
                mapped.push(frame);
            } else {
                self.absent.insert(frame);
            }
        }
        if !mapped.is_empty() {
            self.pages += mapped.len();
            let ends = self.now + any_of(LEASE);
            self.leases.push(Lease { frames: mapped, ends, _mapping: mapping });
        }
    }
}

/// A guest sees when leases end, so the times come from a keyed hash and not from a sequence.
fn any_of(times: Range<Duration>) -> Duration {
    let fraction = RandomState::new().hash_one(()) as f64 / u64::MAX as f64;
    times.start + (times.end - times.start).mul_f64(fraction)
}

#[cfg(test)]
mod tests;
