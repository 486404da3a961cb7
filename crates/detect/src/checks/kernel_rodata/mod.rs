//! Read-only data that has changed, and read-only pages that are writable or lead elsewhere.

mod contents;
mod rights;

use std::time::Instant;

use exoscope_linux::{Look, Reference, Unreadable};

use self::contents::DataJudge;
use super::patrol::Patrol;
use super::{Check, Observation, Pace, Purpose, Setup, around};

pub(super) struct KernelRodata {
    purpose: Purpose,
    patrol: Patrol<()>,
    reference: Option<Reference>,
    rights_due: Option<Instant>,
}

impl KernelRodata {
    pub fn new(setup: &Setup) -> Self {
        Self {
            purpose: setup.purpose,
            patrol: Patrol::new(setup.purpose),
            reference: setup.reference.clone(),
            rights_due: None,
        }
    }
}

impl Check for KernelRodata {
    fn take_baseline(&mut self, look: &Look<'_>) {
        self.patrol.take_baseline(&DataJudge::new(look, self.reference.as_ref()));
    }

    fn run(&mut self, look: &Look<'_>) -> Result<Observation, Unreadable> {
        let mut observation = self.patrol.run(&DataJudge::new(look, self.reference.as_ref()))?;
        let now = Instant::now();
        if self.rights_due.is_none_or(|due| now >= due) {
            let suspects = rights::suspects(look)?;
            self.rights_due = match self.purpose {
                Purpose::Watch(period) if suspects.is_empty() => Some(now + around(period)),
                _ => None,
            };
            observation.suspects.extend(suspects);
            let is_unprotected = self.purpose != Purpose::Probe && !look.protects_pages();
            observation.limits.extend(
                is_unprotected.then(|| "this kernel leaves its pages writable (rodata=off)".into()),
            );
        }
        Ok(observation)
    }

    fn pace(&self) -> Pace {
        Pace::EverySweep
    }
}
