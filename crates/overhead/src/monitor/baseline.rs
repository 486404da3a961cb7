//! The loops of a tool like LibVMI. They find the kernel and walk its list as exoscope does, and
//! attach again when it is gone. Only the way in which they reach its pages differs.

use std::ffi::{OsStr, OsString};
use std::time::{Duration, Instant};

use exoscope::ProcessName;
use exoscope_linux::{Kernel, Search, attach};
use exoscope_memory::{ReadPlan, Source};

use super::{Meter, Monitor, Newcomers, PageCache, SECOND};

/// The size of LibVMI's cache.
const CACHED_PAGES: usize = 512;

struct Attached {
    source: Source,
    kernel: Kernel,
    cache: PageCache,
    plan: ReadPlan,
}

impl Attached {
    fn new(target: &OsStr) -> Result<Self, String> {
        let mut source = exoscope_sources::open(target).map_err(|error| error.to_string())?.source;
        let kernel = attach(&source, Search::Thorough).map_err(|error| error.to_string())?;
        let cache = PageCache::install(&mut source, CACHED_PAGES);
        Ok(Self { source, kernel, cache, plan: ReadPlan::default() })
    }

    fn list(&mut self) -> Result<Vec<ProcessName>, String> {
        let names = self.kernel.look(&self.source, &mut self.plan, |look| {
            (!look.may_be_superseded()).then(|| look.tasks().map(|tasks| tasks.names().items))
        });
        let names = names.ok().flatten().ok_or("its kernel is gone")?;
        names.map_err(|missing| missing.to_string())
    }
}

pub(super) struct Reattach {
    target: OsString,
    newcomers: Newcomers,
}

impl Reattach {
    pub fn new(target: &OsStr) -> Self {
        Self { target: target.into(), newcomers: Newcomers::default() }
    }
}

impl Monitor for Reattach {
    fn step(&mut self, meter: &Meter) -> Result<Instant, String> {
        let next = Instant::now() + SECOND;
        let mut guest = Attached::new(&self.target)?;
        let pause = guest.source.pause.as_ref().ok_or("a pause needs Xen, or a free QMP socket")?;
        let pause = pause.pause().map_err(|refusal| refusal.cause)?;
        let start = Instant::now();
        let list = guest.list();
        if let Some(pause) = pause {
            pause.resume().map_err(|refusal| refusal.cause)?;
            meter.paused(start.elapsed());
        }
        self.newcomers.note(&list?, meter);
        meter.listed(start, true);
        Ok(next)
    }
}

pub(super) struct Cached {
    target: OsString,
    guest: Option<Attached>,
    between_lists: Duration,
    between_flushes: Option<Duration>,
    flushed_at: Instant,
    is_empty: bool,
    newcomers: Newcomers,
}

impl Cached {
    pub fn new(target: &OsStr, between_lists: Duration, between_flushes: Option<Duration>) -> Self {
        Self {
            target: target.into(),
            guest: None,
            between_lists,
            between_flushes,
            flushed_at: Instant::now(),
            is_empty: true,
            newcomers: Newcomers::default(),
        }
    }
}

impl Monitor for Cached {
    fn step(&mut self, meter: &Meter) -> Result<Instant, String> {
        let guest = match &mut self.guest {
            Some(guest) => guest,
            empty => empty.insert(Attached::new(&self.target)?),
        };
        let start = Instant::now();
        let list = match guest.list() {
            Ok(list) => list,
            Err(cause) => {
                (self.guest, self.is_empty) = (None, true);
                return Err(cause);
            }
        };
        self.newcomers.note(&list, meter);
        meter.listed(start, std::mem::take(&mut self.is_empty) || !guest.cache.holds_copies);
        if self.between_flushes.is_some_and(|interval| self.flushed_at.elapsed() >= interval) {
            guest.cache.flush();
            (self.flushed_at, self.is_empty) = (Instant::now(), true);
        }
        Ok(start + self.between_lists)
    }
}
