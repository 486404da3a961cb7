//! QEMU gives a real `int3` to the guest, so each becomes a breakpoint of its stub's.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::{Duration, Instant};

use exoscope_memory::x86_64::{Context, RegisterSet};
use exoscope_memory::{Glance, PhysAddr, PhysicalMemory, ReadPlan, Refusal, View, VirtAddr};
use exoscope_sources::{Cause, Kind, Rights, Stub, StubDoor};
use foldhash::HashMap;

use super::{Driver, Fate, Reply, Stopped};
use crate::code::Code;

pub(super) struct Qemu {
    stub: Stub,
    /// The physical address that each breakpoint is meant for. The stub stops every process there.
    breakpoints: HashMap<VirtAddr, (PhysAddr, Kind)>,
    reports_breakpoints: bool,
    stepping: BTreeSet<u32>,
    /// The vCPU that was last told to step. They take turns.
    stepper: u32,
    is_held: bool,
    /// The vCPU that waits for a reply, and whether it is at a breakpoint.
    stopped: Option<(u32, bool)>,
}

impl Qemu {
    pub fn start(door: &StubDoor) -> Result<Self, Refusal> {
        let mut qemu = Self {
            stub: door.open(None)?,
            breakpoints: HashMap::default(),
            reports_breakpoints: false,
            stepping: BTreeSet::new(),
            stepper: 0,
            is_held: false,
            stopped: None,
        };
        qemu.let_run().map(|()| qemu)
    }

    /// Each order stops the guest. A step begins only in a wait, which will hear of its end.
    fn let_run(&mut self) -> Result<(), Refusal> {
        let must_stay = self.is_held || self.stopped.is_some() || !self.stepping.is_empty();
        if must_stay { Ok(()) } else { self.stub.proceed(None) }
    }

    fn order<T>(
        &mut self,
        order: impl FnOnce(&mut Self) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let outcome = order(self);
        self.let_run().and(outcome)
    }

    fn insert(&mut self, code: VirtAddr, at: PhysAddr, original: u8) -> Result<Kind, Refusal> {
        if self.stub.insert(code, Kind::Hardware)? {
            return Ok(Kind::Hardware);
        }
        // KVM would write the `int3` into whichever process runs.
        if (code.0 as i64) < 0 {
            self.stub.note_patch(at, Some(original))?;
            if self.stub.insert(code, Kind::Software)? {
                return Ok(Kind::Software);
            }
        }
        Err(Refusal::new(
            format!("QEMU sets no breakpoint at {code}"),
            "KVM has four for processes; set fewer",
        ))
    }

    /// The breakpoint that a vCPU is at, if it is to be reported.
    fn breakpoint_of(&self, memory: &dyn PhysicalMemory, context: &Context) -> Option<Cause> {
        let &(at, _) =
            self.breakpoints.get(&VirtAddr(context.rip)).filter(|_| self.reports_breakpoints)?;
        let found = Glance::new(memory).translate(context.page_tables()?, VirtAddr(context.rip));
        (found == Ok(at)).then_some(Cause::Breakpoint(at, 1))
    }

    /// Has a vCPU run the instruction beneath its breakpoint, while the others stand still.
    fn pass(&mut self, vcpu: u32, code: VirtAddr) -> Result<(), Refusal> {
        let Some(&(_, kind)) = self.breakpoints.get(&code) else { return Ok(()) };
        self.stub.remove(code, kind)?;
        self.stub.step_vcpu(vcpu)?;
        self.stub.insert(code, kind).map(drop)
    }

    fn report(&mut self, vcpu: u32, cause: Cause) -> Result<Option<Stopped>, Refusal> {
        self.stopped = Some((vcpu, cause != Cause::Step));
        Ok(Some(Stopped { cause, registers: self.stub.registers(vcpu)?.1 }))
    }

    fn carry_out(
        &mut self,
        memory: &dyn PhysicalMemory,
        vcpu: u32,
        fate: Fate,
    ) -> Result<(), Refusal> {
        if let Fate::Run = fate {
            return Ok(());
        }
        let (context, _) = self.stub.registers(vcpu)?;
        let is_as_it_lies = match fate {
            Fate::EmulateAs(bytes) => context.page_tables().is_some_and(|tables| {
                let mut plan = ReadPlan::default();
                let code = Code::read(
                    &View::new(memory, &mut plan),
                    tables,
                    VirtAddr(context.rip),
                    context.is_64_bit,
                );
                code.is_some_and(|code| bytes.starts_with(&code.bytes[..code.instruction.len()]))
            }),
            fate => matches!(fate, Fate::Reinject | Fate::Emulate),
        };
        self.pass(vcpu, VirtAddr(context.rip))?;
        let refusal = || {
            Refusal::new(
                "QEMU can only run the instruction that lies beneath a breakpoint",
                "that takes Xen",
            )
        };
        is_as_it_lies.then_some(()).ok_or_else(refusal)
    }
}

impl Driver for Qemu {
    fn store(&mut self, at: PhysAddr, bytes: &[u8]) -> Result<(), Refusal> {
        self.order(|qemu| qemu.stub.store_physical(at, bytes))
    }

    fn plant(&mut self, at: PhysAddr, code: Option<VirtAddr>, original: u8) -> Result<(), Refusal> {
        let code = code.filter(|code| !self.breakpoints.contains_key(code)).ok_or_else(|| {
            let hint = "write it by a virtual address, and only in one process at a time";
            Refusal::new(
                format!("on QEMU, an int3 at {at} needs a virtual address of its own"),
                hint,
            )
        })?;
        let kind = self.order(|qemu| qemu.insert(code, at, original))?;
        self.breakpoints.insert(code, (at, kind));
        Ok(())
    }

    fn lift(&mut self, at: PhysAddr, _: u8) -> Result<(), Refusal> {
        let found = self.breakpoints.extract_if(|_, breakpoint| breakpoint.0 == at).next();
        found.map_or(Ok(()), |(code, (_, kind))| {
            self.order(|qemu| qemu.stub.remove(code, kind)).map(drop)
        })
    }

    fn report_breakpoints(&mut self, is_on: bool) -> Result<(), Refusal> {
        self.reports_breakpoints = is_on;
        Ok(())
    }

    fn ensure_steps(&self) -> Result<(), Refusal> {
        Ok(())
    }

    fn step(&mut self, vcpu: u32, is_on: bool) -> Result<(), Refusal> {
        self.order(|qemu| {
            // This fails for a vCPU that is not there.
            qemu.stub.registers(vcpu)?;
            _ = if is_on { qemu.stepping.insert(vcpu) } else { qemu.stepping.remove(&vcpu) };
            Ok(())
        })
    }

    fn set_rights(&mut self, _: Range<u64>, _: Rights) -> Result<(), Refusal> {
        Err(Refusal::new(
            "QEMU has no events for a page's reads, writes or fetches",
            "they take Xen on an Intel processor",
        ))
    }

    fn hold(&mut self, is_held: bool) -> Result<(), Refusal> {
        self.is_held = is_held;
        self.order(|qemu| qemu.stub.halt())
    }

    fn registers(&mut self, vcpu: u32) -> Result<Option<RegisterSet>, Refusal> {
        self.order(|qemu| Ok(Some(qemu.stub.registers(vcpu)?.1)))
    }

    fn change(&mut self, vcpu: u32, change: &dyn Fn(&mut Context)) -> Result<(), Refusal> {
        self.order(|qemu| {
            let (mut context, _) = qemu.stub.registers(vcpu)?;
            change(&mut context);
            qemu.stub.set_registers(vcpu, &context)
        })
    }

    fn pending(&mut self) -> Result<usize, Refusal> {
        self.stub.has_news().map(Into::into)
    }

    fn wait(
        &mut self,
        memory: &dyn PhysicalMemory,
        limit: Duration,
    ) -> Result<Option<Stopped>, Refusal> {
        if self.is_held {
            std::thread::sleep(limit);
            return Ok(None);
        }
        let deadline = Instant::now() + limit;
        let next = self.stepping.range(self.stepper + 1..).chain(&self.stepping).next().copied();
        let step = next.filter(|_| !self.stub.is_stepping());
        if let Some(vcpu) = step {
            self.stepper = vcpu;
            // A step would run past a breakpoint.
            if !self.breakpoints.is_empty() {
                let (context, _) = self.stub.registers(vcpu)?;
                if let Some(cause) = self.breakpoint_of(memory, &context) {
                    return self.report(vcpu, cause);
                }
            }
            self.stub.halt()?;
        }
        self.stub.proceed(step)?;
        let is_step = self.stub.is_stepping();
        let Some((vcpu, context)) = self.stub.wait_until(Some(deadline))? else { return Ok(None) };
        match if is_step { Some(Cause::Step) } else { self.breakpoint_of(memory, &context) } {
            Some(cause) => self.report(vcpu, cause),
            None => self.order(|qemu| qemu.pass(vcpu, VirtAddr(context.rip))).map(|()| None),
        }
    }

    fn reply(&mut self, memory: &dyn PhysicalMemory, reply: Reply) -> Result<(), Refusal> {
        let Some((vcpu, is_at_breakpoint)) = self.stopped.take() else { return Ok(()) };
        if reply.toggles_steps && !self.stepping.remove(&vcpu) {
            self.stepping.insert(vcpu);
        }
        self.order(
            |qemu| if is_at_breakpoint { qemu.carry_out(memory, vcpu, reply.fate) } else { Ok(()) },
        )
    }

    fn close(self: Box<Self>) -> Result<(), Refusal> {
        self.stub.close()
    }
}
