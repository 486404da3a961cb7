//! Counters that move whenever a process starts, begins an exec, or is reaped.

use exoscope_memory::VirtAddr;

use super::Tasks;
use crate::kernel::Layout;
use crate::{Kernel, Missing, Unreadable};

struct ActivityLayout([VirtAddr; 3]);

impl Layout for ActivityLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let symbols = &kernel.symbols;
        // x86 numbers each address space, and an exec starts by making one.
        Ok(Self([
            symbols.require("total_forks")?,
            symbols.require("nr_threads")?,
            symbols.require("last_mm_ctx_id")?,
        ]))
    }
}

/// The low halves of those counters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Activity([u32; 3]);

impl Tasks<'_, '_> {
    /// While this stays the same, only an exec that has already begun can change the task list.
    pub fn activity(&self) -> Result<Activity, Unreadable> {
        let [forks, threads, spaces] =
            self.look.kernel.layout::<ActivityLayout>()?.0.map(|at| self.look.space.word(at));
        Ok(Activity([forks?, threads?, spaces?]))
    }
}
