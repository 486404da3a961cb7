//! A process that is missing from the task list, the pid table or its parent's children.

use exoscope_linux::{Look, ProcessTable, Sighting, TaskId, Tasks, Unreadable};
use foldhash::HashSet;

use super::{Check, Observation, gaps, series};
use crate::archive::{Notebook, restore_task, store_task};
use crate::{CheckName, Finding};

#[derive(Default)]
pub(super) struct HiddenProcess {
    /// Those seen last time. One that leaves every table, yet was never reaped, is hidden too.
    known: Vec<TaskId>,
    /// Those of them that one table showed, in that look alone. A torn walk can invent such a task,
    /// which is then never reaped.
    glimpsed: HashSet<(u32, u64)>,
}

impl Check for HiddenProcess {
    fn save(&self, notebook: &Notebook) {
        let real = self.known.iter().filter(|task| !self.glimpsed.contains(&task.process()));
        notebook.write(CheckName::HiddenProcess.as_str(), &Vec::from_iter(real.map(store_task)));
    }

    fn restore(&mut self, _: &Look<'_>, notebook: &Notebook) {
        let stored: Option<Vec<_>> = notebook.read(CheckName::HiddenProcess.as_str());
        self.known = stored.into_iter().flatten().map(restore_task).collect();
    }

    fn run(&mut self, look: &Look<'_>) -> Result<Observation, Unreadable> {
        let tasks = look.tasks()?;
        let mut census = tasks.census()?;
        let glimpsed = std::mem::take(&mut self.glimpsed);
        if !census.processes.iter().map(|seen| &seen.task).eq(&self.known) {
            let seen: HashSet<_> =
                census.processes.iter().map(|seen| seen.task.process()).collect();
            let vanished = self.known.iter().filter(|task| {
                !seen.contains(&task.process())
                    && !glimpsed.contains(&task.process())
                    && tasks.is_alive(**task)
            });
            census.processes.extend(vanished.copied().map(Sighting::nowhere));
            let in_one_table = census.processes.iter().filter(|seen| tables(seen).count() == 1);
            self.glimpsed = in_one_table.map(|seen| seen.task.process()).collect();
            self.known.iter().for_each(|task| _ = self.glimpsed.remove(&task.process()));
            self.known = census.processes.iter().map(|seen| seen.task).collect();
        }
        let suspects = census.processes.iter().filter_map(|process| {
            let missing = census.missing_from(&tasks, process);
            (!missing.is_empty()).then(|| hidden(look, &tasks, process, &missing))
        });
        Ok(Observation {
            suspects: suspects.collect(),
            gaps: gaps(&census.damage),
            ..Observation::default()
        })
    }
}

fn tables(process: &Sighting) -> impl Iterator<Item = ProcessTable> {
    ProcessTable::ALL.into_iter().filter(|&table| process.is_in(table))
}

fn hidden(
    look: &Look<'_>,
    tasks: &Tasks<'_, '_>,
    process: &Sighting,
    missing: &[ProcessTable],
) -> Finding {
    let TaskId { address, pid, start_time, .. } = process.task;
    let name = tasks.name(address).map(|task| task.name()).unwrap_or_default();
    let missing = series(missing);
    let present = series(tables(process));
    let summary = format!("process {pid} ({name}) is hidden from {missing}");
    let evidence = format!(
        "pid {pid} ({name}) has a living task at {address}; missing from {missing}; found in {present}"
    );
    Finding::new(
        look.kernel,
        CheckName::HiddenProcess,
        format!("{pid} {start_time}"),
        summary,
        evidence,
    )
    .number("pid", pid)
    .text("name", name)
    .address("address", address)
    .text("missing_from", missing.as_str())
}
