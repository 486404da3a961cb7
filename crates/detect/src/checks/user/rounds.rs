//! Takes one check to each process that is new, has run, or has something to follow up.

use std::time::{Duration, Instant};

use exoscope_linux::{Damage, Holdings, Look, Missing, TaskId};
use exoscope_memory::{ReadPlan, VirtAddr};
use foldhash::{HashMap, HashSet};

use super::roster::Roster;
use crate::Finding;
use crate::checks::Observation;

/// Processes can share huge tables. What a round has no time for waits for the next, as a gap.
const FIRST_ROUND: Duration = Duration::from_secs(5);
const LATER_ROUND: Duration = Duration::from_millis(250);
/// How many damaged processes a round names.
const MAX_GAPS: usize = 8;
/// One torn look must not end the visits to a suspect that sleeps.
const VISITS_AFTER_SUSPICION: u8 = 3;

/// `N` is what the check remembers of a process, until that ends or replaces its program.
pub(super) struct Rounds<N> {
    roster: Roster,
    /// The number of the last walk that it has seen.
    seen: u64,
    /// And of the last walk that its reads are known to have followed.
    followed: u64,
    notes: HashMap<(u32, u64), Entry<N>>,
    due: HashMap<(u32, u64), TaskId>,
    /// Whether notes have been dropped since this was last cleared.
    pub has_forgotten: bool,
}

struct Entry<N> {
    task: TaskId,
    /// Its count of execs, and its memory, which an exec replaces first.
    program: (u64, VirtAddr),
    visits_owed: u8,
    notes: N,
}

/// What a visit came to. A process with a suspect is visited in the next round too.
#[derive(Default)]
pub(super) struct Verdict {
    pub suspects: Vec<Finding>,
    /// Whether to come again even if the process does not run.
    pub is_open: bool,
}

impl FromIterator<Finding> for Verdict {
    fn from_iter<I: IntoIterator<Item = Finding>>(suspects: I) -> Self {
        Self { suspects: suspects.into_iter().collect(), is_open: false }
    }
}

impl Verdict {
    pub const OPEN: Self = Self { suspects: Vec::new(), is_open: true };
}

impl<N: Default> Rounds<N> {
    pub fn new(roster: &Roster) -> Self {
        let (notes, due) = Default::default();
        Self { roster: roster.clone(), seen: 0, followed: 0, notes, due, has_forgotten: false }
    }

    pub fn notes(&self) -> impl Iterator<Item = (TaskId, &N)> {
        self.notes.values().map(|entry| (entry.task, &entry.notes))
    }

    /// Makes one round. `table` names what `visit` reads.
    pub fn make(
        &mut self,
        look: &Look<'_>,
        table: &str,
        mut visit: impl FnMut(&Holdings, &mut N) -> Result<Verdict, Damage>,
    ) -> Result<Observation, Missing> {
        let deadline = Instant::now() + if self.seen == 0 { FIRST_ROUND } else { LATER_ROUND };
        let (tasks, mut gaps) = (look.tasks()?, self.catch_up(look)?);
        let mut due: Vec<TaskId> = self.due.drain().map(|(_, task)| task).collect();
        // Whoever comes last may have to wait, and a guest must not know who that is.
        fastrand::shuffle(&mut due);
        let mut suspects = Vec::new();
        while let Some(task) = due.pop() {
            let key = task.process();
            let Some(held) = tasks.holdings(task)? else {
                self.has_forgotten |= self.notes.remove(&key).is_some();
                continue;
            };
            let program = (held.task.execs, held.memory);
            let fresh = || Entry { task, program, visits_owed: 0, notes: N::default() };
            let entry = self.notes.entry(key).or_insert_with(fresh);
            if (entry.task.address, entry.program) != (task.address, program) {
                *entry = fresh();
            }
            let outcome = visit(&held, &mut entry.notes);
            entry.visits_owed = match &outcome {
                Ok(verdict) if verdict.suspects.is_empty() => entry.visits_owed.saturating_sub(1),
                _ => VISITS_AFTER_SUSPICION,
            };
            match outcome {
                Ok(verdict) if entry.visits_owed == 0 && !verdict.is_open => {}
                outcome => {
                    self.due.insert(key, task);
                    match outcome {
                        Ok(verdict) => suspects.push((key, verdict.suspects)),
                        Err(damage) if gaps.len() < MAX_GAPS && is_still_held(look, &held) => {
                            gaps.push(
                                damage.in_table(format!("the {table} of process {}", task.pid)),
                            );
                        }
                        Err(_) => {}
                    }
                }
            }
            if !due.is_empty() && Instant::now() > deadline {
                gaps.push(format!("there was no time to read {} processes", due.len()));
                self.due.extend(due.drain(..).map(|task| (task.process(), task)));
            }
        }
        suspects.sort_by_key(|&(key, _)| key);
        let suspects = suspects.into_iter().flat_map(|(_, suspects)| suspects).collect();
        Ok(Observation { suspects, gaps, ..Observation::default() })
    }

    fn catch_up(&mut self, look: &Look<'_>) -> Result<Vec<String>, Missing> {
        let roll = self.roster.call(look)?;
        self.due.extend(roll.stirred_since(self.followed).map(|task| (task.process(), task)));
        if roll.last_departure > self.seen {
            let living: HashSet<_> = roll.processes().map(TaskId::process).collect();
            let known = self.notes.len();
            self.notes.retain(|key, _| living.contains(key));
            self.has_forgotten |= self.notes.len() < known;
        }
        // Where a look copies its bytes up front, they may be older than the walk.
        self.followed = if look.space.view().is_mapped() { roll.number } else { self.seen };
        self.seen = roll.number;
        Ok(roll.gaps.clone())
    }
}

/// What a process has let go of may hold anything, and that is no damage.
fn is_still_held(look: &Look<'_>, held: &Holdings) -> bool {
    look.afresh(&mut ReadPlan::default(), |look| {
        look.tasks().is_ok_and(|tasks| tasks.still_holds(held))
    })
}
