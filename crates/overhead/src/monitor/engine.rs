//! exoscope itself, through its public library.

use std::ffi::OsStr;
use std::time::{Duration, Instant};

use exoscope::{Event, Guest, Watch, WatchOptions};

use super::{Meter, Monitor, Newcomers};

pub(super) struct Listing {
    guest: Guest,
    newcomers: Newcomers,
}

impl Listing {
    pub fn open(target: &OsStr) -> Result<Self, String> {
        let guest = Guest::open(target).map_err(|error| error.cause().to_owned())?;
        Ok(Self { guest, newcomers: Newcomers::default() })
    }
}

impl Monitor for Listing {
    fn step(&mut self, meter: &Meter) -> Result<Instant, String> {
        let start = Instant::now();
        let list = self.guest.process_names().map_err(|error| error.cause().to_owned())?;
        self.newcomers.note(&list.rows, meter);
        meter.listed(start, true);
        Ok(start)
    }
}

/// By then a watch has taken the whole of its baseline, which it spreads over its first sweeps.
const SETTLING: Duration = Duration::from_secs(2);

pub(super) struct Watching {
    watch: Watch,
    /// When it began to watch this boot.
    attached_at: Option<Instant>,
    settling: Duration,
    is_settled: bool,
}

impl Watching {
    pub fn open(target: &OsStr, interval: Option<Duration>) -> Result<Self, String> {
        let mut options = WatchOptions::default();
        options.interval = interval.unwrap_or(options.interval);
        let watch = Watch::open(target, &options).map_err(|error| error.cause().to_owned())?;
        let settling = if options.interval.is_zero() { Duration::ZERO } else { SETTLING };
        Ok(Self { watch, attached_at: None, settling, is_settled: false })
    }
}

impl Monitor for Watching {
    fn step(&mut self, meter: &Meter) -> Result<Instant, String> {
        let start = Instant::now();
        for event in self.watch.sweep().map_err(|error| error.cause().to_owned())? {
            match event {
                Event::Attached { .. } => self.attached_at = Some(Instant::now()),
                Event::Rebooted => self.attached_at = None,
                Event::ProcessStart { process, .. } => meter.saw(process.pid),
                _ => {}
            }
        }
        if let Some(attached_at) = self.attached_at.filter(|&attached_at| attached_at < start) {
            self.is_settled |= attached_at.elapsed() >= self.settling;
            meter.listed(start, true);
        }
        Ok(Instant::now() + self.watch.until_next_sweep().ok_or("the guest is gone")?)
    }

    fn is_ready(&self) -> bool {
        self.is_settled
    }
}
