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
    /// Whether breakpoints report execs and exits.
    has_feed: bool,
    /// Those that the feed has named since the list was read, which may be too old for them.
    fresh: HashSet<(u32, u64)>,
    /// Those whose exit the feed has reported, and which may still be listed.
    ended: HashSet<(u32, u64)>,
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

    /// The newest of them, by pid.
    pub fn describe(&self, tasks: &Tasks<'_, '_>, limit: usize) -> Vec<Process> {
        let mut newest: Vec<TaskId> = self.known.values().map(|known| known.task).collect();
        newest.sort_unstable_by_key(|task| std::cmp::Reverse(task.start_time));
        newest.truncate(limit);
        newest.sort_unstable_by_key(|task| task.pid);
        let describe = |task| {
            let (_, mut process) = tasks.describe(task).ok()??;
            shorten(&mut process);
            Some(process)
        };
        newest.into_iter().filter_map(describe).collect()
    }

    /// Whether nothing is left to follow up.
    pub fn is_settled(&self) -> bool {
        self.settled.is_some()
    }

    pub fn expect_feed(&mut self, has_feed: bool) {
        self.has_feed = has_feed;
        self.fresh.clear();
    }

    pub fn note_exec(&mut self, task: TaskId, process: Process, events: &mut Vec<Event>) {
        let mut known = Known {
            task,
            process,
            unreported: Some(Unreported { since: Instant::now(), exec: true }),
        };
        events.extend(known.report());
        self.known.insert(task.process(), known);
        self.fresh.insert(task.process());
        self.settled = None;
    }

    pub fn note_exit(&mut self, task: TaskId, process: Process, events: &mut Vec<Event>) {
        let unreported = Some(Unreported { since: Instant::now(), exec: false });
        self.known
            .remove(&task.process())
            .unwrap_or(Known { task, process, unreported })
            .end(events);
        self.ended.insert(task.process());
        self.fresh.insert(task.process());
        self.settled = None;
    }

    pub fn list(&mut self, source: &Source, kernel: &Kernel) -> Result<Vec<TaskId>, Interruption> {
        let list = kernel
            .look(source, &mut self.list_plan, |look| look.tasks().map(|tasks| tasks.list()))??;
        // A broken link must not hide what lies behind it, where every new process is.
        if list.damage.is_some() {
            return Ok(
                kernel.look(source, &mut self.census_plan, |look| believable(&look.tasks()?))??
            );
        }
        Ok(list.items)
    }

    pub fn compare(
        &mut self,
        source: &Source,
        kernel: &Kernel,
        current: Vec<TaskId>,
        now: Instant,
        events: &mut Vec<Event>,
    ) -> Result<(), Interruption> {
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
        let is_missing = |key: &_| !listed.contains(key) && !self.fresh.contains(key);
        self.ended.retain(|key| !is_missing(key));
        // One that has left the list but was never reaped is hidden, not gone.
        let mut gone: Vec<Known> =
            (self.known.extract_if(|key, known| is_missing(key) && !tasks.is_alive(known.task)))
                .map(|(_, known)| known)
                .collect();
        gone.sort_by_key(|known| known.task.process());
        gone.into_iter().for_each(|known| known.end(events));

        let mut is_settled = self.known.keys().all(|key| listed.contains(key));
        for &task in current {
            is_settled &= !task.in_exec;
            let earlier = self.known.get(&task.process());
            let is_left_to_feed =
                earlier.is_some_and(|known| known.unreported.is_none()) || task.in_exec;
            if self.has_feed && is_left_to_feed || self.ended.contains(&task.process()) {
                continue;
            }
            let unreported = match earlier {
                Some(Known { unreported: Some(waiting), .. }) => *waiting,
                Some(known)
                    if (known.task.address, known.task.execs) == (task.address, task.execs) =>
                {
                    continue;
                }
                _ => Unreported { since: now, exec: earlier.is_some() },
            };
            let is_as_listed = |(now, _): &(TaskId, Process)| !self.has_feed || *now == task;
            let Some((task, process)) = tasks.describe(task)?.filter(is_as_listed) else {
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
    fn end(mut self, events: &mut Vec<Event>) {
        events.extend(self.report());
        self.process.state = ProcessState::Dead;
        events.push(Event::ProcessExit(self.process));
    }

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
