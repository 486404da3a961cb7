//! `struct cred`, and what a process's last exec recorded of it.

use exoscope_memory::{ReadError, VirtAddr};
use exoscope_types::Integer;
use foldhash::HashSet;

use super::pid_table::PidTableLayout;
use super::{ProcessTable, TaskId, Tasks};
use crate::kernel::Layout;
use crate::{Damage, Kernel, Missing, Unreadable};

const PF_KTHREAD: u64 = 0x20_0000;
/// `PF_EXITING | PF_IO_WORKER | PF_DUMPCORE`.
const ACTS_FOR_OTHERS: u64 = 0x4 | 0x10 | 0x200;
const TASK_INTERRUPTIBLE: u64 = 1;
const AT_UID: u64 = 11;
const AT_EUID: u64 = 12;
const AT_SECURE: u64 = 23;
const MAX_AUXILIARY: u64 = 64;

/// Whose credentials a task has.
#[derive(Clone, Copy, Debug)]
pub struct Bearer {
    /// The task.
    pub task: TaskId,
    /// Its own.
    pub own: VirtAddr,
    /// Those that it acts with, which the kernel may have overridden for one operation.
    pub acting: VirtAddr,
    /// Whether it sleeps as a program does that waits, and so is in no such operation.
    pub is_at_rest: bool,
    /// Whether it is part of the kernel.
    pub is_kernel_thread: bool,
}

/// A set of credentials.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Credentials {
    /// The real, effective and saved user ids.
    pub uids: [u32; 3],
    /// The file-system user id.
    pub fsuid: u32,
    /// The capabilities that it has or may take.
    pub capabilities: u64,
    /// Those that it may have got from the program before.
    pub inheritable: u64,
    /// Whether they hold in the first user namespace, and not only in a container's.
    pub is_global: bool,
    /// The record of the user to whom the kernel charges them.
    pub account: VirtAddr,
}

struct CredentialsLayout {
    pids: PidTableLayout,
    own: Integer,
    acting: Integer,
    flags: Integer,
    uids: [Integer; 4],
    permitted: Integer,
    effective: Integer,
    inheritable: Integer,
    account: Integer,
    account_uid: Integer,
    namespace: Integer,
    first_namespace: VirtAddr,
    init_task: VirtAddr,
    mm: Integer,
    mm_namespace: Option<Integer>,
    auxiliary: u64,
    auxiliary_pairs: u64,
}

impl Layout for CredentialsLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let task = kernel.structure("task_struct")?;
        let cred = task.require("real_cred")?.pointee()?;
        let auxiliary = kernel.member("mm_struct.saved_auxv")?;
        Ok(Self {
            pids: PidTableLayout::resolve(kernel)?,
            own: task.integer("real_cred")?,
            acting: task.integer("cred")?,
            flags: task.integer("flags")?,
            uids: [
                cred.integer("uid")?,
                cred.integer("euid")?,
                cred.integer("suid")?,
                cred.integer("fsuid")?,
            ],
            permitted: cred.integer("cap_permitted")?,
            effective: cred.integer("cap_effective")?,
            inheritable: cred.integer("cap_inheritable")?,
            account: cred.integer("user")?,
            account_uid: kernel.integer("user_struct.uid")?,
            namespace: cred.integer("user_ns")?,
            first_namespace: kernel.symbols.require("init_user_ns")?,
            init_task: kernel.symbols.require("init_task")?,
            mm: task.integer("mm")?,
            mm_namespace: kernel.integer("mm_struct.user_ns").ok(),
            auxiliary: auxiliary.offset(),
            auxiliary_pairs: (auxiliary.array()?.len / 2).min(MAX_AUXILIARY),
        })
    }
}

/// Reads the credentials of tasks, in one look.
pub struct CredentialsReader<'t, 'l, 'a> {
    tasks: &'t Tasks<'l, 'a>,
    layout: &'l CredentialsLayout,
}

impl<'l, 'a> Tasks<'l, 'a> {
    /// Their credentials, unless the kernel does not describe them.
    pub fn credentials(&self) -> Result<CredentialsReader<'_, 'l, 'a>, Missing> {
        Ok(CredentialsReader { tasks: self, layout: self.look.kernel.layout()? })
    }
}

impl CredentialsReader<'_, '_, '_> {
    /// The address of the kernel's own.
    pub fn of_kernel(&self) -> Result<VirtAddr, ReadError> {
        self.tasks.look.pointer(self.layout.init_task, self.layout.own)
    }

    /// Every task that the task list or the pid table has, with the tables that are damaged.
    pub fn bearers(&self) -> (Vec<Bearer>, Vec<(ProcessTable, Damage)>) {
        let (listed, numbered) = (self.tasks.list(), self.layout.pids.walk(self.tasks.look));
        let known: HashSet<VirtAddr> = listed.items.iter().map(|task| task.address).collect();
        let others = numbered.items.iter().filter(|entry| !known.contains(&entry.task));
        let others = others.filter_map(|entry| self.tasks.id(entry.task).ok());
        // One that cannot be read has just been freed.
        let all =
            listed.items.iter().copied().chain(others).filter_map(|task| self.bearer(task).ok());
        // Either table has every process that is not hidden.
        let damage =
            listed.damage.and(numbered.damage).map(|damage| (ProcessTable::PidTable, damage));
        (all.filter(|bearer| !bearer.own.is_null()).collect(), Vec::from_iter(damage))
    }

    fn bearer(&self, id: TaskId) -> Result<Bearer, ReadError> {
        let (look, layout, task) = (self.tasks.look, self.layout, id.address);
        let flags = look.integer(task, layout.flags)?;
        Ok(Bearer {
            task: id,
            own: look.pointer(task, layout.own)?,
            acting: look.pointer(task, layout.acting)?,
            is_at_rest: flags & ACTS_FOR_OTHERS == 0
                && look.integer(task, self.tasks.layout.state)? & 0x7f == TASK_INTERRUPTIBLE,
            is_kernel_thread: flags & PF_KTHREAD != 0,
        })
    }

    /// The credentials at an address.
    pub fn read(&self, at: VirtAddr) -> Result<Credentials, ReadError> {
        let (look, layout) = (self.tasks.look, self.layout);
        let [real, effective, saved, fsuid] =
            layout.uids.map(|uid| look.integer(at, uid).map(|uid| uid as u32));
        Ok(Credentials {
            uids: [real?, effective?, saved?],
            fsuid: fsuid?,
            capabilities: look.integer(at, layout.permitted)?
                | look.integer(at, layout.effective)?,
            inheritable: look.integer(at, layout.inheritable)?,
            is_global: look.pointer(at, layout.namespace)? == layout.first_namespace,
            account: look.pointer(at, layout.account)?,
        })
    }

    /// The user that the kernel charges for them, which every change of the real id changes too.
    pub fn account(&self, credentials: &Credentials) -> Result<u32, ReadError> {
        Ok(self.tasks.look.integer(credentials.account, self.layout.account_uid)? as u32)
    }

    /// The user as whom a task's program started, if that was with no privilege.
    pub fn unprivileged_start(&self, task: VirtAddr) -> Result<Option<u32>, Unreadable> {
        let (look, layout) = (self.tasks.look, self.layout);
        let mm = look.pointer(task, layout.mm)?;
        // The ids that it was given are those of the namespace in which it started.
        let is_global = |member| look.pointer(mm, member) == Ok(layout.first_namespace);
        if mm.is_null() || !layout.mm_namespace.is_none_or(is_global) {
            return Ok(None);
        }
        let words = look.pointers(mm + layout.auxiliary, 2 * layout.auxiliary_pairs)?;
        let value = |key| {
            words
                .as_chunks()
                .0
                .iter()
                .map(|&[key, value]| [key.0, value.0])
                .find(|pair| pair[0] == key)
        };
        Ok(match [AT_UID, AT_EUID, AT_SECURE].map(value) {
            [Some([_, uid]), Some([_, euid]), Some([_, 0])] if uid != 0 && euid != 0 => {
                Some(uid as u32)
            }
            _ => None,
        })
    }
}
