//! The first pid namespace's table of `struct pid`, from which `/proc` is made.

use exoscope_memory::{ReadError, VirtAddr};
use exoscope_types::Integer;

use super::MAX_TASKS;
use crate::xarray::XarrayLayout;
use crate::{Damage, Kernel, Look, Missing, Walk};

/// `PID_MAX_LIMIT`, and the inner nodes above that many.
const MAX_SLOTS: usize = (4 << 20) + (1 << 17);
/// Linux gives the hash table 4,096 chains at most, unless it is patched.
const MAX_HASH_BITS: u32 = 20;

pub(super) struct PidTableLayout {
    table: Table,
    as_thread: Role,
    /// Before Linux 4.19 it has none, and a process is a task that leads its group.
    as_process: Result<Role, Integer>,
    own_pid: Integer,
}

enum Table {
    Tree(VirtAddr, XarrayLayout),
    /// Before Linux 4.15 one hash table serves all namespaces.
    Hash {
        chains: VirtAddr,
        bits: VirtAddr,
        link: u64,
        namespace: (Integer, VirtAddr),
    },
}

/// How a `struct pid` leads to the task that uses it in one role.
pub(crate) struct Role {
    first: Integer,
    link: u64,
}

/// A task that can be found by its id.
#[derive(Clone, Copy)]
pub(super) struct Numbered {
    pub task: VirtAddr,
    pub is_process: bool,
}

/// A task's pointer to its own `struct pid`.
pub(super) fn own_pid(kernel: &Kernel) -> Result<Integer, Missing> {
    match kernel.member("task_struct.pids") {
        Ok(links) => Ok(links.array()?.element(0)?.require("pid")?.integer()?),
        Err(_) => kernel.integer("task_struct.thread_pid"),
    }
}

impl PidTableLayout {
    pub fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let (symbols, first_namespace) = (&kernel.symbols, kernel.symbols.require("init_pid_ns")?);
        let table = match kernel.offset("upid.pid_chain") {
            Ok(chain) => {
                let number = kernel.member("pid.numbers")?.array()?.element(0)?;
                Table::Hash {
                    chains: symbols.require("pid_hash")?,
                    bits: symbols.require("pidhash_shift")?,
                    link: number.offset() + chain,
                    namespace: (number.require("ns")?.integer()?, first_namespace),
                }
            }
            Err(_) => Table::Tree(
                first_namespace + kernel.offset("pid_namespace.idr.idr_rt")?,
                XarrayLayout::resolve(kernel)?,
            ),
        };
        let as_process = match kernel.member("task_struct.pids") {
            Ok(_) => Err(kernel.integer("task_struct.group_leader")?),
            Err(_) => Ok(Role::resolve(kernel, "PIDTYPE_TGID")?),
        };
        Ok(Self {
            table,
            as_thread: Role::resolve(kernel, "PIDTYPE_PID")?,
            as_process,
            own_pid: own_pid(kernel)?,
        })
    }

    pub fn walk(&self, look: &Look<'_>) -> Walk<Numbered> {
        Walk::gather(|items| {
            self.table.walk(look, |pid| {
                if items.len() >= MAX_TASKS {
                    return Err(Damage::TooLong(MAX_TASKS));
                }
                // An id may outlive its task as a session's, and a freed task does not point back.
                if let Some(task) = self.as_thread.task(look, pid)?
                    && look.pointer(task, self.own_pid)? == pid
                {
                    let leader = match &self.as_process {
                        Ok(role) => role.task(look, pid)?,
                        Err(leader) => Some(look.pointer(task, *leader)?),
                    };
                    items.push(Numbered { task, is_process: leader == Some(task) });
                }
                Ok(())
            })
        })
    }
}

impl Table {
    fn walk(
        &self,
        look: &Look<'_>,
        mut visit: impl FnMut(VirtAddr) -> Result<(), Damage>,
    ) -> Result<(), Damage> {
        match *self {
            Self::Tree(root, ref xarray) => xarray.walk(look, root, MAX_SLOTS, visit),
            Self::Hash { chains, bits, link, namespace: (namespace, first) } => {
                let (chains, bits, mut left) =
                    (look.follow(chains)?, look.space.word::<u32>(bits)?, MAX_SLOTS);
                let heads = look.pointers(chains, 1 << bits.min(MAX_HASH_BITS))?;
                heads.into_iter().try_for_each(|head| {
                    look.each_chained(head, MAX_SLOTS, |node| {
                        left = left.checked_sub(1).ok_or(Damage::TooLong(MAX_SLOTS))?;
                        if look.pointer(node - link, namespace)? == first {
                            visit(node - link)?;
                        }
                        Ok(look.follow(node)?)
                    })
                })
            }
        }
    }
}

impl Role {
    pub fn resolve(kernel: &Kernel, name: &str) -> Result<Self, Missing> {
        let index = kernel.types().enumerator("pid_type", name)?;
        // An older task has the pointer to the pid behind each link.
        let links = kernel
            .member("task_struct.pids")
            .or_else(|_| kernel.member("task_struct.pid_links"))?;
        Ok(Self {
            first: kernel
                .member("pid.tasks")?
                .array()?
                .element(index)?
                .require("first")?
                .integer()?,
            link: links.array()?.element(index)?.offset(),
        })
    }

    pub fn task(&self, look: &Look<'_>, pid: VirtAddr) -> Result<Option<VirtAddr>, ReadError> {
        let node = look.pointer(pid, self.first)?;
        Ok((!node.is_null()).then(|| node - self.link))
    }
}
