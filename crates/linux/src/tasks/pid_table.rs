//! The first pid namespace's table of `struct pid`, from which `/proc` is made.

use exoscope_memory::{ReadError, VirtAddr};
use exoscope_types::Integer;

use super::MAX_TASKS;
use crate::xarray::XarrayLayout;
use crate::{Damage, Kernel, Look, Missing, Walk};

/// `PID_MAX_LIMIT`, and the inner nodes above that many.
const MAX_SLOTS: usize = (4 << 20) + (1 << 17);

pub(super) struct PidTableLayout {
    table: VirtAddr,
    xarray: XarrayLayout,
    as_thread: Role,
    as_process: Role,
    own_pid: Integer,
}

/// How a `struct pid` leads to the task that uses it in one role.
struct Role {
    first: Integer,
    link: u64,
}

/// A task that can be found by its id.
#[derive(Clone, Copy)]
pub(super) struct Numbered {
    pub task: VirtAddr,
    pub is_process: bool,
}

impl PidTableLayout {
    pub fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let task = kernel.structure("task_struct")?;
        let own_pid = task.require("thread_pid")?;
        let role = |name| -> Result<Role, Missing> {
            let index = kernel.types()?.enumerator("pid_type", name)?;
            Ok(Role {
                first: own_pid
                    .pointee()?
                    .require("tasks")?
                    .array()?
                    .element(index)?
                    .require("first")?
                    .integer()?,
                link: task.require("pid_links")?.array()?.element(index)?.offset(),
            })
        };
        Ok(Self {
            table: kernel.symbols.require("init_pid_ns")?
                + kernel.structure("pid_namespace")?.offset("idr.idr_rt")?,
            xarray: XarrayLayout::resolve(kernel)?,
            as_thread: role("PIDTYPE_PID")?,
            as_process: role("PIDTYPE_TGID")?,
            own_pid: own_pid.integer()?,
        })
    }

    pub fn walk(&self, look: &Look<'_>) -> Walk<Numbered> {
        Walk::gather(|items| {
            self.xarray.walk(look, self.table, MAX_SLOTS, |pid| {
                if items.len() >= MAX_TASKS {
                    return Err(Damage::TooLong(MAX_TASKS));
                }
                // An id may outlive its task as a session's, and a freed task does not point back.
                if let Some(task) = self.as_thread.task(look, pid)?
                    && look.pointer(task, self.own_pid)? == pid
                {
                    items.push(Numbered {
                        task,
                        is_process: self.as_process.task(look, pid)? == Some(task),
                    });
                }
                Ok(())
            })
        })
    }
}

impl Role {
    fn task(&self, look: &Look<'_>, pid: VirtAddr) -> Result<Option<VirtAddr>, ReadError> {
        let node = look.pointer(pid, self.first)?;
        Ok((!node.is_null()).then(|| node - self.link))
    }
}
