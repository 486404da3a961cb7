//! Keeps breakpoints in whichever boot a watcher follows.

use std::ffi::OsString;
use std::time::{Duration, Instant};

use exoscope_detect::Event;
use exoscope_hooks::{Fault, Session, Subject};
use exoscope_linux::{GuestText, LookError};
use exoscope_memory::{Run, Source};

use crate::error::untraceable;
use crate::{BreakpointOptions, Result, Setup, breakpoints};

/// A guest that was about to be saved, and still runs after this long, is staying.
const RETRY_AFTER: Duration = Duration::from_secs(5);

pub(crate) type Start =
    Box<dyn Fn(Subject, &BreakpointOptions) -> std::result::Result<Box<dyn Session>, Fault> + Send>;

pub(crate) struct Armed {
    target: OsString,
    options: BreakpointOptions,
    start: Start,
    session: Option<Box<dyn Session>>,
    has_started: bool,
    /// When the breakpoints ended, if the watcher has not seen the boot end too.
    lost_at: Option<Instant>,
}

impl Armed {
    pub fn new(target: OsString, options: BreakpointOptions, start: Start) -> Self {
        Self { target, options, start, session: None, has_started: false, lost_at: None }
    }

    pub fn setup(&self) -> Option<&Setup> {
        self.session.as_ref().map(|session| session.setup())
    }

    /// Acts on a sweep's events, and adds warnings to them.
    pub fn follow(&mut self, source: &Source, events: &mut Vec<Event>) -> Result<()> {
        let is_back = self.lost_at.is_some_and(|then| {
            then.elapsed() >= RETRY_AFTER && source.run().is_none_or(Run::is_moving)
        });
        let mut is_due = is_back;
        for event in events.iter() {
            match event {
                Event::Attached { .. } | Event::Restored => is_due = true,
                Event::Rebooted | Event::Saved | Event::Crashed | Event::Detached { .. } => {
                    (is_due, self.lost_at, self.session) = (false, None, None);
                }
                _ => {}
            }
        }
        if is_due {
            (self.lost_at, self.session) = (None, None);
            let (subject, _) = breakpoints::subject(
                source.target.as_ref().unwrap_or(&self.target),
                &self.options,
            )?;
            match (self.start)(subject, &self.options) {
                Ok(session) => self.session = Some(session),
                Err(Fault::Leaving) if self.has_started => {
                    self.lost_at = Some(Instant::now());
                    return Ok(());
                }
                Err(fault) => return Err(self.error(fault)),
            }
            self.has_started = true;
            events.extend(is_back.then(|| Event::Warning("the breakpoints are back".into())));
        }
        events
            .extend(self.session.iter().flat_map(|session| session.warnings()).map(Event::Warning));
        let Some(mut ended) = self.session.take_if(|session| session.has_ended()) else {
            return Ok(());
        };
        match ended.stop() {
            Err(Fault::Leaving) => events.push(Event::Warning(
                "the breakpoints are removed: the guest is being saved, moved or restarted".into(),
            )),
            Err(Fault::Look(LookError::Replaced | LookError::Lost(_))) | Ok(()) => {}
            // QEMU closes its stub before it is gone.
            Err(_) if source.run().is_none() && has_gone(source) => {}
            Err(fault) => return Err(self.error(fault)),
        }
        self.lost_at = Some(Instant::now());
        Ok(())
    }

    /// Removes the breakpoints, and fails unless the guest is rid of them.
    pub fn stop(&mut self) -> Result<()> {
        match self.session.take().map(|mut session| session.stop()) {
            Some(Err(fault @ Fault::Refused(_))) => Err(self.error(fault)),
            _ => Ok(()),
        }
    }

    fn error(&self, fault: Fault) -> crate::Error {
        untraceable(fault, &GuestText::from(self.target.as_encoded_bytes()))
    }
}

fn has_gone(source: &Source) -> bool {
    const TRIES: u32 = 20;
    const BETWEEN_TRIES: Duration = Duration::from_millis(50);
    (0..TRIES).any(|_| {
        std::thread::sleep(BETWEEN_TRIES);
        source.check_presence().is_err()
    })
}
