//! Uses a guest's log only while nobody else does.
//!
//! Xen has one log for a domain, and a migration takes it without a word: it switches the log off and on
//! again. To empty that log would corrupt the guest that arrives. So after each emptying one idle frame
//! is marked, as a canary. The log is the service's only while the canary is there, and while Xen's count
//! of marks does not exceed its bits, which it does after the log has been off.
//!
//! Xen may interrupt a reading, and a back end in dom0 may mark a frame meanwhile. That reading then counts
//! a mark that it does not show. If it emptied the log, the next shows a mark that it does not count.

use std::io;
use std::ops::Range;
use std::time::{Duration, Instant};

use exoscope_sources::{DirtyLog, LogReading};

use super::protocol::Answer;

/// How long another's log is left alone. A migration would fail if the log were switched on between its own
/// two steps, or if it found Xen busy with a reading.
const COURTESY: Duration = Duration::from_secs(1);
/// How often the log is read before too high a count is believed.
const LOOKS: usize = 4;
const OVERFLOWED: &str = "Xen had no memory for the log; restart the service with --reclaim";
const IN_USE: &str = "another program has the log, or the guest has a PCI device of the host's";

/// What is needed of [`DirtyLog`], so that a test can come between any two calls.
pub trait Log {
    fn has_views(&self) -> bool;
    fn switch(&self, is_on: bool) -> io::Result<()>;
    fn read(&mut self, and_empty: bool) -> io::Result<LogReading<'_>>;
    fn mark(&self, frames: Range<u64>) -> io::Result<()>;
}

impl Log for DirtyLog {
    fn has_views(&self) -> bool {
        self.has_views()
    }

    fn switch(&self, is_on: bool) -> io::Result<()> {
        self.switch(is_on)
    }

    fn read(&mut self, and_empty: bool) -> io::Result<LogReading<'_>> {
        self.read(and_empty)
    }

    fn mark(&self, frames: Range<u64>) -> io::Result<()> {
        self.mark(frames)
    }
}

pub struct Lease<L> {
    pub log: L,
    canary: u64,
    /// What Xen's count was when the log was switched on, until an emptying resets it.
    stale_count: u64,
    /// Whether the guest has been told of every write since its last answer.
    is_unbroken: bool,
    /// Why the log could last not be had, and when.
    refusal: Option<(String, Instant)>,
}

struct Sighting {
    is_ours: bool,
    count: u64,
}

impl<L: Log> Lease<L> {
    pub fn new(log: L, canary: u64) -> Self {
        Self { log, canary, stale_count: 0, is_unbroken: false, refusal: None }
    }

    pub fn fetch(&mut self, now: Instant) -> Answer {
        if let Some((excuse, _)) = self.refusal.as_ref().filter(|(_, time)| now < *time + COURTESY)
        {
            return Answer::Taken(excuse.clone());
        }
        let was_unbroken = std::mem::take(&mut self.is_unbroken);
        match self.take_frames(was_unbroken) {
            Ok(frames) => {
                self.is_unbroken = true;
                frames.filter(|_| was_unbroken).map_or(Answer::Restarted, Answer::Frames)
            }
            Err(error) => Answer::Taken(self.refusal.insert((error.to_string(), now)).0.clone()),
        }
    }

    /// Leaves the log as it is, for a migration that is on its way.
    pub fn stand_back(&mut self) -> Answer {
        self.is_unbroken = false;
        Answer::Taken("a migration has begun".into())
    }

    /// Switches the log off, if it is this service's or an earlier one's.
    pub fn release(&mut self) -> io::Result<()> {
        self.is_unbroken = false;
        if self.look()?.is_ours { self.log.switch(false) } else { Ok(()) }
    }

    fn look(&mut self) -> io::Result<Sighting> {
        let mut count = 0;
        for _ in 0..LOOKS {
            let reading = self.log.read(false)?;
            count = reading.count;
            if !has_frame(reading.words, self.canary) {
                break;
            }
            let bits: u64 = used_words(reading.words)
                .iter()
                .map(|[_, bits]| u64::from(bits.count_ones()))
                .sum();
            if count <= self.stale_count + bits {
                return Ok(Sighting { is_ours: true, count });
            }
        }
        Ok(Sighting { is_ours: false, count })
    }

    /// Gives none if the log has only just been switched on.
    fn take_frames(&mut self, was_ours: bool) -> io::Result<Option<Vec<[u64; 2]>>> {
        // A log for which Xen had no memory cannot be read, and so cannot be known as the service's.
        let sighting = self.look().map_err(|error| match error.kind() {
            io::ErrorKind::OutOfMemory => io::Error::other(OVERFLOWED),
            _ => error,
        })?;
        if sighting.is_ours {
            return self.empty().map(Some);
        } else if self.log.has_views() {
            return Err(io::Error::other(
                "the guest has altp2m views, with which a log would crash it",
            ));
        } else if was_ours || self.log.switch(true).is_err() {
            return Err(io::Error::other(IN_USE));
        }
        self.stale_count = sighting.count;
        self.log.mark(self.canary..self.canary + 1)?;
        if self.look()?.is_ours {
            self.empty().map(|_| None)
        } else {
            Err(io::Error::other(IN_USE))
        }
    }

    /// The log was the service's a moment ago, so the canary alone tells whether it still is.
    fn empty(&mut self) -> io::Result<Vec<[u64; 2]>> {
        let reading = self.log.read(true)?;
        let (words, is_ours) = (used_words(reading.words), has_frame(reading.words, self.canary));
        self.stale_count = 0;
        if is_ours {
            self.log.mark(self.canary..self.canary + 1)?;
            return Ok(words);
        }
        // It changed hands just now, and its owner gets its bits back.
        for [index, mut bits] in words {
            while bits != 0 {
                let skipped = bits.trailing_zeros();
                let end = skipped + (bits >> skipped).trailing_ones();
                self.log.mark(index * 64 + u64::from(skipped)..index * 64 + u64::from(end))?;
                bits &= u64::MAX.unbounded_shl(end);
            }
        }
        Err(io::Error::other(IN_USE))
    }
}

fn has_frame(words: &[u64], frame: u64) -> bool {
    words.get(frame as usize / 64).is_some_and(|word| word >> (frame % 64) & 1 == 1)
}

/// Most of the bitmap is zeros, so it is first looked at in long strides.
fn used_words(words: &[u64]) -> Vec<[u64; 2]> {
    const STRIDE: usize = 64;
    let mut used = Vec::new();
    for (part, first) in words.chunks(STRIDE).zip((0..).step_by(STRIDE)) {
        if part.iter().fold(0, |all, word| all | word) != 0 {
            used.extend(
                (first..)
                    .zip(part)
                    .filter(|(_, bits)| **bits != 0)
                    .map(|(index, &bits)| [index, bits]),
            );
        }
    }
    used
}

#[cfg(test)]
mod tests;
