//! Whether a process has run. One that has not cannot have changed what it holds.

use exoscope_memory::{ReadError, Record, VirtAddr};
use exoscope_types::Integer;

use super::TaskLayout;
use super::{TaskId, Tasks};
use crate::kernel::Layout;
use crate::list::EmbeddedList;
use crate::{Kernel, Missing, Walk};

/// A process, and how much it has run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Motion {
    /// The process.
    pub task: TaskId,
    /// A number that has changed by the next timer tick after it ran. `None` if it has more threads
    /// than one, since each counts for itself. Zero if it has no memory, as in a kernel thread.
    pub odometer: Option<u64>,
}

struct MotionLayout {
    list: EmbeddedList,
    /// Its switches and its time. These lie close to the members that identify it.
    counters: [Integer; 4],
    neighbours: [Integer; 2],
    memory: Integer,
    on_cpu: Option<Integer>,
}

impl Layout for MotionLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let task = kernel.structure("task_struct")?;
        let [yields, preemptions, user, system] =
            ["nvcsw", "nivcsw", "utime", "stime"].map(|name| task.integer(name));
        let counters = [yields?, preemptions?, user?, system?];
        let neighbours = [task.integer("thread_node.next")?, task.integer("thread_node.prev")?];
        let memory = task.integer("mm")?;
        let id = kernel.layout::<TaskLayout>()?;
        let members =
            counters.iter().chain(&neighbours).chain([&memory, &id.pid, &id.start_time, &id.execs]);
        let offsets: Vec<u64> =
            members.map(|member| member.offset).chain([id.in_exec.offset]).collect();
        Ok(Self {
            list: id.list.embedded(id.link, &offsets),
            counters,
            neighbours,
            memory,
            // A kernel for one processor lacks it.
            on_cpu: task.integer("on_cpu").ok(),
        })
    }
}

impl Tasks<'_, '_> {
    /// The processes on the task list.
    pub fn motions(&self) -> Result<Walk<Motion>, Missing> {
        let layout = self.look.kernel.layout::<MotionLayout>()?;
        Ok(self.walk(&layout.list, |task| self.motion_of(layout, task)))
    }

    /// The odometer of a task that is on no processor. While it stays the same, the task has not
    /// run a single instruction.
    pub fn odometer_at_rest(&self, task: VirtAddr) -> Option<u64> {
        let layout = self.look.kernel.layout::<MotionLayout>().ok()?;
        // A switch is counted before the task leaves its processor.
        if self.look.integer(task, layout.on_cpu?).ok()? != 0 {
            return None;
        }
        self.motion_of(layout, &self.look.space.record(task, &layout.list.fields)).ok()?.odometer
    }

    #[inline(always)]
    fn motion_of(&self, layout: &MotionLayout, task: &Record<'_, '_>) -> Result<Motion, ReadError> {
        let field = |member| self.look.field(task, member);
        let add = |sum: u64, &counter| Ok(sum.wrapping_add(field(counter)?));
        let has_memory = field(layout.memory)? != 0;
        let odometer = if has_memory { layout.counters.iter().try_fold(1, add)? } else { 0 };
        // An only thread has the head of the list on both sides.
        let is_alone = field(layout.neighbours[0])? == field(layout.neighbours[1])?;
        Ok(Motion { task: self.id_of(task)?, odometer: is_alone.then_some(odometer) })
    }
}
