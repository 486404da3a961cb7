//! Read-only data that has changed, and read-only pages that are writable or lead elsewhere.

mod contents;
mod rights;

use std::time::{Duration, Instant};

use exoscope_linux::{Look, Reference, Unreadable};

use self::contents::DataJudge;
use super::patrol::Patrol;
use super::{Check, Observation, Pace, Purpose, Setup, Turn};

pub(super) struct KernelRodata {
    patrol: Patrol<()>,
    reference: Option<Reference>,
    rights_turn: Option<Turn>,
}

impl KernelRodata {
    pub fn new(setup: &Setup) -> Self {
        Self { patrol: Patrol::new(setup), reference: setup.reference.clone(), rights_turn: None }
    }
}

impl Check for KernelRodata {
    fn take_baseline(&mut self, look: &Look<'_>) {
        self.patrol.take_baseline(&DataJudge::new(look, self.reference.as_ref()));
    }

    fn run(&mut self, look: &Look<'_>) -> Result<Observation, Unreadable> {
        let mut observation = self.patrol.run(&DataJudge::new(look, self.reference.as_ref()))?;
        let now = Instant::now();
        if self
            .rights_turn
            .zip(self.patrol.period())
            .is_none_or(|(turn, period)| now >= turn.due(period))
        {
            let suspects = rights::suspects(look)?;
            self.rights_turn = suspects.is_empty().then(|| Turn::next(now));
            observation.suspects.extend(suspects);
            let is_unprotected = self.patrol.purpose != Purpose::Probe && !look.protects_pages();
            observation.limits.extend(
                is_unprotected.then(|| "this kernel leaves its pages writable (rodata=off)".into()),
            );
        }
        Ok(observation)
    }

    fn set_period(&mut self, period: Duration) {
        self.patrol.purpose = Purpose::Watch(period);
    }

    fn oldest_sight(&self) -> Option<Instant> {
        self.patrol.oldest_sight()
    }

    fn pace(&self) -> Pace {
        self.patrol.pace()
    }
}
