//! Watches every guest of a host, within a budget, and delivers what it finds.
//!
//! The [`Service`] keeps the rights that opening a guest takes, and parses none of its memory. For each
//! guest, a thread lends the source to a [worker](work): a process that has no rights at all.
//!
//! This crate knows no kernel's layout and no terminal. It is internal to exoscope, and its interface
//! may change in any release.

mod board;
mod budget;
pub mod config;
mod control;
mod exporter;
mod guest;
mod hub;
mod journal;
mod keeper;
mod metrics;
mod outlets;
mod pacer;
mod protocol;
mod record;
mod roll;
mod sinks;
pub mod status;
mod supervisor;
mod tempo;
mod worker;

use std::fmt::Display;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use control::Line;
pub use hub::Console;
pub use journal::{Query, history};
pub use record::{Class, Level, Record, json_line, tame};
pub use sinks::test_sinks;
pub use supervisor::Service;
pub use worker::{WORKER_ARGUMENT, Worded, work};

/// A failure, and the next step.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Error {
    /// What went wrong.
    pub message: String,
    /// What to do about it.
    pub hint: String,
}

impl Error {
    fn new(message: impl Display, hint: impl Display) -> Self {
        Self { message: message.to_string(), hint: hint.to_string() }
    }
}

impl From<exoscope::Error> for Error {
    fn from(error: exoscope::Error) -> Self {
        Self::new(error.cause(), error.hint())
    }
}

/// A thread that has panicked must not take the others with it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn spawn(name: &str, job: impl FnOnce() + Send + 'static) -> Result<(), Error> {
    let thread = std::thread::Builder::new().name(name.into()).spawn(job);
    thread.map(drop).map_err(|error| {
        Error::new(format!("cannot start a thread: {error}"), "raise the service's limit of tasks")
    })
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
