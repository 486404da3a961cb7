//! The processes, and when each last ran. One walk of the task list serves all the checks.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use exoscope_linux::{Look, Missing, Motion, ProcessTable, TaskId};
use exoscope_memory::ReadPlan;
use foldhash::{HashMap, HashSet};

use crate::checks::gaps;

/// The checks run together, and should not wait for a walk again in the next sweep.
const FRESH_FOR: Duration = Duration::from_millis(100);

#[derive(Clone, Default)]
pub(super) struct Roster(Arc<Mutex<Roll>>);

#[derive(Default)]
pub(super) struct Roll {
    /// Counts the walks, from 1.
    pub number: u64,
    /// What the last walk could not read.
    pub gaps: Vec<String>,
    /// The last walk that found some process gone.
    pub last_departure: u64,
    motions: Vec<Motion>,
    /// For each of them, the last walk that found it new, or to have run.
    stirred: Vec<u64>,
    taken_at: Option<Instant>,
    plan: ReadPlan,
}

impl Roster {
    /// The processes as they were a moment ago.
    pub fn call(&self, look: &Look<'_>) -> Result<MutexGuard<'_, Roll>, Missing> {
        let mut roll = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if roll.taken_at.is_none_or(|then| then.elapsed() >= FRESH_FOR) {
            let now = Instant::now();
            let (motions, gaps) = look.afresh(&mut roll.plan, walk)?;
            roll.update(motions);
            roll.taken_at = gaps.is_empty().then_some(now);
            roll.gaps = gaps;
        }
        Ok(roll)
    }
}

impl Roll {
    pub fn processes(&self) -> impl Iterator<Item = TaskId> {
        self.motions.iter().map(|motion| motion.task)
    }

    /// Those that are new, or may have run, since the walk of this number.
    pub fn stirred_since(&self, number: u64) -> impl Iterator<Item = TaskId> {
        let indices = self.stirred.iter().enumerate().filter(move |&(_, &walk)| walk > number);
        indices.map(|(index, _)| self.motions[index].task)
    }

    fn update(&mut self, motions: Vec<Motion>) {
        self.number += 1;
        // The list is in order of birth, so most of it is where it was.
        let same =
            self.motions.iter().zip(&motions).take_while(|(old, new)| old.task == new.task).count();
        let mut moved: HashMap<(u32, u64), usize> = (same..self.motions.len())
            .map(|index| (self.motions[index].task.process(), index))
            .collect();
        let stirred = motions.iter().enumerate().map(|(index, new)| {
            let old = if index < same { Some(index) } else { moved.remove(&new.task.process()) };
            let old = old.filter(|&old| new.odometer.is_some() && self.motions[old] == *new);
            old.map_or(self.number, |old| self.stirred[old])
        });
        (self.stirred, self.motions) = (stirred.collect(), motions);
        if !moved.is_empty() {
            self.last_departure = self.number;
        }
    }
}

fn walk(look: &Look<'_>) -> Result<(Vec<Motion>, Vec<String>), Missing> {
    let tasks = look.tasks()?;
    let mut walk = tasks.motions()?;
    if walk.damage.is_none() {
        return Ok((walk.items, Vec::new()));
    }
    // A broken link must not hide what lies behind it, where every new process is.
    let census = tasks.census()?;
    let listed: HashSet<_> = walk.items.iter().map(|motion| motion.task.process()).collect();
    let numbered = census.processes.iter().filter(|seen| seen.is_in(ProcessTable::PidTable));
    let behind = numbered.map(|seen| seen.task).filter(|task| !listed.contains(&task.process()));
    walk.items.extend(behind.map(|task| Motion { task, odometer: None }));
    let is_whole = census.is_whole(ProcessTable::PidTable);
    Ok((walk.items, if is_whole { Vec::new() } else { gaps(&census.damage) }))
}
