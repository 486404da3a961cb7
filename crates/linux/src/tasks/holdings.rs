//! What a process holds: its memory, its descriptors, its directories and its namespaces.

use exoscope_memory::{ReadError, VirtAddr};
use exoscope_types::Integer;

use super::process::PF_KTHREAD;
use super::{MAX_TASKS, TaskId, Tasks};
use crate::kernel::Layout;
use crate::{Kernel, Missing};

/// A thread that ends leaves the list at once, unless it is the first or is traced.
const THREADS_ASKED: usize = 16;

/// Where a process's structures are. None is null.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Holdings {
    /// The thread through which they were found, as it is now.
    pub task: TaskId,
    /// When the process started, in nanoseconds since boot. That thread may be younger.
    pub start_time: u64,
    /// Its `struct mm_struct`.
    pub memory: VirtAddr,
    /// Its `struct files_struct`.
    pub descriptors: VirtAddr,
    /// Its `struct fs_struct`.
    pub directories: VirtAddr,
    /// Its `struct nsproxy`.
    pub namespaces: VirtAddr,
}

struct HoldingsLayout {
    flags: Integer,
    pointers: [Integer; 4],
}

impl Layout for HoldingsLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let task = kernel.structure("task_struct")?;
        let [memory, descriptors, directories, namespaces] =
            ["mm", "files", "fs", "nsproxy"].map(|name| task.integer(name));
        Ok(Self {
            flags: task.integer("flags")?,
            pointers: [memory?, descriptors?, directories?, namespaces?],
        })
    }
}

impl Tasks<'_, '_> {
    /// What a process that was seen earlier holds, unless it has ended or is part of the kernel.
    pub fn holdings(&self, process: TaskId) -> Result<Option<Holdings>, Missing> {
        let layout = self.look.kernel.layout::<HoldingsLayout>()?;
        let is_kernels =
            self.look.integer(process.address, layout.flags).map(|flags| flags & PF_KTHREAD != 0);
        if is_kernels != Ok(false) || !self.is_alive(process) {
            return Ok(None);
        }
        let of =
            |task: TaskId| self.held_by(layout, task.address, process.start_time).ok().flatten();
        Ok(match of(process) {
            // The first thread may end and leave the others running, and `/proc` then shows nothing.
            None => {
                self.threads(process, MAX_TASKS - THREADS_ASKED)?.items.into_iter().find_map(of)
            }
            held => held,
        })
    }

    /// Whether a process still has these, and the same program. If not, they may have been freed.
    pub fn still_holds(&self, held: &Holdings) -> bool {
        let layout = self.look.kernel.layout::<HoldingsLayout>();
        layout.is_ok_and(|layout| {
            self.held_by(layout, held.task.address, held.start_time) == Ok(Some(*held))
        })
    }

    fn held_by(
        &self,
        layout: &HoldingsLayout,
        task: VirtAddr,
        start_time: u64,
    ) -> Result<Option<Holdings>, ReadError> {
        let id = self.id(task)?;
        let [memory, descriptors, directories, namespaces] =
            layout.pointers.map(|pointer| self.look.pointer(task, pointer));
        let all @ [memory, descriptors, directories, namespaces] =
            [memory?, descriptors?, directories?, namespaces?];
        let holdings =
            Holdings { task: id, start_time, memory, descriptors, directories, namespaces };
        Ok((!all.contains(&VirtAddr(0))).then_some(holdings))
    }
}
