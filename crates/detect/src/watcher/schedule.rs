//! Runs each check when it is due, at moments that a guest cannot predict.

use std::time::{Duration, Instant};

use exoscope_linux::{Kernel, LookError};
use exoscope_memory::Source;

use crate::Event;
use crate::checks::{self, Runner};
use crate::ledger::{Ledger, Moment};

/// On average a check runs once in this many sweeps, or once in this time if that is sooner.
const SWEEPS_PER_RUN: u32 = 16;
const LONGEST_PERIOD: Duration = Duration::from_millis(800);

pub(super) struct Schedule {
    period: Duration,
    entries: Vec<Entry>,
}

struct Entry {
    runner: Runner,
    ledger: Ledger,
    /// Nothing until its first run.
    due: Option<Instant>,
    is_skipped: bool,
}

impl Schedule {
    pub fn new(interval: Duration) -> Self {
        let entry = |runner: Runner| Entry {
            ledger: Ledger::new(runner.name),
            runner,
            due: None,
            is_skipped: false,
        };
        Self {
            period: interval.saturating_mul(SWEEPS_PER_RUN).min(LONGEST_PERIOD),
            entries: checks::all().into_iter().map(entry).collect(),
        }
    }

    pub fn run_due(
        &mut self,
        source: &Source,
        kernel: &Kernel,
        moment: Moment,
        events: &mut Vec<Event>,
    ) -> Result<(), LookError> {
        for entry in self
            .entries
            .iter_mut()
            .filter(|entry| !entry.is_skipped && entry.due <= Some(moment.now))
        {
            let name = entry.runner.name;
            match entry.runner.observe(source, kernel)? {
                Ok(observation) => {
                    if entry.due.is_none() {
                        events.extend(
                            observation
                                .limits
                                .iter()
                                .map(|limit| Event::Warning(format!("{name}: {limit}"))),
                        );
                    }
                    entry.ledger.record(observation, moment, events);
                }
                Err(missing) => {
                    events.push(Event::Warning(format!("{name} is skipped: {missing}")));
                    entry.is_skipped = true;
                }
            }
            let wait = if entry.ledger.is_in_doubt() {
                Duration::ZERO
            } else {
                self.period.mul_f64(0.5 + fastrand::f64())
            };
            entry.due = Some(moment.now + wait);
        }
        Ok(())
    }

    pub fn close(self, events: &mut Vec<Event>) {
        self.entries.into_iter().for_each(|entry| entry.ledger.close(events));
    }
}
