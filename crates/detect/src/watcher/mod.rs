//! Follows one guest through its boots, a sweep at a time. The caller keeps the time.

mod lull;
mod modules;
mod processes;
mod pulse;
mod schedule;
mod session;
mod waiting;

use std::time::Duration;

use exoscope_linux::{AttachError, LookError, Missing, Unreadable};
use exoscope_memory::{Source, SourceLost};

use self::session::Session;
use self::waiting::Waiting;
use crate::Event;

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
}

/// What ends a session.
enum Interruption {
    Rebooted,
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
    state: State,
}

enum State {
    Waiting(Waiting),
    Watching(Box<Session>),
    Ended,
}

impl Watcher {
    /// A watcher that will be swept every `interval`, and gives a guest `patience` to boot.
    pub fn new(source: Source, interval: Duration, patience: Duration) -> Self {
        Self { source, interval, state: State::Waiting(Waiting::first(patience)) }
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
            (Interruption::Lost(lost), _) => events.push(Event::Detached { reason: lost.0 }),
            (Interruption::Failed(error), _) => return Err(error),
        }
        Ok(())
    }

    fn advance(&mut self, events: &mut Vec<Event>) -> Result<(), Interruption> {
        match &mut self.state {
            State::Waiting(waiting) => {
                if let Some(kernel) = waiting.poll(&self.source, events)? {
                    self.state = State::Watching(Box::new(Session::start(
                        &self.source,
                        kernel,
                        self.interval,
                        events,
                    )?));
                }
                Ok(())
            }
            State::Watching(session) => session.sweep(&self.source, events),
            State::Ended => Ok(()),
        }
    }
}
