//! Reads a guest while one of its vCPUs waits.

use std::cell::RefCell;

use exoscope_linux::{Caller, Kernel, Look, LookError};
use exoscope_memory::x86_64::Context;
use exoscope_memory::{PAGE_SIZE, Reach, ReadPlan, Source, View, VirtAddr};

use crate::code::read_some;

/// One boot of a guest.
pub(crate) struct Sight<'a> {
    pub source: &'a Source,
    pub kernel: &'a Kernel,
    plan: RefCell<ReadPlan>,
}

impl<'a> Sight<'a> {
    pub fn new(source: &'a Source, kernel: &'a Kernel) -> Self {
        Self { source, kernel, plan: RefCell::default() }
    }

    /// For what every hit does.
    pub fn look<T>(&self, job: impl FnOnce(&Look<'_>) -> T) -> Result<T, LookError> {
        self.kernel.look(self.source, &mut self.plan.borrow_mut(), job)
    }

    /// For a job whose reads are not worth fetching again at each hit.
    pub fn look_once<T>(&self, job: impl FnOnce(&Look<'_>) -> T) -> Result<T, LookError> {
        self.kernel.look(self.source, &mut ReadPlan::default(), job)
    }

    /// For a job that does not depend on which kernel runs.
    #[inline]
    pub fn view<T>(&self, job: impl FnOnce(&View<'_>) -> T) -> T {
        job(&View::new(self.kernel.memory(self.source), &mut self.plan.borrow_mut()))
    }
}

/// Where bytes within one page lie, if a vCPU may touch them as they are. The kernel needs a flag for
/// a process's pages, which is left to the processor.
#[inline]
pub(crate) fn reach(view: &View<'_>, context: &Context, at: VirtAddr, len: usize) -> Option<Reach> {
    let reach = context.page_tables()?.reach(view, at).ok()?;
    (at.page_offset() + len as u64 <= PAGE_SIZE && reach.is_user == context.is_user)
        .then_some(reach)
}

/// A vCPU that waits at a breakpoint, before the instruction there.
pub struct Hit<'a> {
    pub(crate) sight: &'a Sight<'a>,
    pub(crate) vcpu: u32,
    pub(crate) context: &'a Context,
}

impl Hit<'_> {
    /// The hypervisor's number for the vCPU.
    pub fn vcpu(&self) -> u32 {
        self.vcpu
    }

    /// The instruction's address.
    pub fn address(&self) -> u64 {
        self.context.rip
    }

    /// RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI, and then R8 to R15.
    pub fn registers(&self) -> [u64; 16] {
        self.context.general
    }

    /// The first six integer arguments, if this is the start of a function.
    pub fn arguments(&self) -> [u64; 6] {
        self.context.arguments()
    }

    /// The thread that runs. It is not known in the first instructions of an entry to the kernel.
    pub fn caller(&self) -> Option<Caller> {
        self.sight.look(|look| look.caller(self.context).ok()).ok()?
    }

    /// Reads the memory of that thread's process or of the kernel, as far as its pages are present.
    /// Returns how many bytes that was.
    pub fn read(&self, address: u64, into: &mut [u8]) -> usize {
        let is_kernel = (address as i64) < 0;
        let tables = if is_kernel {
            Some(self.sight.kernel.page_tables)
        } else {
            self.context.page_tables()
        };
        tables.map_or(0, |tables| {
            self.sight.view(|view| read_some(view, tables, VirtAddr(address), into))
        })
    }
}
