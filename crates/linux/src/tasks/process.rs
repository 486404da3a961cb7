//! All that `ps` shows of one task.

use std::time::{Duration, SystemTime};

use exoscope_memory::{ReadError, VirtAddr};
use exoscope_types::Integer;

use super::{MAX_TASKS, TaskId, Tasks};
use crate::kernel::Layout;
use crate::{GuestText, Kernel, Missing, Walk};

pub(super) const PF_KTHREAD: u64 = 0x20_0000;
/// `TASK_UNINTERRUPTIBLE | TASK_NOLOAD`.
const TASK_IDLE: u64 = 0x402;
/// `TASK_RTLOCK_WAIT | TASK_FROZEN`, which `/proc` shows as uninterruptible.
const SHOWN_AS_BLOCKED: u64 = 0x9000;
/// A task may exec while it is read, which frees the memory that held its arguments.
const READ_TRIES: usize = 3;

/// A process, or one thread of it. What could not be read is `None`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Process {
    /// Its process id, as seen from outside any container.
    pub pid: u32,
    /// Its thread id, which for a process is its process id.
    pub tid: u32,
    /// Its parent's process id.
    pub ppid: Option<u32>,
    /// Its real user id.
    pub uid: Option<u32>,
    /// Its effective user id.
    pub euid: Option<u32>,
    /// Its real group id.
    pub gid: Option<u32>,
    /// Its name, as in `/proc/PID/comm`.
    pub name: GuestText,
    /// What it is doing.
    pub state: ProcessState,
    /// Whether it is part of the kernel.
    pub kernel_thread: bool,
    /// How many threads its process has.
    pub threads: Option<u32>,
    /// How long after boot it started.
    pub started_after: Duration,
    /// When it started, by the guest's clock.
    pub start_time: Option<SystemTime>,
    /// Its resident memory, in bytes.
    pub resident_bytes: Option<u64>,
    /// Its address space, in bytes.
    pub virtual_bytes: Option<u64>,
    /// Its arguments with a space between each, cut at 64 KiB. `None` if they are swapped out.
    pub command_line: Option<GuestText>,
    /// Its container: the id or name that its control group gives, or else `pid:[N]` for a pid
    /// namespace other than the first. `None` outside any.
    pub container: Option<GuestText>,
    /// Its process id in its own pid namespace, if that is not the first.
    pub container_pid: Option<u32>,
    /// The address of its `task_struct`.
    pub address: u64,
}

/// What a process is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ProcessState {
    /// It runs, or could.
    Running,
    /// It waits, and a signal would wake it.
    Sleeping,
    /// It waits, and no signal would wake it.
    Blocked,
    /// A signal has stopped it.
    Stopped,
    /// A debugger has stopped it.
    Traced,
    /// It is being removed.
    Dead,
    /// It has exited, and its parent has not yet asked how.
    Zombie,
    /// It is a kernel thread whose CPU is offline.
    Parked,
    /// It is a kernel thread with no work.
    Idle,
}

impl ProcessState {
    /// The letter that `ps` shows.
    pub fn letter(self) -> char {
        b"RSDTtXZPI"[self as usize].into()
    }

    /// As `task_state_index` has it: the highest of the seven reported bits wins.
    fn new(state: u64, exit_state: u64) -> Self {
        use ProcessState::*;
        if state & SHOWN_AS_BLOCKED != 0 {
            return Blocked;
        }
        if state & TASK_IDLE == TASK_IDLE {
            return Idle;
        }
        let highest = ((state | exit_state) & 0x7f).checked_ilog2();
        highest.map_or(Running, |bit| {
            [Sleeping, Blocked, Stopped, Traced, Dead, Zombie, Parked][bit as usize]
        })
    }
}

struct ProcessLayout {
    thread_id: Integer,
    parent: Integer,
    flags: Integer,
    mm: Integer,
    credentials: Integer,
    uid: Integer,
    euid: Integer,
    gid: Integer,
    signal: Integer,
    thread_count: Integer,
    threads: u64,
    thread_link: u64,
}

impl Layout for ProcessLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let task = kernel.structure("task_struct")?;
        let (credentials, signal) = (task.require("real_cred")?, task.require("signal")?);
        Ok(Self {
            thread_id: task.integer("pid")?,
            parent: task.integer("real_parent")?,
            flags: task.integer("flags")?,
            mm: task.integer("mm")?,
            credentials: credentials.integer()?,
            uid: credentials.pointee()?.integer("uid")?,
            euid: credentials.pointee()?.integer("euid")?,
            gid: credentials.pointee()?.integer("gid")?,
            signal: signal.integer()?,
            thread_count: signal.pointee()?.integer("nr_threads")?,
            threads: signal.pointee()?.offset("thread_head")?,
            thread_link: task.offset("thread_node")?,
        })
    }
}

impl Tasks<'_, '_> {
    /// Reads a task in full, with its identity at that time, unless it has gone since it was seen.
    pub fn describe(&self, task: TaskId) -> Result<Option<(TaskId, Process)>, Missing> {
        let layout = self.look.kernel.layout::<ProcessLayout>()?;
        let owner = || {
            Some((self.id(task.address).ok()?, self.look.pointer(task.address, layout.mm).ok()?))
        };
        let mut described = None;
        for _ in 0..READ_TRIES {
            let Some(before @ (id, mm)) = owner().filter(|(id, _)| id.process() == task.process())
            else {
                return Ok(None);
            };
            described = self.read(layout, id, mm).ok().map(|process| (id, process));
            if owner() == Some(before) {
                break;
            }
        }
        Ok(described)
    }

    /// The threads of a process, its first included. `so_far` tasks count against the limit.
    pub fn threads(&self, process: TaskId, so_far: usize) -> Result<Walk<TaskId>, Missing> {
        let layout = self.look.kernel.layout::<ProcessLayout>()?;
        Ok(Walk::gather(|items| {
            let head = self.look.pointer(process.address, layout.signal)? + layout.threads;
            self.layout.list.walk(
                self.look,
                head,
                layout.thread_link,
                MAX_TASKS.saturating_sub(so_far),
                items,
                |thread| self.id(thread),
            )
        }))
    }

    fn read(&self, layout: &ProcessLayout, id: TaskId, mm: VirtAddr) -> Result<Process, ReadError> {
        let (look, task) = (self.look, id.address);
        let behind = |pointer, member| {
            Some(look.integer(look.pointer(task, pointer).ok()?, member).ok()? as u32)
        };
        let flags = look.integer(task, layout.flags)?;
        let kernel_thread = flags & PF_KTHREAD != 0;
        let name = self.name(task)?.name();
        let started_after = Duration::from_nanos(id.start_time);
        let (container, container_pid) =
            if kernel_thread { (None, None) } else { self.container(task) };
        Ok(Process {
            pid: id.pid,
            tid: look.integer(task, layout.thread_id)? as u32,
            ppid: behind(layout.parent, self.layout.pid),
            uid: behind(layout.credentials, layout.uid),
            euid: behind(layout.credentials, layout.euid),
            gid: behind(layout.credentials, layout.gid),
            name: if kernel_thread {
                self.kthread_name(task, flags, &name).unwrap_or(name)
            } else {
                name
            },
            state: ProcessState::new(
                look.integer(task, self.layout.state)?,
                look.integer(task, self.layout.exit_state)?,
            ),
            kernel_thread,
            threads: behind(layout.signal, layout.thread_count),
            started_after,
            start_time: look.time().ok().map(|time| time.booted + started_after),
            resident_bytes: if mm.is_null() { Some(0) } else { self.resident_bytes(mm).ok() },
            virtual_bytes: if mm.is_null() { Some(0) } else { self.virtual_bytes(mm).ok() },
            command_line: if mm.is_null() {
                Some(GuestText::default())
            } else {
                self.command_line(mm).ok()
            },
            container,
            container_pid,
            address: task.0,
        })
    }
}
