//! All that `ps` shows of one task.

use std::time::{Duration, SystemTime};

use exoscope_memory::{ReadError, VirtAddr};
use exoscope_types::Integer;

use super::{EXIT_DEAD, EXIT_ZOMBIE, MAX_TASKS, TaskId, Tasks};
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
    /// The pointer to its credentials, and their real and effective user and their group.
    credentials: Option<(Integer, [Integer; 3])>,
    /// The pointer to what its threads share, and their count there.
    signal: Option<(Integer, Integer)>,
    is_old: bool,
}

/// Before Linux 3.14 the list has no head, and runs through the first thread.
struct ThreadsLayout {
    head: Option<u64>,
    link: u64,
}

impl Layout for ThreadsLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        Ok(match kernel.offset("task_struct.thread_node") {
            Ok(link) => Self { head: Some(kernel.offset("signal_struct.thread_head")?), link },
            Err(_) => Self { head: None, link: kernel.offset("task_struct.thread_group")? },
        })
    }
}

impl Layout for ProcessLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let task = kernel.structure("task_struct")?;
        let known = |path| kernel.integer(path).ok();
        let ids = || Some([known("cred.uid")?, known("cred.euid")?, known("cred.gid")?]);
        Ok(Self {
            thread_id: task.integer("pid")?,
            parent: task.integer("real_parent")?,
            flags: task.integer("flags")?,
            mm: task.integer("mm")?,
            credentials: known("task_struct.real_cred").zip(ids()),
            signal: known("task_struct.signal").zip(known("signal_struct.nr_threads")),
            is_old: kernel.is_before((4, 14)),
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
        let (layout, signal) = (
            self.look.kernel.layout::<ThreadsLayout>()?,
            self.look.kernel.layout::<ProcessLayout>()?.signal,
        );
        Ok(Walk::gather(|items| {
            let head = match layout.head.zip(signal) {
                Some((head, (signal, _))) => self.look.pointer(process.address, signal)? + head,
                None => {
                    items.push(process);
                    process.address + layout.link
                }
            };
            self.layout.list.walk(
                self.look,
                head,
                layout.link,
                MAX_TASKS.saturating_sub(so_far),
                items,
                |thread| self.id(thread),
            )
        }))
    }

    /// A task's name, as in `/proc/PID/comm`, unless it cannot be read.
    pub fn name_in_proc(&self, task: VirtAddr) -> Result<Option<GuestText>, Missing> {
        let flags = self.look.integer(task, self.look.kernel.layout::<ProcessLayout>()?.flags);
        Ok(flags.and_then(|flags| self.full_name(task, flags)).ok())
    }

    fn full_name(&self, task: VirtAddr, flags: u64) -> Result<GuestText, ReadError> {
        let name = self.name(task)?.name();
        Ok(if flags & PF_KTHREAD == 0 {
            name
        } else {
            self.kthread_name(task, flags, &name).unwrap_or(name)
        })
    }

    fn read(&self, layout: &ProcessLayout, id: TaskId, mm: VirtAddr) -> Result<Process, ReadError> {
        let (look, task) = (self.look, id.address);
        let behind = |pointer, member| {
            Some(look.integer(look.pointer(task, pointer).ok()?, member).ok()? as u32)
        };
        let id_number = |index: usize| {
            layout.credentials.and_then(|(pointer, ids)| behind(pointer, ids[index]))
        };
        let (state, exit_state) =
            (look.integer(task, self.layout.state)?, look.integer(task, self.layout.exit_state)?);
        let flags = look.integer(task, layout.flags)?;
        let kernel_thread = flags & PF_KTHREAD != 0;

        let started_after = Duration::from_nanos(id.start_time);
        let (container, container_pid) =
            if kernel_thread { (None, None) } else { self.container(task) };
        Ok(Process {
            pid: id.pid,
            tid: look.integer(task, layout.thread_id)? as u32,
            ppid: behind(layout.parent, self.layout.pid),
            uid: id_number(0),
            euid: id_number(1),
            gid: id_number(2),
            name: self.full_name(task, flags)?,
            state: ProcessState::new(
                // Before Linux 4.14 the higher bits had other meanings, and were not shown.
                if layout.is_old { state & 0xf } else { state },
                if exit_state == 0 {
                    0
                } else if exit_state == self.layout.dead {
                    EXIT_DEAD
                } else {
                    EXIT_ZOMBIE
                },
            ),
            kernel_thread,
            threads: layout.signal.and_then(|(signal, count)| behind(signal, count)),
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
