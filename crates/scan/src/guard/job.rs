//! One file's way from the guest's memory to a verdict.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use exoscope_linux::x86::Errand;
use exoscope_linux::{Content, Look, Unreadable};
use exoscope_memory::{PAGE_SIZE, VirtAddr};

use super::Desk;
use super::errands::{BATCH, Fetcher, SHORTEST_NAP, nap};
use crate::Scanner;
use crate::engine::Answer;
use crate::spool::Spool;

/// How much is copied at a time, which other hits wait for.
const SLICE: usize = 64 << 10;

/// Where a file's bytes are. They stay there for as long as a thread that wants them is held.
#[derive(Clone, Copy)]
pub(super) enum Origin {
    /// In the page cache of this `struct address_space`.
    Cache(VirtAddr),
    /// In the kernel's memory.
    Memory(VirtAddr),
}

#[derive(Clone, Debug)]
pub(super) enum Outcome {
    /// The content's SHA-256, and the rules that match it.
    Verdict([u8; 32], Vec<String>),
    /// Why there is none.
    Unscanned(String),
}

enum Phase {
    /// It waits for room.
    Queued,
    Reading(Spool),
    /// The next page is not in memory.
    Stalled(Spool),
    Scanning([u8; 32], Receiver<Answer>),
    Done(Outcome),
}

pub(super) struct Job {
    pub origin: Origin,
    size: u64,
    phase: Phase,
    /// When the phase began, or a stall last followed progress.
    since: Instant,
    deadline: Instant,
    /// What the last slice took.
    slice_time: Duration,
    has_stalled: bool,
    /// Whether a page of it can be written with no change to its times.
    pub is_pinned: bool,
}

impl Job {
    pub fn new(origin: Origin, size: u64, timeout: Duration) -> Self {
        let (since, phase, slice_time) = (Instant::now(), Phase::Queued, Duration::ZERO);
        Self {
            origin,
            size,
            phase,
            since,
            deadline: since + timeout,
            slice_time,
            has_stalled: false,
            is_pinned: false,
        }
    }

    pub fn outcome(&self) -> Option<&Outcome> {
        if let Phase::Done(outcome) = &self.phase { Some(outcome) } else { None }
    }

    pub fn is_reading(&self) -> bool {
        matches!(self.phase, Phase::Reading(_))
    }

    /// Whether the guest may free the file.
    pub fn has_copy(&self) -> bool {
        matches!(self.phase, Phase::Scanning(..) | Phase::Done(_))
    }

    pub fn give_up(&mut self, reason: impl Into<String>) {
        if self.outcome().is_none() {
            self.phase = Phase::Done(Outcome::Unscanned(reason.into()));
        }
    }

    /// Takes in the engines' answer, for which it may wait, or else the passing of the deadline.
    pub fn settle(&mut self, waits: bool) {
        let left = self.deadline.saturating_duration_since(Instant::now());
        if let Phase::Scanning(sha256, answer) = &self.phase {
            match answer.recv_timeout(if waits { left } else { Duration::ZERO }) {
                Ok(Ok(rules)) => self.phase = Phase::Done(Outcome::Verdict(*sha256, rules)),
                Ok(Err(cause)) => self.give_up(cause),
                Err(RecvTimeoutError::Disconnected) => self.give_up("the engines have ended"),
                Err(RecvTimeoutError::Timeout) if waits || left.is_zero() => {
                    self.give_up("the engines did not answer in time");
                }
                Err(RecvTimeoutError::Timeout) => {}
            }
        } else if left.is_zero() {
            self.give_up(match self.phase {
                Phase::Queued => "too many other files were waiting",
                _ => "it could not be read in time",
            });
        }
    }

    /// Copies the next slice, if there is room for the file and the guest has that part in memory.
    pub fn advance(
        &mut self,
        look: &Look<'_>,
        scanner: &Scanner,
        desk: &Desk,
        buffer: &mut Vec<u8>,
    ) {
        let mut spool = match std::mem::replace(&mut self.phase, Phase::Queued) {
            Phase::Queued => match scanner.budget.spool(self.size) {
                Some(Ok(spool)) => spool,
                Some(Err(error)) => return self.give_up(format!("it cannot be copied: {error}")),
                None => return,
            },
            Phase::Reading(spool) | Phase::Stalled(spool) => spool,
            later => return self.phase = later,
        };
        let start = Instant::now();
        buffer.resize(SLICE.min((self.size - spool.len) as usize), 0);
        let len = match self.read(look, spool.len, buffer) {
            Ok(len) => len,
            Err(error) => return self.give_up(format!("it cannot be read: {error}")),
        };
        if let Err(error) = spool.append(&buffer[..len]) {
            return self.give_up(format!("it cannot be copied: {error}"));
        }
        if len > 0 {
            desk.count(|counts| counts.bytes += len as u64);
            self.since = Instant::now();
            self.slice_time = self.since - start;
        }
        self.phase = if spool.len >= self.size {
            let sha256 = spool.sha256();
            if let Some(rules) = scanner.verdict(&sha256) {
                Phase::Done(Outcome::Verdict(sha256, rules))
            } else {
                desk.count(|counts| counts.scans += 1);
                Phase::Scanning(sha256, scanner.submit(spool, self.deadline))
            }
        } else if len < buffer.len() {
            self.has_stalled = true;
            Phase::Stalled(spool)
        } else {
            Phase::Reading(spool)
        };
    }

    /// Reads up to the first page that is missing, and returns how many bytes that was.
    fn read(&mut self, look: &Look<'_>, start: u64, into: &mut [u8]) -> Result<usize, Unreadable> {
        let contents = match self.origin {
            Origin::Memory(at) => {
                return Ok(look.space.read(at + start, into).map(|()| into.len())?);
            }
            Origin::Cache(contents) => contents,
        };
        let (files, mut len) = (look.files()?, 0);
        let cache = files.page_cache()?;
        for page in into.chunks_mut(PAGE_SIZE as usize) {
            match cache.read_and_ask_if_pinned(contents, start + len as u64, page) {
                Ok((Content::Present, is_pinned)) => self.is_pinned |= is_pinned,
                Ok((Content::Untouched, _)) => page.fill(0),
                // What seems damaged has probably just been moved.
                Ok((Content::Away, _)) | Err(_) => {
                    // A file that has been cut short ends here.
                    if files.size_of(contents)? <= start + len as u64 {
                        self.size = start + len as u64;
                    }
                    break;
                }
            }
            len += page.len();
        }
        Ok(len)
    }

    /// What a thread that waits for it should do next, if it is one of `held`, or why it waits in vain.
    pub fn errands(
        &self,
        look: &Look<'_>,
        fetcher: Option<&mut Fetcher>,
        scanner: &Scanner,
        held: usize,
    ) -> Result<Vec<Errand>, String> {
        let waited = self.since.elapsed();
        let expected = match (&self.phase, fetcher) {
            (Phase::Stalled(spool), Some(fetcher)) => {
                return fetcher.fetch(look, spool.len..self.size, waited);
            }
            (Phase::Reading(spool), _) => {
                let left =
                    if self.has_stalled { BATCH } else { u64::MAX }.min(self.size - spool.len);
                self.slice_time.mul_f64(left as f64 / SLICE as f64)
            }
            (Phase::Scanning(..), _) => {
                scanner.forecast(self.size).mul_f64(1.05).saturating_sub(waited)
            }
            _ => Duration::ZERO,
        };
        // Each waking is a hit, so they thin out with time, and among many threads.
        let least = SHORTEST_NAP.saturating_mul(held as u32).max(waited / 4);
        Ok(vec![nap(expected.max(least))])
    }
}
