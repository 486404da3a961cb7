//! The task on a vCPU that has stopped, and the system call that it makes. Nothing here allocates.

use exoscope_memory::VirtAddr;
use exoscope_memory::x86_64::Context;
use exoscope_types::Integer;

use crate::kernel::Layout;
use crate::{GuestText, Kernel, Look, Missing, Unreadable};

/// In `thread_info.status`, for the length of a 32-bit system call.
const TS_COMPAT: u64 = 0x2;

struct CurrentLayout {
    /// Per CPU.
    task: VirtAddr,
    pid: Integer,
    tid: Integer,
    name: u64,
    leader: Integer,
    exit_state: Integer,
    status: Integer,
    credentials: Integer,
    uid: Integer,
    /// Where `pt_regs` has a call's arguments: those of 64-bit calls, and those of 32-bit ones.
    arguments: [[u64; 6]; 2],
}

impl Layout for CurrentLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let (task, registers) = (kernel.structure("task_struct")?, kernel.structure("pt_regs")?);
        let places = |names: [&str; 6]| -> Result<[u64; 6], Missing> {
            let mut offsets = [0; 6];
            for (offset, name) in offsets.iter_mut().zip(names) {
                *offset = registers.offset(name)?;
            }
            Ok(offsets)
        };
        Ok(Self {
            // From Linux 6.2 to 6.14 it is part of a structure.
            task: match kernel.symbols.address("pcpu_hot") {
                Some(hot) => hot + kernel.offset("pcpu_hot.current_task")?,
                None => kernel.symbols.require("current_task")?,
            },
            pid: task.integer("tgid")?,
            tid: task.integer("pid")?,
            name: task.offset("comm")?,
            leader: task.integer("group_leader")?,
            exit_state: task.integer("exit_state")?,
            status: task.integer("thread_info.status")?,
            credentials: task.integer("real_cred")?,
            uid: kernel.integer("cred.uid")?,
            arguments: [
                places(["di", "si", "dx", "r10", "r8", "r9"])?,
                places(["bx", "cx", "dx", "si", "di", "bp"])?,
            ],
        })
    }
}

/// The thread that has hit a breakpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Caller {
    /// Its process id, as seen from outside any container.
    pub pid: u32,
    /// Its thread id.
    pub tid: u32,
    /// Its real user id.
    pub uid: u32,
    /// The address of its `task_struct`.
    pub address: u64,
    name: [u8; 16],
}

impl Caller {
    /// The first 15 bytes of its name.
    pub fn name(&self) -> GuestText {
        GuestText::from_c(&self.name)
    }

    /// Whether it has this name, as far as the kernel keeps one.
    pub fn is_named(&self, name: &str) -> bool {
        let own = self.name[..15].iter().take_while(|&&byte| byte != 0);
        own.eq(name.as_bytes().iter().take(15))
    }
}

impl Look<'_> {
    /// Fails unless the kernel says enough of itself for the functions below.
    pub fn ensure_callers(&self) -> Result<(), Missing> {
        self.kernel.layout::<CurrentLayout>().map(drop)
    }

    /// The thread that runs on a vCPU.
    pub fn caller(&self, context: &Context) -> Result<Caller, Unreadable> {
        let layout = self.kernel.layout::<CurrentLayout>()?;
        let base = if context.is_user { context.other_gs_base } else { context.gs_base };
        let task = self.follow(layout.task + base)?;
        let mut name = [0; 16];
        self.space.read(task + layout.name, &mut name)?;
        Ok(Caller {
            pid: self.integer(task, layout.pid)? as u32,
            tid: self.integer(task, layout.tid)? as u32,
            uid: self.integer(self.pointer(task, layout.credentials)?, layout.uid)? as u32,
            address: task.0,
            name,
        })
    }

    /// Whether a thread that was seen earlier has exited.
    pub fn has_exited(&self, caller: &Caller) -> bool {
        let (task, layout) = (VirtAddr(caller.address), self.kernel.layout::<CurrentLayout>());
        layout.is_ok_and(|layout| {
            self.integer(task, layout.pid) != Ok(caller.pid.into())
                || self.integer(task, layout.exit_state) != Ok(0)
        })
    }

    /// The first thread of a thread's process.
    pub fn leader(&self, caller: &Caller) -> Result<VirtAddr, Unreadable> {
        Ok(self.pointer(VirtAddr(caller.address), self.kernel.layout::<CurrentLayout>()?.leader)?)
    }

    /// Whether a thread's system call is a 32-bit one, and its arguments, from its `pt_regs`.
    pub fn syscall_arguments(
        &self,
        caller: &Caller,
        registers: VirtAddr,
    ) -> Result<(bool, [u64; 6]), Unreadable> {
        let layout = self.kernel.layout::<CurrentLayout>()?;
        let is_32_bit = self.integer(VirtAddr(caller.address), layout.status)? & TS_COMPAT != 0;
        // A call that takes no argument is not told where they are.
        let read = |offset| self.space.word(registers + offset).unwrap_or(0);
        Ok((is_32_bit, layout.arguments[usize::from(is_32_bit)].map(read)))
    }
}
