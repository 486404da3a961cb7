//! `struct proc_inode`, which ties a file of `/proc` to its process.

use exoscope_memory::VirtAddr;
use exoscope_types::Integer;

use super::Files;
use crate::kernel::Layout;
use crate::{Kernel, Missing, ProcessName};

struct OwnerLayout {
    inode: u64,
    pid: Integer,
    first_task: Integer,
    link: u64,
}

impl Layout for OwnerLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let (pid, role) = (
            kernel.member("proc_inode.pid")?,
            kernel.types()?.enumerator("pid_type", "PIDTYPE_PID")?,
        );
        Ok(Self {
            inode: kernel.offset("proc_inode.vfs_inode")?,
            pid: pid.integer()?,
            first_task: pid
                .pointee()?
                .require("tasks")?
                .array()?
                .element(role)?
                .require("first")?
                .integer()?,
            link: kernel.member("task_struct.pid_links")?.array()?.element(role)?.offset(),
        })
    }
}

impl Files<'_, '_> {
    /// The process that a dentry of `/proc` tells of, with its id outside any container.
    pub fn owner_in_proc(&self, dentry: VirtAddr) -> Option<ProcessName> {
        let (look, layout) = (self.look, self.look.kernel.layout::<OwnerLayout>().ok()?);
        let pid = look.pointer(self.dentry(dentry).ok()?.inode - layout.inode, layout.pid).ok()?;
        look.tasks().ok()?.name(look.pointer(pid, layout.first_task).ok()? - layout.link).ok()
    }
}
