//! Every process that any of the kernel's three records of them knows.

use std::fmt;

use exoscope_memory::VirtAddr;
use exoscope_types::Integer;
use foldhash::{HashMap, HashSet};

use super::pid_table::PidTableLayout;
use super::{MAX_TASKS, TaskId, Tasks};
use crate::kernel::Layout;
use crate::{Damage, Kernel, Missing};

/// What a real-time kernel's lock counts while a writer holds it.
const WRITER_BIAS: u64 = 1 << 30;
const WRITE_LOCKED: u64 = 0xff;

/// A place where the kernel records its processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcessTable {
    /// The list that starts at `init_task`.
    TaskList,
    /// The table from which `/proc` is made.
    PidTable,
    /// The parents' lists of their children.
    ChildLists,
}

impl ProcessTable {
    /// All three.
    pub const ALL: [Self; 3] = [Self::TaskList, Self::PidTable, Self::ChildLists];
}

impl fmt::Display for ProcessTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::TaskList => "the task list",
            Self::PidTable => "the pid table",
            Self::ChildLists => "the child lists",
        })
    }
}

/// A process, and where it was seen.
#[derive(Clone, Copy, Debug)]
pub struct Sighting {
    /// The process.
    pub task: TaskId,
    seen: [bool; 3],
}

impl Sighting {
    /// A process that is in no table.
    pub fn nowhere(task: TaskId) -> Self {
        Self { task, seen: [false; 3] }
    }

    /// Whether this table has it.
    pub fn is_in(&self, table: ProcessTable) -> bool {
        self.seen[table as usize]
    }
}

/// The three tables side by side. They are read in turn, so on a running guest they may differ.
#[derive(Clone, Debug, Default)]
pub struct Census {
    /// Each process that some table has.
    pub processes: Vec<Sighting>,
    /// The tables that could not be read to their end.
    pub damage: Vec<(ProcessTable, Damage)>,
    /// Whether the kernel may have been in the middle of changing them.
    was_locked: bool,
    by_address: HashMap<VirtAddr, usize>,
}

struct CensusLayout {
    pids: PidTableLayout,
    children: u64,
    sibling: u64,
    parent: Integer,
    /// The word of `tasklist_lock` that shows a writer, and its value then.
    lock: Option<(VirtAddr, Integer, u64)>,
}

impl Layout for CensusLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let task = kernel.structure("task_struct")?;
        let lock = || {
            let address = kernel.symbols.address("tasklist_lock")?;
            match kernel.structure("rwbase_rt") {
                Ok(real_time) => Some((address, real_time.integer("readers").ok()?, WRITER_BIAS)),
                Err(_) => Some((
                    address,
                    kernel.structure("qrwlock").ok()?.integer("wlocked").ok()?,
                    WRITE_LOCKED,
                )),
            }
        };
        Ok(Self {
            pids: PidTableLayout::resolve(kernel)?,
            children: task.offset("children")?,
            sibling: task.offset("sibling")?,
            parent: task.integer("real_parent")?,
            lock: lock(),
        })
    }
}

impl Census {
    fn record(&mut self, task: TaskId, table: ProcessTable) {
        let index = *self.by_address.entry(task.address).or_insert_with(|| {
            self.processes.push(Sighting::nowhere(task));
            self.processes.len() - 1
        });
        self.processes[index].seen[table as usize] = true;
    }

    fn record_at(
        &mut self,
        tasks: &Tasks<'_, '_>,
        address: VirtAddr,
        table: ProcessTable,
    ) -> Result<(), Damage> {
        match self.by_address.get(&address) {
            Some(&index) => self.processes[index].seen[table as usize] = true,
            None => self.record(tasks.id(address)?, table),
        }
        Ok(())
    }

    fn note(&mut self, table: ProcessTable, damage: Option<Damage>) {
        if self.is_whole(table) {
            self.damage.extend(damage.map(|damage| (table, damage)));
        }
    }

    /// Whether a table was read to its end.
    pub fn is_whole(&self, table: ProcessTable) -> bool {
        self.damage.iter().all(|&(damaged, _)| damaged != table)
    }

    /// The tables that were read whole and should have had this process, but do not.
    pub fn missing_from(&self, tasks: &Tasks<'_, '_>, process: &Sighting) -> Vec<ProcessTable> {
        let lacks = |&table: &ProcessTable| !process.is_in(table) && self.is_whole(table);
        let missing: Vec<ProcessTable> = ProcessTable::ALL.into_iter().filter(lacks).collect();
        // A vCPU can stand still halfway through linking a task, for ever in an image.
        let is_excused =
            || self.was_locked && tasks.is_in_transition(process.task.address).unwrap_or(true);
        if missing.is_empty() || is_excused() { Vec::new() } else { missing }
    }
}

impl Tasks<'_, '_> {
    /// Reads all three tables.
    pub fn census(&self) -> Result<Census, Missing> {
        let (look, layout) = (self.look, self.look.kernel.layout::<CensusLayout>()?);
        let is_locked =
            || layout.lock.is_none_or(|(lock, word, held)| look.integer(lock, word) == Ok(held));
        let mut census = Census { was_locked: is_locked(), ..Census::default() };

        let listed = self.list();
        census.by_address.reserve(listed.items.len());
        listed.items.into_iter().for_each(|task| census.record(task, ProcessTable::TaskList));
        census.note(ProcessTable::TaskList, listed.damage);

        // A child hangs on the thread that made it.
        let mut parents = vec![self.layout.init_task];
        let numbered = layout.pids.walk(look);
        census.note(ProcessTable::PidTable, numbered.damage);
        for entry in numbered.items {
            if entry.is_process {
                let damage = census.record_at(self, entry.task, ProcessTable::PidTable).err();
                census.note(ProcessTable::PidTable, damage);
            } else {
                parents.push(entry.task);
            }
        }

        let mut asked = HashSet::default();
        asked.reserve(census.processes.len() + parents.len());
        let (mut children, mut next) = (Vec::new(), 0);
        loop {
            while let Some(parent) = parents.pop() {
                if !asked.insert(parent) {
                    continue;
                }
                let known = children.len();
                let head = parent + layout.children;
                let mut outcome =
                    self.layout.list.walk(look, head, layout.sibling, MAX_TASKS, &mut children, Ok);
                // A parent that exits splices its list onto the reaper's. A walk that strays there
                // never gets home, and takes the reaper's head for a child.
                let got_home = outcome.is_ok();
                for &child in &children[known..] {
                    if got_home || look.pointer(child, layout.parent) == Ok(parent) {
                        outcome =
                            outcome.and(census.record_at(self, child, ProcessTable::ChildLists));
                    }
                }
                census.note(ProcessTable::ChildLists, outcome.err());
            }
            let Some(process) = census.processes.get(next) else { break };
            parents.push(process.task.address);
            // Its parent may be a thread that is itself hidden.
            if !process.is_in(ProcessTable::ChildLists) {
                parents.extend(look.pointer(process.task.address, layout.parent));
            }
            next += 1;
        }
        census.was_locked |= is_locked();
        Ok(census)
    }
}
