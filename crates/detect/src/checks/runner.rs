use std::time::{Duration, Instant};

use exoscope_linux::{Kernel, LookError, Missing, Unreadable};
use exoscope_memory::{ReadPlan, Source};

use super::{Check, Observation, Pace};
use crate::archive::Notebook;
use crate::{CheckName, Event};

/// A check, with the plan of its reads.
pub(crate) struct Runner {
    pub name: CheckName,
    check: Box<dyn Check>,
    plan: ReadPlan,
}

impl Runner {
    pub(super) fn new<C: Check + Default + 'static>(name: CheckName) -> Self {
        Self::of(name, C::default())
    }

    pub(super) fn of(name: CheckName, check: impl Check + 'static) -> Self {
        Self { name, check: Box::new(check), plan: ReadPlan::default() }
    }

    pub fn take_baseline(
        &mut self,
        source: &Source,
        kernel: &Kernel,
        notebook: Option<&Notebook>,
    ) -> Result<(), LookError> {
        kernel.look(source, &mut self.plan, |look| {
            notebook.inspect(|notebook| self.check.restore(look, notebook));
            self.check.take_baseline(look);
        })
    }

    pub fn save(&self, notebook: &Notebook) {
        self.check.save(notebook);
    }

    pub fn set_period(&mut self, period: Duration) {
        self.check.set_period(period);
    }

    pub fn oldest_sight(&self) -> Option<Instant> {
        self.check.oldest_sight()
    }

    /// Takes a fresh look. The inner error is what this guest lacks for the check.
    pub fn observe(
        &mut self,
        source: &Source,
        kernel: &Kernel,
    ) -> Result<Result<Observation, Missing>, LookError> {
        if let Err(missing) = self.check.ask(source, kernel) {
            return Ok(Err(missing));
        }
        Ok(match kernel.look(source, &mut self.plan, |look| self.check.run(look))? {
            Ok(observation) => Ok(observation),
            Err(Unreadable::Memory(error)) => {
                Ok(Observation { gaps: vec![error.to_string()], ..Observation::default() })
            }
            Err(Unreadable::Missing(missing)) => Err(missing),
        })
    }

    pub fn pace(&self) -> Pace {
        self.check.pace()
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        self.check.take_events()
    }
}
