use crate::{Module, Process, TaskId};

/// A change that a breakpoint has caught as it happened, however brief its result.
#[derive(Clone, Debug)]
pub enum Happening {
    /// A process has replaced its program.
    Exec(TaskId, Process),
    /// The last thread of a process is exiting.
    Exit(TaskId, Process),
    /// A module is about to run its first code.
    ModuleLoad(Module),
}
