//! Processes: `struct task_struct`, and the structures that lead to it and from it.

mod activity;
mod census;
mod container;
mod credentials;
mod current;
mod holdings;
mod kthread;
mod mm;
mod motion;
mod pid_table;
mod process;

use std::cell::Cell;

use exoscope_memory::{ReadError, Record, VirtAddr};
use exoscope_types::{Flag, Integer};

pub use self::activity::Activity;
pub use self::census::{Census, ProcessTable, Sighting};
pub use self::credentials::{Bearer, Credentials, CredentialsReader};
pub use self::current::Caller;
pub use self::holdings::Holdings;
pub use self::motion::Motion;
pub(crate) use self::pid_table::Role as PidRole;
pub use self::process::{Process, ProcessState};
use crate::kernel::Layout;
use crate::list::{EmbeddedList, ListLayout};
use crate::{GuestText, Kernel, Look, Missing, Walk};

/// The most tasks that one walk reads.
const MAX_TASKS: usize = 1 << 20;

const TASK_NEW: u64 = 0x800;
const EXIT_DEAD: u64 = 0x10;
const EXIT_ZOMBIE: u64 = 0x20;

#[derive(Clone, Copy)]
struct TaskLayout {
    init_task: VirtAddr,
    list: ListLayout,
    link: u64,
    pid: Integer,
    name: u64,
    start_time: Integer,
    /// Before Linux 3.17 that counts seconds, and this the rest.
    start_nanoseconds: Option<Integer>,
    execs: Integer,
    state: Integer,
    exit_state: Integer,
    /// Its mask is empty if it could not be inferred.
    in_exec: Flag,
    /// The bit of the exit's state that says that it has been reaped.
    dead: u64,
}

impl Layout for TaskLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let task = kernel.structure("task_struct")?;
        Ok(Self {
            init_task: kernel.symbols.require("init_task")?,
            list: *kernel.layout::<ListLayout>()?,
            link: task.offset("tasks")?,
            // What `/proc` calls a pid. A task's own `pid` changes hands when a thread execs.
            pid: task.integer("tgid")?,
            name: task.offset("comm")?,
            // Renamed in Linux 5.5.
            start_time: kernel.integer_among(&[
                "task_struct.real_start_time.tv_sec",
                "task_struct.real_start_time",
                "task_struct.start_boottime",
            ])?,
            start_nanoseconds: task.integer("real_start_time.tv_nsec").ok(),
            execs: task.integer("self_exec_id")?,
            // Renamed in Linux 5.14.
            state: task.integer("state").or_else(|_| task.integer("__state"))?,
            exit_state: task.integer("exit_state")?,
            in_exec: match task.require("in_execve") {
                Err(lack) if lack.is_unknown => Flag { offset: task.offset("tgid")?, mask: 0 },
                member => member?.flag()?,
            },
            // Linux 3.15 swapped it with that of a zombie.
            dead: if kernel.is_before((3, 15)) { EXIT_ZOMBIE } else { EXIT_DEAD },
        })
    }
}

/// What tells a task from every other, even one with its pid or at its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TaskId {
    /// Where its `task_struct` is.
    pub address: VirtAddr,
    /// Its process's id in the first pid namespace.
    pub pid: u32,
    /// When it started, in nanoseconds since boot.
    pub start_time: u64,
    /// A count that rises with each exec.
    pub execs: u64,
    /// Whether it is inside `execve`, where its name and arguments are half-written.
    pub in_exec: bool,
}

impl TaskId {
    /// What lasts for a process's whole life. An exec by one of its threads changes its address.
    pub fn process(self) -> (u32, u64) {
        (self.pid, self.start_time)
    }
}

/// A process's id and name, which is all that the fastest listing reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProcessName {
    /// Its process id.
    pub pid: u32,
    name: [u64; 2],
}

impl ProcessName {
    /// The first 15 bytes of its name.
    pub fn name(&self) -> GuestText {
        GuestText::from_c(self.name.map(u64::to_le_bytes).as_flattened())
    }
}

/// The tasks of a kernel, in one look.
pub struct Tasks<'l, 'a> {
    look: &'l Look<'a>,
    layout: TaskLayout,
    /// How many bytes of command lines have been read.
    command_bytes: Cell<u64>,
}

impl<'a> Look<'a> {
    /// Its tasks, unless the kernel does not describe them.
    #[inline]
    pub fn tasks(&self) -> Result<Tasks<'_, 'a>, Missing> {
        Ok(Tasks {
            look: self,
            layout: *self.kernel.layout::<TaskLayout>()?,
            command_bytes: Cell::new(0),
        })
    }
}

impl Tasks<'_, '_> {
    /// The processes on the task list.
    pub fn list(&self) -> Walk<TaskId> {
        self.walk(
            &self.id_list(),
            #[inline(always)]
            |task| self.id_of(task),
        )
    }

    /// The ids and names of the processes on the task list.
    pub fn names(&self) -> Walk<ProcessName> {
        self.walk(
            &self.name_list(),
            #[inline(always)]
            |task| self.name_of(task),
        )
    }

    /// One task's id and name.
    pub fn name(&self, task: VirtAddr) -> Result<ProcessName, ReadError> {
        self.name_of(&self.look.space.record(task, &self.name_list().fields))
    }

    /// Whether a task that was seen earlier is still there and has not been reaped.
    pub fn is_alive(&self, task: TaskId) -> bool {
        self.id(task.address).is_ok_and(|now| now.process() == task.process())
            && self
                .look
                .integer(task.address, self.layout.exit_state)
                .is_ok_and(|state| state & self.layout.dead == 0)
    }

    /// Whether a task is being born, replacing its program, or dead.
    fn is_in_transition(&self, task: VirtAddr) -> Result<bool, ReadError> {
        Ok(self.look.integer(task, self.layout.state)? & TASK_NEW != 0
            || self.look.integer(task, self.layout.exit_state)? != 0
            || self.id(task)?.in_exec)
    }

    /// The identity of the task at an address.
    pub fn id(&self, task: VirtAddr) -> Result<TaskId, ReadError> {
        self.id_of(&self.look.space.record(task, &self.id_list().fields))
    }

    fn name_list(&self) -> EmbeddedList {
        let TaskLayout { list, link, pid, name, .. } = self.layout;
        list.embedded(link, &[pid.offset, name, name + 8])
    }

    #[inline(always)]
    fn name_of(&self, task: &Record<'_, '_>) -> Result<ProcessName, ReadError> {
        let pid = self.look.field(task, self.layout.pid)? as u32;
        Ok(ProcessName {
            pid,
            name: [task.word(self.layout.name)?, task.word(self.layout.name + 8)?],
        })
    }

    fn id_list(&self) -> EmbeddedList {
        let TaskLayout { list, link, pid, start_time, execs, in_exec, .. } = self.layout;
        list.embedded(link, &[pid.offset, start_time.offset, execs.offset, in_exec.offset])
    }

    #[inline(always)]
    fn id_of(&self, task: &Record<'_, '_>) -> Result<TaskId, ReadError> {
        let (look, layout) = (self.look, &self.layout);
        let mut start_time = look.field(task, layout.start_time)?;
        if let Some(rest) = layout.start_nanoseconds {
            start_time =
                start_time.wrapping_mul(1_000_000_000).wrapping_add(look.field(task, rest)?);
        }
        Ok(TaskId {
            address: task.address,
            pid: look.field(task, layout.pid)? as u32,
            start_time,
            execs: look.field(task, layout.execs)?,
            in_exec: task.word::<u8>(layout.in_exec.offset)? & layout.in_exec.mask != 0,
        })
    }

    #[inline(always)]
    fn walk<T>(
        &self,
        list: &EmbeddedList,
        read: impl FnMut(&Record<'_, '_>) -> Result<T, ReadError>,
    ) -> Walk<T> {
        let mut items = Vec::with_capacity(1024);
        let damage = list
            .walk(self.look, self.layout.init_task + self.layout.link, MAX_TASKS, &mut items, read)
            .err();
        Walk { items, damage }
    }
}
