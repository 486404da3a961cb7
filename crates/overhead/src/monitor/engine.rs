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

pub(super) struct Watching {
    watch: Watch,
    /// How many sweeps it has made of this boot, once it has a baseline.
    sweeps: Option<u64>,
}

impl Watching {
    pub fn open(target: &OsStr, interval: Option<Duration>) -> Result<Self, String> {
        let mut options = WatchOptions::default();
        options.interval = interval.unwrap_or(options.interval);
        let watch = Watch::open(target, &options).map_err(|error| error.cause().to_owned())?;
        Ok(Self { watch, sweeps: None })
    }
}

impl Monitor for Watching {
    fn step(&mut self, meter: &Meter) -> Result<Instant, String> {
        let start = Instant::now();
        self.sweeps.iter_mut().for_each(|sweeps| *sweeps += 1);
        for event in self.watch.sweep().map_err(|error| error.cause().to_owned())? {
            match event {
                Event::Attached { .. } => self.sweeps = Some(0),
                Event::Rebooted => self.sweeps = None,
                Event::ProcessStart { process, .. } => meter.saw(process.pid),
                _ => {}
            }
        }
        if self.is_ready() {
            meter.listed(start, true);
        }
        Ok(Instant::now() + self.watch.until_next_sweep().ok_or("the guest is gone")?)
    }

    /// The first sweep runs every check, whatever the interval.
    fn is_ready(&self) -> bool {
        self.sweeps > Some(0)
    }
}
