//! A vCPU that reads or writes a trapped page, and must not notice.
//!
//! A plain read is answered, or runs in the clean view. For anything else the page is opened: the
//! vCPU makes one step on the guest's own bytes, and then the traps are laid over whatever is there.

use exoscope_memory::x86_64::Context;
use exoscope_memory::{Refusal, VirtAddr};
use exoscope_sources::{Action, Answer, MAX_READ, Rights, View, Violation};
use iced_x86::{Mnemonic, OpKind, Register};

use super::page::SIZE;
use super::{Emulated, Xen, split};
use crate::Hiding;
use crate::backend::{Judge, Key};
use crate::code::Code;
use crate::sight::Sight;

/// The pages that one vCPU has open. Others that need one try again until it is done.
pub(super) struct Opening {
    vcpu: u32,
    frames: Vec<u64>,
}

impl Xen {
    pub(super) fn on_access(
        &mut self,
        sight: &Sight<'_>,
        violation: Violation,
    ) -> Result<(), Refusal> {
        let (frame, offset) = split(violation.at);
        if self.monitor.is_shadow(frame) {
            return self.play_hole(violation);
        }
        let is_opener =
            self.opening.as_ref().is_some_and(|opening| opening.vcpu == self.request.vcpu());
        let Some(page) = self.pages.get(&frame) else { return self.answer(Action::Run) };
        if page.is_open && is_opener && !self.plan.has_views {
            // The instruction lies in the page that it has had opened.
            self.vcpu().emulates = Some(Emulated::AccessTo(frame));
            return self.answer(Action::Emulate);
        }
        if violation.executes || page.is_open && !self.plan.has_views {
            return self.answer(Action::Run);
        }
        if violation.writes || is_opener {
            return self.open_page(frame);
        }
        if self.plan.hiding == Hiding::View {
            let is_stepping = self.vcpu().steps_from.is_some();
            let action =
                if is_stepping { Action::Run } else { Action::RunThenEnter(View::Trapped) };
            return self.monitor.answer(
                &self.request,
                Answer { action, toggles_steps: false, view: Some(View::Clean) },
            );
        }
        let Some(len) = self.plain_read(sight, violation).filter(|len| offset + len <= SIZE) else {
            return self.open_page(frame);
        };
        let mut bytes = [0; MAX_READ];
        (offset..).zip(&mut bytes[..len]).for_each(|(offset, byte)| *byte = page.byte(offset));
        self.vcpu().emulates = Some(Emulated::AccessTo(frame));
        self.answer(Action::EmulateReading(&bytes))
    }

    /// How many bytes the vCPU reads, if that is its instruction's only read and starts where it has
    /// stopped. Xen's emulator gives every read the same answer, and ignores rights when it writes.
    fn plain_read(&self, sight: &Sight<'_>, violation: Violation) -> Option<usize> {
        let context = Some(self.request.context()).filter(|context| context.is_64_bit)?;
        let tables = context.page_tables()?;
        sight.view(|view| {
            let code =
                Code::read(view, tables, VirtAddr(context.rip), true).filter(Code::is_ordinary)?;
            let mut instruction = code.instruction;
            if instruction.is_ip_rel_memory_operand() {
                instruction.set_memory_displacement64(
                    instruction.memory_displacement64().wrapping_add(context.rip),
                );
            }
            let len = instruction.memory_size().size();
            let address = |operand| {
                instruction.virtual_address(operand, 0, |register, _, _| value(&context, register))
            };
            let is_copy = instruction.op0_kind() == OpKind::MemoryESRDI
                && instruction.op1_kind() == OpKind::MemorySegRSI;
            let start = if is_copy {
                let is_untrapped = |at| {
                    tables.reach(view, VirtAddr(at)).is_ok_and(|to| {
                        !self.pages.contains_key(&split(to.at).0)
                            && !self.monitor.is_shadow(split(to.at).0)
                    })
                };
                let to = address(0)?;
                (is_untrapped(to) && is_untrapped(to.wrapping_add(len as u64 - 1)))
                    .then(|| address(1))??
            } else {
                let is_simple = !instruction.is_stack_instruction()
                    && !instruction.is_vsib()
                    && instruction.mnemonic() != Mnemonic::Bt;
                address((0..instruction.op_count()).find(|&operand| {
                    instruction.op_kind(operand) == OpKind::Memory && is_simple
                })?)?
            };
            (violation.through == Some(VirtAddr(start)) && len.is_power_of_two() && len <= MAX_READ)
                .then_some(len)
        })
    }

    /// A shadow's own frame acts like one that has no memory.
    fn play_hole(&mut self, violation: Violation) -> Result<(), Refusal> {
        if violation.executes {
            return self.on_unemulated(None);
        }
        self.answer(if violation.writes {
            Action::EmulateWithoutWrites
        } else {
            Action::EmulateReading(&[!0; MAX_READ])
        })
    }

    pub(super) fn on_unemulated(&mut self, emulated: Option<Emulated>) -> Result<(), Refusal> {
        match emulated {
            Some(Emulated::Trap(at)) => self.step_by(self.plan.stepping(), at),
            Some(Emulated::AccessTo(frame))
                if self.pages.get(&frame).is_some_and(|page| page.is_open) =>
            {
                // Nothing else is left, though other vCPUs can pass unseen for this one step.
                self.monitor.set_rights(View::Host, frame, Rights::All)?;
                self.answer(Action::Run)
            }
            Some(Emulated::AccessTo(frame)) => self.open_page(frame),
            // Xen would have done the same.
            None => {
                self.monitor.inject(self.request.vcpu(), None)?;
                self.answer(Action::Run)
            }
        }
    }

    fn open_page(&mut self, frame: u64) -> Result<(), Refusal> {
        let vcpu = self.request.vcpu();
        let is_free = self.opening.as_ref().is_none_or(|opening| opening.vcpu == vcpu);
        let Some(page) = self.pages.get_mut(&frame).filter(|_| is_free) else {
            return self.answer(Action::Run);
        };
        if !page.is_open {
            self.opening
                .get_or_insert_with(|| Opening { vcpu, frames: Vec::new() })
                .frames
                .push(frame);
            if self.plan.has_views {
                page.open();
                self.monitor.set_rights(View::Clean, frame, Rights::All)?;
            } else {
                // No vCPU may run in it without its traps, nor read it with them.
                self.monitor.set_rights(View::Host, frame, Rights::None)?;
                page.open();
                self.settle(frame)?;
                self.monitor.set_rights(View::Host, frame, Rights::Data)?;
            }
        }
        // It may be in a step of either kind already.
        self.monitor.cancel_step(vcpu)?;
        self.vcpu().steps_from = Some(self.request.rip());
        let view = self.plan.has_views.then_some(View::Clean);
        self.monitor
            .answer(&self.request, Answer { action: Action::Run, toggles_steps: true, view })
    }

    /// Closes whatever the vCPU that has stopped had open.
    pub(super) fn close_pages(&mut self, judge: Judge<'_>) -> Result<(), Refusal> {
        let Some(opening) = self.opening.take_if(|opening| opening.vcpu == self.request.vcpu())
        else {
            return Ok(());
        };
        opening.frames.into_iter().try_for_each(|frame| self.take_in(frame, judge))
    }

    /// Lays a page's traps over what the guest has written, but for those that no longer belong.
    pub(super) fn take_in(&mut self, frame: u64, judge: Judge<'_>) -> Result<(), Refusal> {
        let view = if self.plan.has_views { View::Trapped } else { View::Host };
        if self.plan.has_views {
            self.monitor.set_rights(View::Clean, frame, Rights::ReadAndExecute)?;
        }
        if self.plan.has_rights {
            self.monitor.set_rights(view, frame, Rights::None)?;
        }
        let page = self.pages.get_mut(&frame).expect("a page stays while it is open");
        if !page.is_open {
            page.open();
        }
        let start = frame * SIZE as u64;
        page.traps.retain(|trap| judge(Key(start + trap.offset as u64)));
        page.refresh(&self.plan);
        page.is_open = false;
        self.settle(frame)?;
        let Some(page) = self.pages.get(&frame) else { return Ok(()) };
        page.traps.iter().for_each(|trap| page.apply(trap));
        if self.plan.has_rights {
            self.monitor.set_rights(view, frame, self.plan.rights())
        } else {
            Ok(())
        }
    }
}

/// A register's part in an address.
fn value(context: &Context, register: Register) -> Option<u64> {
    match register {
        Register::FS => Some(context.fs_base),
        Register::GS => Some(context.gs_base),
        _ if register.is_segment_register() => Some(0),
        _ => register.is_gpr64().then(|| context.general[register.number()]),
    }
}
