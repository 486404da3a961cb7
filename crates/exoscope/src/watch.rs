use std::ffi::OsStr;
use std::time::{Duration, Instant};

use exoscope_detect::{CheckOptions, Event, Watcher};
use exoscope_hooks::Happenings;
use exoscope_linux::GuestText;
use exoscope_memory::Source;

use crate::armed::{Armed, Start};
use crate::error::Problem;
use crate::{BreakpointOptions, Profile, Result, Setup, breakpoints, guest};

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
    /// With this, breakpoints catch every exec, exit and module load, however brief.
    pub exact: Option<BreakpointOptions>,
    /// A description of its kernel, for the checks that need more than can be inferred.
    pub profile: Option<Profile>,
}

impl Default for WatchOptions {
    fn default() -> Self {
        Self {
            interval: Duration::from_millis(50),
            boot_timeout: Duration::from_secs(60),
            checks: CheckOptions::default(),
            exact: None,
            profile: None,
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
    armed: Option<Armed>,
    happenings: Option<Happenings>,
}

impl Watch {
    /// Opens a target. Its guest need not have booted yet.
    pub fn open(target: impl AsRef<OsStr>, options: &WatchOptions) -> Result<Self> {
        let Some(exact) = &options.exact else {
            let (mut opened, name) = guest::open(target.as_ref())?;
            opened.find_writer();
            return Ok(Self::new(opened.source, name, options));
        };
        let happenings = Happenings::default();
        let feeder = happenings.clone();
        let start = Box::new(move |subject, options: &_| feeder.catch(subject, options));
        Ok(Self {
            happenings: Some(happenings),
            ..Self::with_breakpoints(target.as_ref(), options, exact, start)?
        })
    }

    /// One that has `start` set breakpoints in each boot.
    pub(crate) fn with_breakpoints(
        target: &OsStr,
        options: &WatchOptions,
        breakpoints: &BreakpointOptions,
        start: Start,
    ) -> Result<Self> {
        let (source, _, name) = breakpoints::open(target, breakpoints)?;
        let (mut options, mut breakpoints) = (options.clone(), breakpoints.clone());
        options.profile = options.profile.or(breakpoints.profile);
        breakpoints.profile = options.profile.clone();
        Ok(Self {
            armed: Some(Armed::new(target.into(), breakpoints, start)),
            ..Self::new(source, name, &options)
        })
    }

    fn new(source: Source, target: GuestText, options: &WatchOptions) -> Self {
        let interval = options.interval.min(LONGEST_INTERVAL);
        let mut watcher =
            Watcher::new(source, interval, options.boot_timeout, options.checks.clone());
        watcher.profile = options.profile.clone();
        Self { target, watcher, interval, due: Instant::now(), armed: None, happenings: None }
    }

    /// How its breakpoints are set, while it has any.
    pub fn setup(&self) -> Option<&Setup> {
        self.armed.as_ref()?.setup()
    }

    /// Removes its breakpoints, and returns what they have caught since the last sweep. Dropping it
    /// removes them too, but cannot say if that failed.
    pub fn remove_breakpoints(&mut self) -> Result<Vec<Event>> {
        let Some(mut armed) = self.armed.take() else { return Ok(Vec::new()) };
        armed.stop()?;
        if self.happenings.take().is_none() {
            return Ok(Vec::new());
        }
        let mut events = self.sweep()?;
        // This one finds that the last module is gone again.
        self.watcher.set_feed(None);
        events.extend(self.sweep()?);
        Ok(events)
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
        if let Some(armed) = &mut self.armed {
            armed.follow(self.watcher.source(), &mut events).inspect_err(|_| self.watcher.end())?;
            let feed = self.happenings.clone().filter(|_| armed.setup().is_some());
            self.watcher.set_feed(feed.map(|happenings| Box::new(move || happenings.take()) as _));
        }
        Ok(events)
    }
}
