//! Runs each check when it is due, at moments that a guest cannot predict.

use std::time::{Duration, Instant};

use exoscope_linux::{Kernel, LookError, Reference};
use exoscope_memory::Source;

use crate::archive::Notebook;
use crate::checks::{Pace, Purpose, Setup, Turn};
use crate::ledger::Moment;
use crate::panel::Panel;
use crate::{CheckName, CheckOptions, Event};

const SWEEPS_PER_RUN: u32 = 31;
/// With a check's scatter and its confirmation, this reports a change within two seconds.
const LONGEST_PERIOD: Duration = Duration::from_millis(1550);

/// The mean time between the runs of a check at this interval, unless the watcher is told otherwise.
pub fn usual_period(interval: Duration) -> Duration {
    interval.saturating_mul(SWEEPS_PER_RUN).min(LONGEST_PERIOD)
}

pub(super) struct Schedule {
    panel: Panel,
    /// Each check that is not skipped.
    entries: Vec<Entry>,
}

struct Entry {
    seat: usize,
    period: Duration,
    /// Nothing until its first look.
    turn: Option<Turn>,
    can_wait: bool,
}

/// How far the checks have come.
pub struct Progress {
    /// For each check, the time since which it has covered all its ground.
    pub covered: Vec<(CheckName, Instant)>,
    /// Whether something awaits further looks, which should come soon.
    pub is_in_doubt: bool,
    /// When the next check is due.
    pub next_due: Option<Instant>,
}

impl Schedule {
    /// Takes the checks' baselines.
    pub fn start(
        source: &Source,
        kernel: &Kernel,
        interval: Duration,
        options: &CheckOptions,
        reference: Option<Reference>,
        notebook: Option<Notebook>,
    ) -> Result<Self, LookError> {
        let period = usual_period(interval);
        let setup = Setup {
            purpose: Purpose::Watch(period),
            reference,
            may_pause: options.may_pause,
            notebook,
        };
        let mut panel = Panel::new(options, &setup);
        panel.take_baseline(source, kernel)?;
        let entry = |seat| Entry { seat, period, turn: None, can_wait: false };
        Ok(Self { entries: (0..panel.len()).map(entry).collect(), panel })
    }

    pub fn set_periods(&mut self, period: impl Fn(CheckName) -> Duration) {
        for entry in &mut self.entries {
            entry.period = period(self.panel.name(entry.seat));
            self.panel.set_period(entry.seat, entry.period);
        }
    }

    pub fn progress(&self) -> Progress {
        let (panel, entries) = (&self.panel, || self.entries.iter());
        let covered = |entry: &Entry| {
            let since = panel.oldest_sight(entry.seat).or(entry.turn.map(|turn| turn.after));
            Some((panel.name(entry.seat), since?))
        };
        let is_in_doubt = |&Entry { seat, turn, .. }: &Entry| {
            turn.is_none() || panel.pace(seat) == Pace::Undecided || panel.awaits_looks(seat)
        };
        let waiting = entries().filter(|entry| entry.can_wait);
        Progress {
            covered: entries().filter_map(covered).collect(),
            is_in_doubt: entries().any(is_in_doubt),
            next_due: waiting.filter_map(|entry| Some(entry.turn?.due(entry.period))).min(),
        }
    }

    pub fn save(&self, ticks: u64) {
        self.panel.save(ticks);
    }

    pub fn run_due(
        &mut self,
        source: &Source,
        kernel: &Kernel,
        moment: Moment,
        events: &mut Vec<Event>,
    ) -> Result<(), LookError> {
        // Checks that run together stay together, and find each other's reads in the processor's cache.
        let next = Turn::next(moment.now);
        let (panel, mut skipped) = (&mut self.panel, Vec::new());
        for Entry { seat, period, turn, can_wait } in &mut self.entries {
            let is_first = turn.is_none();
            if turn.is_none_or(|turn| turn.due(*period) <= moment.now) {
                *turn = Some(next);
            } else if *can_wait {
                continue;
            }
            let name = panel.name(*seat);
            match panel.look(*seat, source, kernel, moment, events)? {
                Ok(shortfall) if is_first => {
                    events.extend(
                        shortfall
                            .limits
                            .iter()
                            .map(|limit| Event::Warning(format!("{name}: {limit}"))),
                    );
                }
                Ok(_) => {}
                Err(missing) => {
                    events.push(Event::Warning(format!("{name} is skipped: {missing}")));
                    skipped.push(*seat);
                }
            }
            *can_wait = panel.pace(*seat) == Pace::Periodic && !panel.awaits_looks(*seat);
        }
        self.entries.retain(|entry| !skipped.contains(&entry.seat));
        panel.release_folds(Some(moment.now), events);
        Ok(())
    }

    pub fn close(self, events: &mut Vec<Event>) {
        self.panel.close(events);
    }
}
