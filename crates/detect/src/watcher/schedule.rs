//! Runs each check when it is due, at moments that a guest cannot predict.

use std::time::{Duration, Instant};

use exoscope_linux::{Kernel, LookError, Reference};
use exoscope_memory::Source;

use crate::checks::{Pace, Purpose, Setup, around};
use crate::ledger::Moment;
use crate::panel::Panel;
use crate::{CheckOptions, Event};

/// On average a check runs once in this many sweeps, or once in this time if that is sooner. With
/// its scatter and its confirmation, that reports a change within two seconds.
const SWEEPS_PER_RUN: u32 = 31;
const LONGEST_PERIOD: Duration = Duration::from_millis(1550);

pub(super) struct Schedule {
    period: Duration,
    panel: Panel,
    /// Each check that is not skipped, and whether it can wait for the next round.
    entries: Vec<(usize, bool)>,
    /// Checks that run together find each other's reads in the processor's cache.
    next_round: Option<Instant>,
}

impl Schedule {
    /// Takes the checks' baselines.
    pub fn start(
        source: &Source,
        kernel: &Kernel,
        interval: Duration,
        options: &CheckOptions,
        reference: Option<Reference>,
    ) -> Result<Self, LookError> {
        let period = interval.saturating_mul(SWEEPS_PER_RUN).min(LONGEST_PERIOD);
        let setup =
            Setup { purpose: Purpose::Watch(period), reference, may_pause: options.may_pause };
        let mut panel = Panel::new(options, &setup);
        panel.take_baseline(source, kernel)?;
        Ok(Self {
            period,
            entries: (0..panel.len()).map(|seat| (seat, false)).collect(),
            panel,
            next_round: None,
        })
    }

    pub fn run_due(
        &mut self,
        source: &Source,
        kernel: &Kernel,
        moment: Moment,
        events: &mut Vec<Event>,
    ) -> Result<(), LookError> {
        let (is_first, is_round) = (self.next_round.is_none(), self.next_round <= Some(moment.now));
        if is_round {
            self.next_round = Some(moment.now + around(self.period));
        }
        let (panel, mut skipped) = (&mut self.panel, Vec::new());
        for (seat, can_wait) in
            self.entries.iter_mut().filter(|(_, can_wait)| is_round || !can_wait)
        {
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
            *can_wait = panel.pace(*seat) == Pace::Periodic
                && !panel.ledger(*seat).is_in_doubt()
                && !panel.awaits_damage(*seat);
        }
        self.entries.retain(|(seat, _)| !skipped.contains(seat));
        panel.release_folds(Some(moment.now), events);
        Ok(())
    }

    pub fn close(self, events: &mut Vec<Event>) {
        self.panel.close(events);
    }
}
