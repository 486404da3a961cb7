//! Keeps breakpoints in each boot of a guest, and reports nothing but those boots.

use std::ffi::OsStr;
use std::time::Duration;

use crate::armed::Start;
use crate::{BreakpointOptions, CheckName, Event, Result, Watch, WatchOptions};

/// How often the guest is asked whether it is still in the same boot.
const SWEEP: Duration = Duration::from_millis(250);

impl Watch {
    /// One that runs no check.
    pub(crate) fn of_boots(
        target: &OsStr,
        breakpoints: &BreakpointOptions,
        start: Start,
    ) -> Result<Self> {
        let mut options = WatchOptions { interval: SWEEP, ..WatchOptions::default() };
        options.checks.skip = CheckName::ALL.into();
        Self::with_breakpoints(target, &options, breakpoints, start)
    }

    /// Sweeps if that is due, and returns what has become of the guest as a whole.
    pub(crate) fn news_of_boots(&mut self) -> Result<Vec<Event>> {
        let is_due = self.until_next_sweep() == Some(Duration::ZERO);
        let mut news = if is_due { self.sweep()? } else { Vec::new() };
        news.retain(|event| {
            !matches!(
                event,
                Event::ProcessStart { .. }
                    | Event::ProcessExit(_)
                    | Event::ModuleLoad(_)
                    | Event::ModuleUnload(_)
            )
        });
        Ok(news)
    }
}
