//! Listings of a guest that may be changing. A look that is torn is taken again.

use std::collections::HashSet;
use std::thread;
use std::time::Duration;

use exoscope_linux::{
    GuestText, Kernel, Look, LookError, Missing, Module, ModuleState, ModuleTable, Process,
    ProcessName, ProcessTable, TaskId, Tasks,
};
use exoscope_memory::{ReadPlan, Source};

/// The waits before each further look. A vCPU may lose its processor in the middle of a change.
pub(crate) const RETRIES: [Duration; 5] = [
    Duration::ZERO,
    Duration::ZERO,
    Duration::from_millis(1),
    Duration::from_millis(5),
    Duration::from_millis(20),
];

/// The rows that could be read, and what is wrong with them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Listing<T> {
    /// The rows.
    pub rows: Vec<T>,
    /// Empty if the rows are complete and the kernel's records agree.
    pub warnings: Vec<String>,
}

/// What tells a process from every other, and its name.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProcessOutline {
    /// Its process id, as seen from outside any container.
    pub pid: u32,
    /// Its name, as in `/proc/PID/comm`.
    pub name: GuestText,
    /// How long after boot it started.
    pub started_after: Duration,
    /// The address of its `task_struct`.
    pub address: u64,
}

/// The outer error spoils the look, and the inner one is what the kernel lacks.
pub(crate) type Answer<T> = Result<Result<T, Missing>, LookError>;

/// One look, which fails if another boot has begun even though this kernel lies intact.
#[inline]
pub(crate) fn look<T>(
    source: &Source,
    kernel: &Kernel,
    plan: &mut ReadPlan,
    job: impl FnOnce(&Look<'_>) -> T,
) -> Result<T, LookError> {
    kernel
        .look(source, plan, |look| (!look.may_be_superseded()).then(|| job(look)))?
        .ok_or(LookError::Replaced)
}

/// What one look gave.
pub(crate) struct Draft<T> {
    pub listing: Listing<T>,
    /// Whether a table that has every row was read to its end.
    pub is_complete: bool,
}

/// Looks until there is no warning. On a busy guest each look may be torn somewhere else, so a
/// complete listing keeps only the warnings that every look gave.
#[inline]
pub(crate) fn settle<T>(
    source: &Source,
    kernel: &Kernel,
    plan: &mut ReadPlan,
    job: impl Fn(&Look<'_>) -> Result<Draft<T>, Missing>,
) -> Answer<Listing<T>> {
    let mut standing: Option<HashSet<String>> = None;
    let mut retries = RETRIES.into_iter();
    loop {
        let Draft { mut listing, is_complete } = match look(source, kernel, plan, &job)? {
            Ok(draft) => draft,
            Err(missing) => return Ok(Err(missing)),
        };
        let stands =
            |warning: &String| standing.as_ref().is_none_or(|earlier| earlier.contains(warning));
        if is_complete {
            listing.warnings.retain(stands);
        }
        match retries.next() {
            Some(wait) if !listing.warnings.is_empty() => thread::sleep(wait),
            _ => return Ok(Ok(listing)),
        }
        standing = Some(listing.warnings.into_iter().collect());
    }
}

pub(crate) fn names(
    source: &Source,
    kernel: &Kernel,
    plan: &mut ReadPlan,
) -> Answer<Listing<ProcessName>> {
    settle(source, kernel, plan, |look| {
        let walk = look.tasks()?.names();
        let warnings = Vec::from_iter(walk.damage.map(|damage| damage.in_table("the task list")));
        Ok(Draft {
            is_complete: walk.damage.is_none(),
            listing: Listing { rows: walk.items, warnings },
        })
    })
}

pub(crate) fn outlines(
    source: &Source,
    kernel: &Kernel,
    plan: &mut ReadPlan,
) -> Answer<Listing<ProcessOutline>> {
    settle(source, kernel, plan, |look| {
        let tasks = look.tasks()?;
        let Draft { listing: Listing { rows: found, warnings }, is_complete } =
            find_tasks(&tasks, false)?;
        let mut rows = Vec::with_capacity(found.len());
        for TaskId { pid, address, start_time, .. } in found {
            let started_after = Duration::from_nanos(start_time);
            rows.extend(tasks.name_in_proc(address)?.map(|name| ProcessOutline {
                pid,
                name,
                started_after,
                address: address.0,
            }));
        }
        rows.sort_by_key(|process| process.pid);
        Ok(Draft { listing: Listing { rows, warnings }, is_complete })
    })
}

pub(crate) fn processes(
    source: &Source,
    kernel: &Kernel,
    plan: &mut ReadPlan,
    with_threads: bool,
) -> Answer<Listing<Process>> {
    let found = settle(source, kernel, plan, |look| find_tasks(&look.tasks()?, with_threads))?;
    look(source, kernel, &mut ReadPlan::default(), |look| {
        let (Listing { rows: found, mut warnings }, tasks) = (found?, look.tasks()?);
        let mut rows = Vec::with_capacity(found.len());
        for task in found {
            rows.extend(tasks.describe(task)?.map(|(_, process)| process));
        }
        warnings.extend(tasks.command_line_warning());
        rows.sort_by_key(|process| (process.pid, process.tid));
        Ok(Listing { rows, warnings })
    })
}

pub(crate) fn find_tasks(
    tasks: &Tasks<'_, '_>,
    with_threads: bool,
) -> Result<Draft<TaskId>, Missing> {
    let census = tasks.census()?;
    let mut warnings: Vec<String> =
        census.damage.iter().map(|&(table, damage)| damage.in_table(table)).collect();
    let mut rows = Vec::with_capacity(census.processes.len());
    for process in &census.processes {
        let pid = process.task.pid;
        if let Some(table) = census.missing_from(tasks, process).first() {
            warnings
                .push(format!("process {pid} is missing from {table}; `exoscope check` says more"));
        }
        rows.push(process.task);
        if with_threads {
            let threads = tasks.threads(process.task, rows.len())?;
            rows.extend(
                threads.items.into_iter().filter(|thread| thread.address != process.task.address),
            );
            warnings.extend(
                threads
                    .damage
                    .map(|damage| damage.in_table(format!("the thread list of process {pid}"))),
            );
        }
    }
    let is_complete =
        census.is_whole(ProcessTable::TaskList) || census.is_whole(ProcessTable::PidTable);
    Ok(Draft { listing: Listing { rows, warnings }, is_complete })
}

pub(crate) fn modules(
    source: &Source,
    kernel: &Kernel,
    plan: &mut ReadPlan,
) -> Answer<Listing<Module>> {
    settle(source, kernel, plan, |look| {
        let census = look.modules()?.census();
        let mut warnings: Vec<String> =
            census.damage.iter().map(|&(table, damage)| damage.in_table(table)).collect();
        let mut rows = Vec::new();
        for sighting in &census.modules {
            let module = &sighting.module;
            match census.missing_from(sighting).first() {
                Some(table) => warnings.push(format!(
                    "module {} is missing from {table}; `exoscope check` says more",
                    module.name
                )),
                None if module.state == ModuleState::Unformed => continue,
                None => {}
            }
            rows.push(module.clone());
        }
        let is_complete = census.damage.iter().all(|&(table, _)| table != ModuleTable::List);
        Ok(Draft { listing: Listing { rows, warnings }, is_complete })
    })
}
