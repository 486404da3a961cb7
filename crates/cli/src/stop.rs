//! Ends the commands that run until they are stopped.

use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;
use std::{process, thread};

use nix::sys::signal::{SigSet, Signal};

use crate::failure::Failure;

/// What a shell reports for a program that Ctrl-C ended.
const INTERRUPTED: i32 = 130;

/// Tells every watch and trace to end.
pub struct Stop {
    is_set: Mutex<bool>,
    changed: Condvar,
}

pub static STOP: Stop = Stop { is_set: Mutex::new(false), changed: Condvar::new() };

impl Stop {
    /// Says whether it was set already.
    pub fn set(&self) -> bool {
        let was_set = std::mem::replace(
            &mut *self.is_set.lock().unwrap_or_else(PoisonError::into_inner),
            true,
        );
        self.changed.notify_all();
        was_set
    }

    /// Waits, and says whether it was set meanwhile.
    pub fn wait(&self, time: Duration) -> bool {
        let is_set = self.is_set.lock().unwrap_or_else(PoisonError::into_inner);
        *self
            .changed
            .wait_timeout_while(is_set, time, |is_set| !*is_set)
            .unwrap_or_else(PoisonError::into_inner)
            .0
    }
}

pub fn on_signal() -> Result<(), Failure> {
    // A second signal ends the program even if its output is blocked.
    let on_signal = || {
        if STOP.set() {
            process::exit(INTERRUPTED);
        }
    };
    ctrlc::set_handler(on_signal)
        .map_err(|error| Failure::new(format!("cannot catch signals: {error}"), "try again"))
}

pub fn after(duration: Option<Duration>) {
    if let Some(duration) = duration {
        thread::spawn(move || STOP.wait(duration) || STOP.set());
    }
}

/// Ctrl-Z would stall the guest at its next hit. This must come before the first thread.
pub fn refuse_suspension() {
    let _ = SigSet::from_iter([Signal::SIGTSTP, Signal::SIGTTOU]).thread_block();
}

/// SIGHUP, for a command that takes it as an order and not as its end.
pub struct HangUps(SigSet);

impl HangUps {
    /// This must come before the first thread.
    pub fn catch() -> Self {
        let signals = SigSet::from(Signal::SIGHUP);
        let _ = signals.thread_block();
        Self(signals)
    }

    pub fn on_each(self, job: impl Fn() + Send + 'static) {
        thread::spawn(move || {
            while self.0.wait().is_ok() {
                job();
            }
        });
    }
}
