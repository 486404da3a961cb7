//! Follows one guest through its boots, a sweep at a time. The caller keeps the time.

mod away;
mod exact;
mod lull;
mod modules;
mod processes;
mod pulse;
mod schedule;
mod session;
mod waiting;

use std::sync::Arc;
use std::time::Duration;

use exoscope_linux::{
    AttachError, Kernel, LookError, Missing, Process, Profile, Unreadable, WrongKernel,
    WrongProfile,
};
use exoscope_memory::{Run, Source, SourceLost};

use self::away::{Away, Return, SHUT_DOWN};
pub use self::exact::Feed;
pub use self::schedule::{Progress, usual_period};
use self::session::Session;
use self::waiting::Waiting;
use crate::{Archive, CheckName, CheckOptions, Event};

/// Why a guest cannot be watched.
#[derive(Debug, thiserror::Error)]
pub enum WatchError {
    /// No kernel was found, in an image or in the time allowed.
    #[error(transparent)]
    Attach(AttachError),
    /// The kernel does not say enough of itself.
    #[error(transparent)]
    Unreadable(Unreadable),
    /// The image lacks this many bytes of the guest's RAM.
    #[error("it is cut off")]
    CutOff(u64),
    /// The kernel's file is another kernel's.
    #[error(transparent)]
    WrongKernel(WrongKernel),
    /// So is the profile.
    #[error(transparent)]
    WrongProfile(WrongProfile),
}

/// What ends a session.
enum Interruption {
    Rebooted,
    /// The machine has stopped for good, but still exists.
    Ended,
    Lost(SourceLost),
    Failed(WatchError),
}

impl From<LookError> for Interruption {
    fn from(error: LookError) -> Self {
        match error {
            LookError::Replaced => Self::Rebooted,
            LookError::Lost(lost) => Self::Lost(lost),
        }
    }
}

impl From<Missing> for Interruption {
    fn from(missing: Missing) -> Self {
        Self::Failed(WatchError::Unreadable(missing.into()))
    }
}

/// Watches one guest.
pub struct Watcher {
    source: Source,
    interval: Duration,
    options: CheckOptions,
    feed: Option<Feed>,
    /// Where its baselines are kept, if not in its own memory.
    pub archive: Option<Arc<dyn Archive>>,
    /// Whether it may search all RAM for a kernel.
    pub may_scan: bool,
    /// What describes its kernel, in each boot that it fits.
    pub profile: Option<Profile>,
    has_attached: bool,
    state: State,
    /// The boot whose machine has ended, until it is known whether it goes on.
    shelved: Option<Box<Session>>,
}

enum State {
    Waiting(Waiting),
    Watching(Box<Session>),
    Away(Away),
    Ended,
}

impl Watcher {
    /// A watcher that will be swept every `interval`, and gives a guest `patience` to boot.
    pub fn new(
        source: Source,
        interval: Duration,
        patience: Duration,
        options: CheckOptions,
    ) -> Self {
        let state = State::Waiting(Waiting::first(patience));
        Self {
            source,
            interval,
            options,
            feed: None,
            archive: None,
            may_scan: true,
            profile: None,
            has_attached: false,
            state,
            shelved: None,
        }
    }

    /// Has execs, exits and module loads come from breakpoints, for as long as there is a feed.
    pub fn set_feed(&mut self, feed: Option<Feed>) {
        self.feed = feed;
    }

    /// What it reads now.
    pub fn source(&self) -> &Source {
        &self.source
    }

    /// Goes on with the same machine, opened anew.
    pub fn replace_source(&mut self, source: Source) {
        self.source = source;
        if let State::Watching(session) = &mut self.state {
            session.refit(&self.source);
        }
    }

    /// Whether memory has been plugged in or out since this was last asked.
    pub fn take_resized(&mut self) -> bool {
        let State::Watching(session) = &mut self.state else { return false };
        std::mem::take(&mut session.is_resized)
    }

    /// Sets the time between the runs of each check, for this boot.
    pub fn set_periods(&mut self, period: impl Fn(CheckName) -> Duration) {
        if let State::Watching(session) = &mut self.state {
            session.schedule.set_periods(period);
        }
    }

    /// How far the checks have come, unless it waits for a kernel or a machine.
    pub fn progress(&self) -> Option<Progress> {
        self.session().map(|session| session.schedule.progress())
    }

    /// Whether its machine has ended, and it waits for the next.
    pub fn is_away(&self) -> bool {
        matches!(self.state, State::Away(_))
    }

    /// How many processes it knows of.
    pub fn process_count(&self) -> usize {
        self.session().map_or(0, Session::process_count)
    }

    /// The newest of those as they are now, by pid.
    pub fn processes(&self, limit: usize) -> Vec<Process> {
        self.session().map(|session| session.processes(&self.source, limit)).unwrap_or_default()
    }

    /// Brings its archive up to date.
    pub fn save(&self) {
        self.session().inspect(|session| session.save());
    }

    fn session(&self) -> Option<&Session> {
        if let State::Watching(session) = &self.state { Some(session) } else { None }
    }

    /// Gives no more events.
    pub fn end(&mut self) {
        self.state = State::Ended;
    }

    /// Whether the last event has been given.
    pub fn has_ended(&self) -> bool {
        matches!(self.state, State::Ended)
    }

    /// Looks at the guest once, and adds what has happened to `events`. An error ends the watch.
    pub fn sweep(&mut self, events: &mut Vec<Event>) -> Result<(), WatchError> {
        let Err(interruption) = self.advance(events) else { return Ok(()) };
        match (interruption, std::mem::replace(&mut self.state, State::Ended)) {
            (Interruption::Rebooted, State::Watching(session)) => {
                events.push(Event::Rebooted);
                session.close(events);
                self.state = State::Waiting(Waiting::after_reboot());
            }
            (Interruption::Rebooted, waiting) => self.state = waiting,
            (Interruption::Failed(error), _) => return Err(error),
            (Interruption::Lost(lost), State::Away(_)) => {
                events.push(Event::Detached { reason: lost.0 })
            }
            (Interruption::Lost(lost), state) => self.leave(state, lost.0, events),
            (Interruption::Ended, state) => self.leave(state, SHUT_DOWN.into(), events),
        }
        Ok(())
    }

    fn advance(&mut self, events: &mut Vec<Event>) -> Result<(), Interruption> {
        match &mut self.state {
            State::Waiting(waiting) => {
                if let Some(kernel) =
                    waiting.poll(&self.source, self.may_scan, self.profile.as_ref(), events)?
                {
                    self.state = State::Watching(self.take_up(kernel, events)?);
                }
            }
            State::Watching(session) => session.sweep(&self.source, self.feed.as_ref(), events)?,
            State::Away(away) => {
                let Some(place) = away.poll(&self.source).map_err(Interruption::Lost)? else {
                    return Ok(());
                };
                if away.ending != Run::Suspended {
                    self.close_shelved(events);
                }
                if let Return::NewMachine(source) = place {
                    self.source = *source;
                }
                self.state = State::Waiting(Waiting::after_reboot());
            }
            State::Ended => {}
        }
        Ok(())
    }

    /// Reports the end of the guest's machine, and waits for another if one may come.
    fn leave(&mut self, state: State, reason: String, events: &mut Vec<Event>) {
        let Some(away) = Away::new(&self.source) else {
            return events.push(Event::Detached { reason });
        };
        if let State::Watching(session) = state {
            self.shelved = Some(session);
        }
        let has_panicked = self.shelved.as_ref().is_some_and(|session| session.has_panicked);
        match away.ending {
            Run::Suspended => events.push(Event::Saved),
            Run::Crashed => events.push(Event::Crashed),
            Run::Rebooting if has_panicked => events.push(Event::Crashed),
            Run::Rebooting => self.close_shelved(events),
            _ => {}
        }
        self.state = State::Away(away);
    }

    /// Goes on with the boot that was saved if this kernel is that one, and otherwise starts afresh.
    fn take_up(
        &mut self,
        mut kernel: Kernel,
        events: &mut Vec<Event>,
    ) -> Result<Box<Session>, Interruption> {
        if let Some(archive) = &self.archive {
            kernel.share(&|bytes| archive.share(bytes));
        }
        let source = &self.source;
        if let Some(session) =
            self.shelved.take_if(|session| session.is_continued_by(source, &kernel))
        {
            events.push(Event::Restored);
            return Ok(session.resume(kernel));
        }
        self.close_shelved(events);
        let session = Session::start(
            &self.source,
            kernel,
            self.interval,
            &self.options,
            self.archive.clone(),
            !self.has_attached,
            events,
        )?;
        self.has_attached = true;
        Ok(Box::new(session))
    }

    fn close_shelved(&mut self, events: &mut Vec<Event>) {
        if let Some(session) = self.shelved.take() {
            events.push(Event::Rebooted);
            session.close(events);
        }
    }
}
