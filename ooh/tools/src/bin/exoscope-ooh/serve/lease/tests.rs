//! Faults and races that a real Xen cannot be made to show on cue. The log behaves as Xen's `paging.c`.

use std::cell::{Cell, RefCell};

use super::*;

const CANARY: u64 = 70;

#[derive(Default)]
struct Faulty {
    is_on: Cell<bool>,
    words: RefCell<[u64; 2]>,
    count: Cell<u64>,
    has_overflowed: Cell<bool>,
    copy: [u64; 2],
    /// A back end marks the last of these, if any, in the middle of each reading.
    late: Vec<Option<u64>>,
    /// A migration takes the log after so many more calls, and the guest writes before and after.
    calls_until_migration: Cell<Option<u32>>,
}

impl Faulty {
    fn write(&self, frame: u64) {
        let (word, bit) = (&mut self.words.borrow_mut()[frame as usize / 64], 1 << (frame % 64));
        if self.is_on.get() && *word & bit == 0 {
            *word |= bit;
            self.count.set(self.count.get() + 1);
        }
    }

    fn call(&self) {
        let left = self.calls_until_migration.get();
        self.calls_until_migration.set(left.and_then(|left| left.checked_sub(1)));
        if left == Some(0) {
            self.write(5);
            self.words.take();
            [8, 9, 63, 64].into_iter().for_each(|frame| self.write(frame));
        }
    }
}

impl Log for Faulty {
    fn has_views(&self) -> bool {
        false
    }

    fn switch(&self, is_on: bool) -> io::Result<()> {
        self.call();
        if self.is_on.replace(is_on) && is_on {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        self.words.take();
        self.has_overflowed.take();
        Ok(())
    }

    fn read(&mut self, and_empty: bool) -> io::Result<LogReading<'_>> {
        self.call();
        if self.has_overflowed.get() {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        self.copy = if and_empty { self.words.take() } else { *self.words.borrow() };
        if let Some(frame) = self.late.pop().flatten() {
            self.write(frame);
        }
        let count = if and_empty { self.count.take() } else { self.count.get() };
        Ok(LogReading { words: &self.copy, count })
    }

    fn mark(&self, frames: Range<u64>) -> io::Result<()> {
        self.call();
        frames.for_each(|frame| self.write(frame));
        Ok(())
    }
}

fn running(now: Instant) -> Lease<Faulty> {
    let mut lease = Lease::new(Faulty::default(), CANARY);
    assert_eq!(lease.fetch(now), Answer::Restarted);
    lease.log.write(3);
    assert_eq!(lease.fetch(now), Answer::Frames(vec![[0, 1 << 3], [1, 1 << (CANARY - 64)]]));
    lease
}

#[test]
fn a_migration_keeps_its_bits_between_whichever_calls_of_a_fetch_it_begins() {
    for (is_running, calls) in
        (0..4).map(|calls| (true, calls)).chain((2..7).map(|calls| (false, calls)))
    {
        let now = Instant::now();
        let mut lease =
            if is_running { running(now) } else { Lease::new(Faulty::default(), CANARY) };
        lease.log.calls_until_migration.set(Some(calls));
        lease.fetch(now);
        for later in [now, now + 5 * COURTESY] {
            assert!(matches!(lease.fetch(later), Answer::Taken(_)), "after {calls} calls");
        }
        lease.release().unwrap();
        let [low, high] = *lease.log.words.borrow();
        assert!(lease.log.is_on.get(), "after {calls} calls");
        assert_eq!((low, high & 1), (1 << 8 | 1 << 9 | 1 << 63, 1), "after {calls} calls");

        lease.log.switch(false).unwrap();
        assert_eq!(lease.fetch(now + 9 * COURTESY), Answer::Restarted);
    }
}

#[test]
fn a_log_that_was_switched_off_is_left_off_for_a_moment() {
    let now = Instant::now();
    let mut lease = running(now);
    lease.log.switch(false).unwrap();
    assert!(matches!(lease.fetch(now), Answer::Taken(_)));
    assert!(!lease.log.is_on.get());
    assert_eq!(lease.fetch(now + COURTESY), Answer::Restarted);
}

#[test]
fn a_log_that_overflows_makes_all_dirty_and_stays_as_it_is_for_a_migration_to_fail_on() {
    let now = Instant::now();
    let mut lease = running(now);
    lease.log.has_overflowed.set(true);
    for later in [now, now + COURTESY] {
        assert_eq!(lease.fetch(later), Answer::Taken(OVERFLOWED.into()));
    }
    assert!(lease.log.has_overflowed.get());
    lease.log.switch(false).unwrap();
    assert_eq!(lease.fetch(now + 2 * COURTESY), Answer::Restarted);
}

#[test]
fn a_mark_in_the_middle_of_any_reading_is_named_and_the_log_stays_the_services() {
    for reading in 1..7 {
        let (now, mut lease) = (Instant::now(), Lease::new(Faulty::default(), CANARY));
        lease.log.count.set(9);
        lease.log.late = (0..=reading).map(|left| (left == 0).then_some(20)).collect();
        assert_eq!(lease.fetch(now), Answer::Restarted);
        let named = (0..3).fold(0, |named, _| match lease.fetch(now) {
            Answer::Frames(words) => named | words[0][1],
            other => panic!("{other:?} after a mark in reading {reading}"),
        });
        // The first reading of a log that is on belongs to the answer that all is dirty.
        assert_eq!(named >> 20 & 1 == 1, reading > 1, "reading {reading}");
        lease.release().unwrap();
        assert!(!lease.log.is_on.get());
    }
}
