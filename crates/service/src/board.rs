//! A few numbers that a worker and the supervisor share, so that neither need wake the other for them.
//!
//! A worker may write anything here, and can mislead only about its own guest.

use std::fs::File;
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use exoscope::CheckName;
use exoscope_sources::SharedPages;
use memmap2::MmapRaw;
use rustix::time::{ClockId, clock_gettime};

/// Times are in microseconds of the monotonic clock, with zero for none.
#[repr(C)]
pub(crate) struct Numbers {
    /// The bits of a float.
    stretch: AtomicU64,
    sweeps: AtomicU64,
    processes: AtomicU64,
    next_sweep: AtomicU64,
    is_attaching: AtomicU64,
    covered: [AtomicU64; CheckName::ALL.len()],
}

pub(crate) struct Board(MmapRaw);

fn now() -> u64 {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default().as_micros() as u64
}

fn age(time: &AtomicU64) -> Option<Duration> {
    let time = time.load(Relaxed);
    (time != 0).then(|| Duration::from_micros(now().saturating_sub(time)))
}

impl Board {
    pub fn create() -> io::Result<(Self, File)> {
        let file = SharedPages::create(size_of::<Numbers>())?;
        let board = Self::map(&file)?;
        board.note_sweep(0, true, Duration::ZERO);
        board.numbers().sweeps.store(0, Relaxed);
        Ok((board, file))
    }

    pub fn map(file: &File) -> io::Result<Self> {
        let pages = SharedPages::map(file)?;
        if pages.len() < size_of::<Numbers>() {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Ok(Self(pages.into()))
    }

    #[allow(unsafe_code)]
    fn numbers(&self) -> &Numbers {
        // SAFETY: the mapping is aligned, long enough and sealed, and any bytes are valid atomics.
        unsafe { &*self.0.as_ptr().cast() }
    }

    pub fn stretch(&self) -> f64 {
        f64::from_bits(self.numbers().stretch.load(Relaxed)).max(1.0)
    }

    pub fn set_stretch(&self, stretch: f64) {
        self.numbers().stretch.store(stretch.to_bits(), Relaxed);
    }

    pub fn note_sweep(&self, processes: usize, is_attaching: bool, until_next: Duration) {
        let numbers = self.numbers();
        numbers.sweeps.fetch_add(1, Relaxed);
        numbers.processes.store(processes as u64, Relaxed);
        numbers.is_attaching.store(is_attaching.into(), Relaxed);
        numbers.next_sweep.store(now() + until_next.as_micros() as u64, Relaxed);
    }

    /// Says since when each check has covered its ground. Those left out do not run.
    pub fn note_coverage(&self, covered: &[(CheckName, Instant)]) {
        let (micros, instant) = (now(), Instant::now());
        for (check, slot) in CheckName::ALL.iter().zip(&self.numbers().covered) {
            let since =
                covered.iter().find(|entry| entry.0 == *check).map(|entry| instant - entry.1);
            slot.store(
                since.map_or(0, |since| micros.saturating_sub(since.as_micros() as u64)),
                Relaxed,
            );
        }
    }

    pub fn sweeps(&self) -> u64 {
        self.numbers().sweeps.load(Relaxed)
    }

    pub fn processes(&self) -> u64 {
        self.numbers().processes.load(Relaxed)
    }

    /// Whether it has yet to cover all its ground in this boot.
    pub fn is_attaching(&self) -> bool {
        self.numbers().is_attaching.load(Relaxed) != 0
    }

    /// How long ago its next sweep should have begun.
    pub fn lateness(&self) -> Duration {
        age(&self.numbers().next_sweep).unwrap_or(Duration::MAX)
    }

    /// For each check that runs, the age of the oldest change that it may have missed.
    pub fn delays(&self) -> impl Iterator<Item = (CheckName, Duration)> {
        CheckName::ALL
            .iter()
            .zip(&self.numbers().covered)
            .filter_map(|(&check, time)| Some((check, age(time)?)))
    }
}
