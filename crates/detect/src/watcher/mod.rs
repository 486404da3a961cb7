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

use std::time::Duration;

use exoscope_linux::{AttachError, Kernel, LookError, Missing, Unreadable, WrongKernel};
use exoscope_memory::{Run, Source, SourceLost};

use self::away::{Away, Return, SHUT_DOWN};
pub use self::exact::Feed;
use self::session::Session;
use self::waiting::Waiting;
use crate::{CheckOptions, Event};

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
        Self { source, interval, options, feed: None, has_attached: false, state, shelved: None }
    }

    /// Has execs, exits and module loads come from breakpoints, for as long as there is a feed.
    pub fn set_feed(&mut self, feed: Option<Feed>) {
        self.feed = feed;
    }

    /// What it reads now.
    pub fn source(&self) -> &Source {
        &self.source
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
                if let Some(kernel) = waiting.poll(&self.source, events)? {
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
        kernel: Kernel,
        events: &mut Vec<Event>,
    ) -> Result<Box<Session>, Interruption> {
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
