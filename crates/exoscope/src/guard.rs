use std::ffi::OsStr;
use std::time::Duration;

use exoscope_scan::{Desk, Notice};

use crate::{BreakpointOptions, Counts, Event, Policy, Result, Scanner, Setup, Unscanned, Watch};

/// How long a finding waits for its reader.
const POLL: Duration = Duration::from_millis(100);

/// How to guard. Start from the default and change fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct GuardOptions {
    /// What is scanned, and what is refused.
    pub policy: Policy,
    /// How the breakpoints are set.
    pub breakpoints: BreakpointOptions,
}

/// Something that a guard saw.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GuardEvent {
    /// A file matches, as [`Event::Finding`]. Or the guest has booted, stopped or gone, or there is a
    /// warning. Files are guarded from [`Event::Attached`] on.
    Guest(Event),
    /// A file has got no verdict.
    Unscanned(Unscanned),
    /// This many findings and such files came here, while too many were waiting to be taken.
    Dropped(u64),
}

/// Scans a guest's files as they are used, through all its boots. The guest does not wait for the reader.
///
/// ```no_run
/// use exoscope::{Event, Guard, GuardEvent, GuardOptions, Scanner, ScannerOptions};
///
/// let mut engines = ScannerOptions::default();
/// engines.yara = vec!["rules.yar".into()];
/// let mut options = GuardOptions::default();
/// options.policy.deny = true;
/// let mut guard = Guard::open("web-1", &Scanner::new(&engines)?, &options)?;
/// while let Some(wait) = guard.until_next_poll() {
///     std::thread::sleep(wait);
///     for event in guard.poll()? {
///         if let GuardEvent::Guest(Event::Finding(finding)) = event {
///             println!("{}", finding.summary);
///         }
///     }
/// }
/// # Ok::<(), exoscope::Error>(())
/// ```
///
/// However it ends, the guest runs on unguarded, and each thread that was waiting gets its file.
pub struct Guard {
    watch: Watch,
    desk: Desk,
}

impl Guard {
    /// Opens a running guest. The breakpoints are set by the first poll that finds its kernel.
    pub fn open(
        target: impl AsRef<OsStr>,
        scanner: &Scanner,
        options: &GuardOptions,
    ) -> Result<Self> {
        let desk = Desk::default();
        let (own, scanner, policy) = (desk.clone(), scanner.0.clone(), options.policy.clone());
        let start =
            Box::new(move |subject, options: &_| own.guard(subject, options, (&scanner, &policy)));
        let watch = Watch::of_boots(target.as_ref(), &options.breakpoints, start);
        Ok(Self { watch: watch.map_err(crate::Error::of_guard)?, desk })
    }

    /// The hypervisor's name for the guest.
    pub fn name(&self) -> &str {
        self.watch.name()
    }

    /// The guest's UUID, if it has one.
    pub fn uuid(&self) -> Option<&str> {
        self.watch.uuid()
    }

    /// How the breakpoints are set, while there are any.
    pub fn setup(&self) -> Option<&Setup> {
        self.watch.setup()
    }

    /// What it has done so far.
    pub fn counts(&self) -> Counts {
        self.desk.counts()
    }

    /// How long to wait before the next poll, or `None` after an error or [`Event::Detached`].
    pub fn until_next_poll(&self) -> Option<Duration> {
        self.watch.until_next_sweep().map(|wait| wait.min(POLL))
    }

    /// The next things that have happened. After an error, [`Self::stop`] gives the last.
    pub fn poll(&mut self) -> Result<Vec<GuardEvent>> {
        let news = self.watch.news_of_boots().map_err(crate::Error::of_guard)?;
        // Findings come after the start of their boot, and before its end.
        let has_begun = news.iter().any(|event| matches!(event, Event::Attached { .. }));
        let mut events = if has_begun { Vec::new() } else { self.take() };
        events.extend(news.into_iter().map(GuardEvent::Guest));
        Ok(events)
    }

    /// Removes the breakpoints, and returns the last events. A scan that is under way gives no verdict.
    pub fn stop(&mut self) -> Result<Vec<GuardEvent>> {
        self.watch.remove_breakpoints().map_err(crate::Error::of_guard)?;
        Ok(self.take())
    }

    fn take(&self) -> Vec<GuardEvent> {
        let event = |notice| match notice {
            Notice::Finding(finding) => GuardEvent::Guest(Event::Finding(finding)),
            Notice::Unscanned(unscanned) => GuardEvent::Unscanned(unscanned),
            Notice::Dropped(count) => GuardEvent::Dropped(count),
        };
        self.desk.take().into_iter().map(event).collect()
    }
}
