//! Reports processes that start, exec and exit.

use std::time::{Duration, Instant};

use exoscope_linux::{
    Kernel, Missing, Process, ProcessState, ProcessTable, Sighting, TaskId, Tasks,
};
use exoscope_memory::{ReadPlan, Source};
use foldhash::{HashMap, HashSet};

use super::Interruption;
use crate::Event;

/// How long a report waits for an exec to finish writing the name and the arguments.
const EXEC_PATIENCE: Duration = Duration::from_millis(40);
/// Processes can share their arguments' memory, so a guest could make us hold far more than it does.
const KEPT_COMMAND_LINE: usize = 1024;

#[derive(Default)]
pub(super) struct ProcessTracker {
    known: HashMap<(u32, u64), Known>,
    /// The last list, if it left nothing to follow up.
    settled: Option<Vec<TaskId>>,
    list_plan: ReadPlan,
    census_plan: ReadPlan,
}

struct Known {
    task: TaskId,
    process: Process,
    unreported: Option<Unreported>,
}

#[derive(Clone, Copy)]
struct Unreported {
    since: Instant,
    exec: bool,
}

impl ProcessTracker {
    pub fn take_baseline(&mut self, tasks: &Tasks<'_, '_>) -> Result<(), Missing> {
        for task in believable(tasks)? {
            if let Some((task, mut process)) = tasks.describe(task)? {
                shorten(&mut process);
                self.known.insert(task.process(), Known { task, process, unreported: None });
            }
        }
        Ok(())
    }

    pub fn count(&self) -> usize {
        self.known.len()
    }

    /// Whether nothing is left to follow up.
    pub fn is_settled(&self) -> bool {
        self.settled.is_some()
    }

    pub fn compare(
        &mut self,
        source: &Source,
        kernel: &Kernel,
        now: Instant,
        events: &mut Vec<Event>,
    ) -> Result<(), Interruption> {
        let list = kernel
            .look(source, &mut self.list_plan, |look| look.tasks().map(|tasks| tasks.list()))??;
        let mut current = list.items;
        // A broken link must not hide what lies behind it, where every new process is.
        if list.damage.is_some() {
            current =
                kernel.look(source, &mut self.census_plan, |look| believable(&look.tasks()?))??;
        }
        if self.settled.as_ref() == Some(&current) {
            return Ok(());
        }
        let mut changes = Vec::new();
        let is_settled = kernel.look(source, &mut ReadPlan::default(), |look| {
            self.update(&look.tasks()?, &current, now, &mut changes)
        })??;
        self.settled = is_settled.then_some(current);
        events.append(&mut changes);
        Ok(())
    }

    /// Says whether nothing is left to follow up.
    fn update(
        &mut self,
        tasks: &Tasks<'_, '_>,
        current: &[TaskId],
        now: Instant,
        events: &mut Vec<Event>,
    ) -> Result<bool, Missing> {
        let listed: HashSet<(u32, u64)> = current.iter().map(|task| task.process()).collect();
        // One that has left the list but was never reaped is hidden, not gone.
        let mut gone: Vec<Known> = (self
            .known
            .extract_if(|key, known| !listed.contains(key) && !tasks.is_alive(known.task)))
        .map(|(_, known)| known)
        .collect();
        gone.sort_by_key(|known| known.task.process());
        for mut known in gone {
            events.extend(known.report());
            known.process.state = ProcessState::Dead;
            events.push(Event::ProcessExit(known.process));
        }

        let mut is_settled = self.known.keys().all(|key| listed.contains(key));
        for &task in current {
            is_settled &= !task.in_exec;
            let earlier = self.known.get(&task.process());
            let unreported = match earlier {
                Some(Known { unreported: Some(waiting), .. }) => *waiting,
                Some(known)
                    if (known.task.address, known.task.execs) == (task.address, task.execs) =>
                {
                    continue;
                }
                _ => Unreported { since: now, exec: earlier.is_some() },
            };
            let Some((task, process)) = tasks.describe(task)? else {
                is_settled = false;
                continue;
            };
            let mut known = Known { task, process, unreported: Some(unreported) };
            if task.in_exec && now - unreported.since < EXEC_PATIENCE {
                is_settled = false;
            } else {
                events.extend(known.report());
            }
            self.known.insert(task.process(), known);
        }
        Ok(is_settled)
    }
}

impl Known {
    fn report(&mut self) -> Option<Event> {
        let event = Event::ProcessStart {
            exec: self.unreported.take()?.exec,
            process: self.process.clone(),
        };
        shorten(&mut self.process);
        Some(event)
    }
}

/// The processes that one look proves. A parent that is freed under a walk can seem to have any
/// child, so one that only a child list shows is left to the check, which looks again.
fn believable(tasks: &Tasks<'_, '_>) -> Result<Vec<TaskId>, Missing> {
    let is_proven =
        |seen: &Sighting| seen.is_in(ProcessTable::TaskList) || seen.is_in(ProcessTable::PidTable);
    Ok(tasks.census()?.processes.into_iter().filter(is_proven).map(|seen| seen.task).collect())
}

fn shorten(process: &mut Process) {
    if let Some(start) =
        process.command_line.as_ref().and_then(|line| line.as_bytes().get(..KEPT_COMMAND_LINE))
    {
        process.command_line = Some(start.into());
    }
}
