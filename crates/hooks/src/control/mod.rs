//! Bare writes and events, for a program that sets its own traps and steps past them by itself.

mod qemu;
mod xen;

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut, Range};
use std::time::Duration;

use exoscope_memory::x86_64::{Context, INT3, RegisterSet};
use exoscope_memory::{PhysAddr, PhysicalMemory, Refusal, VirtAddr};
use exoscope_sources::{Cause, Door, MAX_READ, Rights};

/// A vCPU that waits for a [`Reply`].
pub struct Stopped {
    /// Why. It is never [`Cause::Unemulated`].
    pub cause: Cause,
    /// Its registers.
    pub registers: RegisterSet,
}

/// What a vCPU is to do before it runs on.
#[derive(Clone, Copy, Default)]
pub struct Reply {
    /// What becomes of its instruction.
    pub fate: Fate,
    /// Whether single steps begin, or end.
    pub toggles_steps: bool,
}

/// What becomes of the instruction at which a vCPU has stopped.
#[derive(Clone, Copy, Default)]
pub enum Fate {
    /// The processor runs whatever lies there now.
    #[default]
    Run,
    /// It is a breakpoint of the guest's own, which gets the exception.
    Reinject,
    /// It is emulated, whatever the rights of frames.
    Emulate,
    /// These bytes are emulated in its place.
    EmulateAs([u8; 16]),
    /// It is emulated, and given these bytes when it reads.
    EmulateReading([u8; MAX_READ]),
    /// It is emulated, and what it writes is dropped.
    EmulateWithoutWrites,
}

/// What is known of the page that is written to.
#[derive(Clone, Copy)]
pub enum Role {
    /// It can be executed, and the write starts at this address.
    Code(VirtAddr),
    /// It cannot.
    Data,
    /// Only its physical address is known.
    Unknown,
}

/// What each hypervisor does in its own way.
pub trait Driver: Send {
    /// Writes bytes that lie within one page.
    fn store(&mut self, at: PhysAddr, bytes: &[u8]) -> Result<(), Refusal>;

    /// Has vCPUs stop at a byte, as at an `int3`, until it is lifted or this process ends.
    fn plant(&mut self, at: PhysAddr, code: Option<VirtAddr>, original: u8) -> Result<(), Refusal>;

    /// Undoes that.
    fn lift(&mut self, at: PhysAddr, original: u8) -> Result<(), Refusal>;

    /// Says whether breakpoints are to be reported.
    fn report_breakpoints(&mut self, is_on: bool) -> Result<(), Refusal>;

    /// Fails unless vCPUs can be stepped.
    fn ensure_steps(&self) -> Result<(), Refusal>;

    /// Starts or ends a vCPU's single steps.
    fn step(&mut self, vcpu: u32, is_on: bool) -> Result<(), Refusal>;

    /// Sets what vCPUs may do to frames without stopping.
    fn set_rights(&mut self, frames: Range<u64>, rights: Rights) -> Result<(), Refusal>;

    /// Holds every vCPU still, or lets them run.
    fn hold(&mut self, is_held: bool) -> Result<(), Refusal>;

    /// A vCPU's registers, if this driver has them.
    fn registers(&mut self, vcpu: u32) -> Result<Option<RegisterSet>, Refusal>;

    /// Changes a vCPU's registers.
    fn change(&mut self, vcpu: u32, change: &dyn Fn(&mut Context)) -> Result<(), Refusal>;

    /// How many vCPUs wait to be heard.
    fn pending(&mut self) -> Result<usize, Refusal>;

    /// Waits for a vCPU to stop. It may return early with none.
    fn wait(
        &mut self,
        memory: &dyn PhysicalMemory,
        limit: Duration,
    ) -> Result<Option<Stopped>, Refusal>;

    /// Answers the vCPU that has stopped. Even after an error, it runs on.
    fn reply(&mut self, memory: &dyn PhysicalMemory, reply: Reply) -> Result<(), Refusal>;

    /// Leaves the guest without breakpoints, steps and rights of ours.
    fn close(self: Box<Self>) -> Result<(), Refusal>;
}

/// A guest that may be changed. Dropping it removes its breakpoints, and so does this process's death.
pub struct Control {
    driver: Box<dyn Driver>,
    has_events: bool,
    /// The guest's own byte beneath each breakpoint.
    planted: BTreeMap<PhysAddr, u8>,
}

impl Control {
    /// Takes a guest. With events, or on QEMU, it then has no other tracer.
    pub fn open(door: &Door, has_events: bool) -> Result<Self, Refusal> {
        let driver: Box<dyn Driver> = match door {
            Door::Qemu(door) => Box::new(qemu::Qemu::start(door)?),
            Door::Xen(door) => Box::new(xen::Xen::start(door, has_events)?),
        };
        Ok(Self { driver, has_events, planted: BTreeMap::new() })
    }

    /// Whether it has any breakpoints, which reads do not show by themselves.
    #[inline]
    pub fn has_breakpoints(&self) -> bool {
        !self.planted.is_empty()
    }

    /// Puts its breakpoints into bytes that were read from here.
    pub fn show(&self, at: PhysAddr, bytes: &mut [u8]) {
        for (&place, _) in self.planted.range(at..at + bytes.len() as u64) {
            bytes[(place - at) as usize] = INT3;
        }
    }

    /// Writes `new` over `old`, which lie within one page. With events, a write that only puts an
    /// `int3` into code sets a breakpoint.
    pub fn write(
        &mut self,
        at: PhysAddr,
        role: Role,
        old: &mut [u8],
        new: &[u8],
    ) -> Result<(), Refusal> {
        let covered = Vec::from_iter(
            self.planted.range(at..at + new.len() as u64).map(|(&place, &byte)| (place, byte)),
        );
        for (place, original) in covered {
            let index = (place - at) as usize;
            old[index] = INT3;
            if new[index] != INT3 {
                self.driver.lift(place, original)?;
                self.planted.remove(&place);
                old[index] = original;
            }
        }
        let changed = Vec::from_iter((0..new.len()).filter(|&index| old[index] != new[index]));
        let code =
            |index| if let Role::Code(start) = role { Some(start + index as u64) } else { None };
        if let [index] = changed[..]
            && new[index] == INT3
            && self.has_events
            && !matches!(role, Role::Data)
        {
            self.driver.plant(at + index as u64, code(index), old[index])?;
            self.planted.insert(at + index as u64, old[index]);
            return Ok(());
        }
        // Code that is left as it was needs no write. Data may have changed since it was read.
        if changed.is_empty() && matches!(role, Role::Code(_)) {
            return Ok(());
        }
        let is_free = |index: &usize| !self.planted.contains_key(&(at + *index as u64));
        for run in Vec::from_iter((0..new.len()).filter(is_free)).chunk_by(|a, b| a + 1 == *b) {
            self.driver.store(at + run[0] as u64, &new[run[0]..run[0] + run.len()])?;
        }
        Ok(())
    }

    /// Lets the guest go, and fails unless that is known to have worked.
    pub fn close(self) -> Result<(), Refusal> {
        self.driver.close()
    }
}

impl Deref for Control {
    type Target = dyn Driver;

    fn deref(&self) -> &Self::Target {
        &*self.driver
    }
}

impl DerefMut for Control {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut *self.driver
    }
}
