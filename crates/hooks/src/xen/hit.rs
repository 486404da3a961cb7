//! A vCPU at an `int3`, and the five ways to run the instruction beneath.

use exoscope_memory::x86_64::{Context, INT3};
use exoscope_memory::{PhysAddr, Refusal, VirtAddr};
use exoscope_sources::{Action, Answer, View};

use super::{Emulated, Xen, split};
use crate::Method;
use crate::backend::{Key, Stop};
use crate::code::Code;
use crate::sight::{Sight, reach};
use crate::skip::Data;

/// The memory of a vCPU, for instructions that only load.
struct Loads<'a> {
    xen: &'a Xen,
    sight: &'a Sight<'a>,
    context: &'a Context,
}

impl Data for Loads<'_> {
    #[inline]
    fn load(&mut self, at: VirtAddr, into: &mut [u8]) -> bool {
        self.sight.view(|view| {
            let found =
                reach(view, self.context, at, into.len()).filter(|reach| reach.loads_plainly);
            let found = found.filter(|reach| !self.xen.monitor.is_shadow(split(reach.at).0));
            found.is_some_and(|reach| view.read(reach.at, into).is_ok())
        })
    }

    fn store(&mut self, _: VirtAddr, _: &[u8]) -> bool {
        false
    }
}

impl Xen {
    #[inline]
    pub(super) fn on_breakpoint(
        &mut self,
        sight: &Sight<'_>,
        at: PhysAddr,
        len: u8,
    ) -> Result<Option<Stop>, Refusal> {
        // Behind a prefix, our `int3` would stop a vCPU at another address.
        if len == 1 && self.trap(at).is_some_and(|trap| trap.is_armed) {
            return Ok(Some(Stop {
                key: Key(at.0),
                vcpu: self.request.vcpu(),
                context: self.request.context(),
            }));
        }
        // One of ours may have been removed since the vCPU met it.
        let (frame, offset) = split(at);
        let byte = match self.pages.get(&frame) {
            Some(page) => Ok(page.byte(offset)),
            None => sight.view(|view| view.word(at)),
        };
        if len != 1 || !byte.is_ok_and(|byte| byte != INT3) {
            self.monitor.inject(self.request.vcpu(), Some(len))?;
        }
        self.answer(Action::Run).map(|()| None)
    }

    #[inline]
    pub(super) fn run_instruction(
        &mut self,
        sight: &Sight<'_>,
        at: PhysAddr,
        context: &Context,
    ) -> Result<(), Refusal> {
        let Some(trap) = self.trap(at) else { return self.answer(Action::Run) };
        if trap.straddles() || !context.is_64_bit {
            let read = |tables| {
                sight
                    .view(|view| Code::read(view, tables, VirtAddr(context.rip), context.is_64_bit))
            };
            let (code, wanted) =
                (context.page_tables().and_then(read).unwrap_or(trap.code), trap.wanted);
            return self.run_by(self.plan.method(&code, wanted), sight, at, code, context);
        }
        self.run_by(trap.method, sight, at, trap.code, context)
    }

    #[inline]
    fn run_by(
        &mut self,
        mut method: Method,
        sight: &Sight<'_>,
        at: PhysAddr,
        code: Code,
        context: &Context,
    ) -> Result<(), Refusal> {
        if code.is_int3() {
            self.monitor.inject(self.request.vcpu(), Some(1))?;
            return self.answer(Action::Run);
        }
        if method == Method::Skip {
            let (mut after, mut loads) = (*context, Loads { xen: self, sight, context });
            if code.skip.is_some_and(|skip| skip.run(&mut after, &mut loads)) {
                return self.answer(Action::Done(&after));
            }
            method = self.plan.without_skip(&code);
        }
        if method == Method::Emulation {
            self.vcpu().emulates = Some(Emulated::Trap(at));
            return self.answer(Action::EmulateAs(&code.bytes));
        }
        self.step_by(method, at)
    }

    pub(super) fn step_by(&mut self, method: Method, at: PhysAddr) -> Result<(), Refusal> {
        let mut answer = Answer { view: Some(View::Clean), ..Answer::default() };
        if method == Method::Altp2mFast {
            answer.action = Action::RunThenEnter(View::Trapped);
            return self.monitor.answer(&self.request, answer);
        }
        if method == Method::Repair {
            self.change_trap(at, |trap| trap.steppers += 1);
            (self.vcpu().repaired, answer.view) = (Some(at), None);
        }
        self.vcpu().steps_from = Some(self.request.rip());
        self.monitor.answer(&self.request, Answer { toggles_steps: true, ..answer })
    }
}
