use std::ffi::OsStr;
use std::time::{Duration, Instant};

use exoscope_detect::{CheckOptions, Event, Watcher};
use exoscope_linux::GuestText;

use crate::error::Problem;
use crate::{Result, guest};

/// How to watch. Start from the default and change fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct WatchOptions {
    /// The time between sweeps: 50 ms by default, and at most a day. At zero, every sweep runs every
    /// check.
    pub interval: Duration,
    /// How long a live guest may take to show a kernel at the start: a minute by default.
    pub boot_timeout: Duration,
    /// Which checks run, and what they accept.
    pub checks: CheckOptions,
}

impl Default for WatchOptions {
    fn default() -> Self {
        Self {
            interval: Duration::from_millis(50),
            boot_timeout: Duration::from_secs(60),
            checks: CheckOptions::default(),
        }
    }
}

const LONGEST_INTERVAL: Duration = Duration::from_secs(24 * 60 * 60);

/// Follows a guest through its boots, and reports what changes and what is wrong.
///
/// ```no_run
/// use exoscope::{Event, Watch, WatchOptions};
///
/// let mut watch = Watch::open("web-1", &WatchOptions::default())?;
/// while let Some(wait) = watch.until_next_sweep() {
///     std::thread::sleep(wait);
///     for event in watch.sweep()? {
///         if let Event::Finding(finding) = event {
///             println!("{}", finding.summary);
///         }
///     }
/// }
/// # Ok::<(), exoscope::Error>(())
/// ```
pub struct Watch {
    target: GuestText,
    watcher: Watcher,
    interval: Duration,
    due: Instant,
}

impl Watch {
    /// Opens a target. Its guest need not have booted yet.
    pub fn open(target: impl AsRef<OsStr>, options: &WatchOptions) -> Result<Self> {
        let (mut opened, name) = guest::open(target.as_ref())?;
        opened.find_writer();
        let interval = options.interval.min(LONGEST_INTERVAL);
        let watcher =
            Watcher::new(opened.source, interval, options.boot_timeout, options.checks.clone());
        Ok(Self { target: name, watcher, interval, due: Instant::now() })
    }

    /// The hypervisor's name for the guest, or the image's path.
    pub fn name(&self) -> &str {
        &self.watcher.source().name
    }

    /// The guest's UUID, if it has one. On Xen, this and the name are those of its latest domain.
    pub fn uuid(&self) -> Option<&str> {
        self.watcher.source().uuid.as_deref()
    }

    /// How long to wait before the next sweep, or `None` after an error or [`Event::Detached`].
    pub fn until_next_sweep(&self) -> Option<Duration> {
        (!self.watcher.has_ended()).then(|| self.due.saturating_duration_since(Instant::now()))
    }

    /// Looks at the guest now, and returns what has happened since the last sweep.
    pub fn sweep(&mut self) -> Result<Vec<Event>> {
        // The rate holds whatever a sweep takes, but missed sweeps are not made up for.
        let now = Instant::now();
        self.due = (self.due + self.interval).clamp(now, now + self.interval);
        let mut events = Vec::new();
        self.watcher.sweep(&mut events).map_err(|error| Problem::from(error).at(&self.target))?;
        Ok(events)
    }
}
