//! `struct proc_inode`, which ties a file of `/proc` to its process.

use exoscope_memory::VirtAddr;
use exoscope_types::Integer;

use super::Files;
use crate::kernel::Layout;
use crate::tasks::PidRole;
use crate::{Kernel, Missing, ProcessName};

struct OwnerLayout {
    inode: u64,
    pid: Integer,
    as_thread: PidRole,
}

impl Layout for OwnerLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        Ok(Self {
            inode: kernel.offset("proc_inode.vfs_inode")?,
            pid: kernel.integer("proc_inode.pid")?,
            as_thread: PidRole::resolve(kernel, "PIDTYPE_PID")?,
        })
    }
}

impl Files<'_, '_> {
    /// The process that a dentry of `/proc` tells of, with its id outside any container.
    pub fn owner_in_proc(&self, dentry: VirtAddr) -> Option<ProcessName> {
        let (look, layout) = (self.look, self.look.kernel.layout::<OwnerLayout>().ok()?);
        let pid = look.pointer(self.dentry(dentry).ok()?.inode - layout.inode, layout.pid).ok()?;
        look.tasks().ok()?.name(layout.as_thread.task(look, pid).ok()??).ok()
    }
}
