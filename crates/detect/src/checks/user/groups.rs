//! Processes by something that they share, which can change while none of them runs.

use std::hash::Hash;

use exoscope_linux::{Holdings, Look, Missing, TaskId, Tasks};
use exoscope_memory::ReadError;
use foldhash::HashMap;

use super::roster::Roster;
use super::rounds::{Rounds, Verdict};
use crate::checks::Observation;

/// Reads what a process shares.
pub(super) type Key<'k, K> = &'k dyn Fn(&Holdings) -> Result<Option<K>, ReadError>;

pub(super) struct Groups<K> {
    rounds: Rounds<Option<K>>,
    /// The oldest process comes first in each, and the group with the oldest first of all.
    groups: Vec<Group<K>>,
}

pub(super) struct Group<K> {
    /// What they shared when they last ran. It may since have been freed.
    pub key: K,
    tasks: Vec<TaskId>,
}

impl<K: Copy + Eq + Hash> Groups<K> {
    pub fn new(roster: &Roster) -> Self {
        Self { rounds: Rounds::new(roster), groups: Vec::new() }
    }

    /// The groups now, and an observation that has their gaps. `table` names what `key` reads.
    pub fn update(
        &mut self,
        look: &Look<'_>,
        table: &str,
        key: Key<'_, K>,
    ) -> Result<(&[Group<K>], Observation), Missing> {
        let mut has_changed = false;
        let observation = self.rounds.make(look, table, |held, known| {
            let key = key(held)?;
            has_changed |= std::mem::replace(known, key) != key || key.is_none();
            Ok(Verdict::default())
        })?;
        if std::mem::take(&mut self.rounds.has_forgotten) || has_changed {
            let mut groups: HashMap<K, Vec<TaskId>> = HashMap::default();
            for (task, key) in self.rounds.notes().filter_map(|(task, key)| Some((task, (*key)?))) {
                groups.entry(key).or_default().push(task);
            }
            let age = |task: &TaskId| (task.start_time, task.pid);
            groups.values_mut().for_each(|tasks| tasks.sort_unstable_by_key(age));
            self.groups = groups.into_iter().map(|(key, tasks)| Group { key, tasks }).collect();
            self.groups.sort_unstable_by_key(|group| age(&group.tasks[0]));
        }
        Ok((&self.groups, observation))
    }
}

impl<K: Copy + Eq> Group<K> {
    /// Those that still belong to it. While there is one, what they share has not been freed.
    pub fn members(
        &self,
        tasks: &Tasks<'_, '_>,
        key: Key<'_, K>,
    ) -> impl Iterator<Item = Holdings> {
        let held = self.tasks.iter().filter_map(|&task| tasks.holdings(task).ok()?);
        held.filter(move |held| key(held) == Ok(Some(self.key)))
    }
}
