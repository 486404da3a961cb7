//! What a monitor counts of itself.

use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use procfs::process::{Process, Stat, all_processes};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use super::pages_fetched;

/// A guest that forks without end must not fill this process.
const MAX_APPEARED: usize = 1 << 16;

/// What a monitor did in a span of time.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Tally {
    pub seconds: f64,
    pub cpu_seconds: f64,
    pub paused_seconds: f64,
    pub pages_mapped: u64,
    pub lists: u64,
    /// The time from the start of each list that could show something new to that of the next.
    pub covered_seconds: f64,
    /// Over that time, the integral of the wait for the end of the next such list.
    pub wait_integral: f64,
}

/// A monitor's answer to the study.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Reading {
    pub tally: Tally,
    /// The processes that a list had and the one before it lacked.
    pub appeared: Vec<u32>,
    /// The last failure to read the guest.
    pub trouble: Option<String>,
}

#[derive(Default)]
pub(super) struct Meter {
    counts: Mutex<Counts>,
    /// The session of the user's command, while that runs.
    pub session: AtomicI32,
}

#[derive(Default)]
struct Counts {
    reading: Reading,
    last_fresh_list: Option<Instant>,
    /// The time, the processor's time and the pages at the last reading.
    marks: Option<(Instant, f64, u64)>,
}

impl Meter {
    /// Counts a list that has just ended. One from an old copy of the guest is not fresh.
    pub fn listed(&self, start: Instant, is_fresh: bool) {
        let mut counts = self.lock();
        counts.reading.tally.lists += 1;
        if is_fresh && let Some(last) = counts.last_fresh_list.replace(start) {
            let (gap, tally) = ((start - last).as_secs_f64(), &mut counts.reading.tally);
            tally.covered_seconds += gap;
            tally.wait_integral += gap * (gap / 2.0 + start.elapsed().as_secs_f64());
        }
    }

    pub fn saw(&self, pid: u32) {
        let appeared = &mut self.lock().reading.appeared;
        appeared.extend((appeared.len() < MAX_APPEARED).then_some(pid));
    }

    pub fn paused(&self, time: Duration) {
        self.lock().reading.tally.paused_seconds += time.as_secs_f64();
    }

    pub fn failed(&self, cause: String) {
        self.lock().reading.trouble = Some(cause);
    }

    /// All that was counted since the last reading.
    pub fn read(&self) -> Reading {
        let marks = (Instant::now(), self.cpu_seconds(), pages_fetched());
        let mut counts = self.lock();
        let before = counts.marks.replace(marks).unwrap_or(marks);
        let mut reading = std::mem::take(&mut counts.reading);
        reading.tally.seconds = (marks.0 - before.0).as_secs_f64();
        reading.tally.cpu_seconds = (marks.1 - before.1).max(0.0);
        reading.tally.pages_mapped = marks.2 - before.2;
        reading
    }

    /// That of this process, of its children that have ended, and of the command that runs now.
    fn cpu_seconds(&self) -> f64 {
        let own = Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default();
        let of_children = |stat: &Stat| (stat.cutime + stat.cstime) as u64;
        let mut ticks =
            Process::myself().and_then(|me| me.stat()).map_or(0, |stat| of_children(&stat));
        let session = self.session.load(Ordering::Relaxed);
        if session != 0 {
            let stats = all_processes()
                .into_iter()
                .flatten()
                .filter_map(|process| process.ok()?.stat().ok());
            let members = stats.filter(|stat| stat.session == session);
            ticks += members.map(|stat| stat.utime + stat.stime + of_children(&stat)).sum::<u64>();
        }
        own.as_secs_f64() + ticks as f64 / procfs::ticks_per_second() as f64
    }

    fn lock(&self) -> MutexGuard<'_, Counts> {
        self.counts.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
