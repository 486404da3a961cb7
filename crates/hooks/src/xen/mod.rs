//! Breakpoints on Xen: an `int3` in the guest's page, or in a copy that only the processor sees.

mod guard;
mod hit;
mod page;
mod plan;

use exoscope_memory::x86_64::Context;
use exoscope_memory::{PAGE_SIZE, PhysAddr, Refusal, VirtAddr};
use exoscope_sources::{
    Action, Answer, Cause, Claimed, Frame, Monitor, Request, Rights, View, Waker,
};
use foldhash::HashMap;

use self::guard::Opening;
use self::page::{Page, Trap};
pub(crate) use self::plan::Plan;
use crate::backend::{Backend, Judge, Key, Stop};
use crate::code::Code;
use crate::sight::Sight;
use crate::site::Place;
use crate::{Hiding, Method};

pub(crate) struct Xen {
    monitor: Monitor,
    plan: Plan,
    pages: HashMap<u64, Page>,
    spare_shadows: Vec<(u64, Frame)>,
    vcpus: Vec<Vcpu>,
    opening: Option<Opening>,
    /// The event that is being answered.
    request: Request,
}

/// What a vCPU was last told to do.
#[derive(Clone, Copy, Default)]
struct Vcpu {
    /// The instruction through which it steps, if we are to hear of the end.
    steps_from: Option<u64>,
    /// The trap that has been lifted for that.
    repaired: Option<PhysAddr>,
    emulates: Option<Emulated>,
}

#[derive(Clone, Copy)]
enum Emulated {
    Trap(PhysAddr),
    AccessTo(u64),
}

fn split(at: PhysAddr) -> (u64, usize) {
    (at.0 / PAGE_SIZE, at.page_offset() as usize)
}

impl Xen {
    pub fn start(claimed: Claimed, plan: Plan) -> Result<Self, Refusal> {
        Ok(Self {
            monitor: claimed.listen(plan.has_views)?,
            plan,
            pages: HashMap::default(),
            spare_shadows: Vec::new(),
            vcpus: vec![Vcpu::default(); plan.vcpus as usize],
            opening: None,
            request: Request::default(),
        })
    }

    #[inline]
    fn trap(&self, at: PhysAddr) -> Option<&Trap> {
        let (frame, offset) = split(at);
        let page = self.pages.get(&frame)?;
        page.traps.get(page.find(offset)?)
    }

    fn change_trap(&mut self, at: PhysAddr, change: impl FnOnce(&mut Trap)) {
        let (frame, offset) = split(at);
        if let Some(page) = self.pages.get_mut(&frame)
            && let Some(index) = page.find(offset)
        {
            change(&mut page.traps[index]);
            page.apply(&page.traps[index]);
        }
    }

    #[inline]
    fn vcpu(&mut self) -> &mut Vcpu {
        &mut self.vcpus[self.request.vcpu() as usize]
    }

    #[inline]
    fn answer(&self, action: Action<'_>) -> Result<(), Refusal> {
        self.monitor.answer(&self.request, Answer { action, ..Answer::default() })
    }

    /// From here on, the guest cannot change the page unseen.
    fn take_page(&mut self, frame: u64) -> Result<Page, Refusal> {
        let real = self.monitor.take_frame(frame)?;
        if !self.plan.has_views {
            if self.plan.has_rights {
                self.monitor.set_rights(View::Host, frame, self.plan.rights())?;
            }
            return Ok(Page::new(frame, real, None));
        }
        let shadow = self.spare_shadows.pop().map_or_else(|| self.monitor.add_shadow(), Ok)?;
        self.monitor.set_rights(View::Clean, frame, Rights::ReadAndExecute)?;
        self.monitor.redirect(View::Trapped, frame, Some(shadow.0))?;
        let mut page = Page::new(frame, real, Some(shadow));
        page.refresh(&self.plan);
        self.monitor.set_rights(View::Trapped, frame, self.plan.rights())?;
        Ok(page)
    }

    /// Brings the record up to date with a page, and lets the page go if it has no trap.
    fn settle(&mut self, frame: u64) -> Result<(), Refusal> {
        let page = &self.pages[&frame];
        if !self.plan.has_views {
            self.monitor.note_patches(frame, page.patches())?;
        }
        if page.traps.is_empty() && !page.is_open {
            self.monitor.release_frame(frame, self.plan.has_rights)?;
            self.spare_shadows.extend(self.pages.remove(&frame).and_then(|page| page.shadow));
        }
        Ok(())
    }

    /// Ends a single step. If that is not why the vCPU has stopped, it will stop again.
    fn end_step(&mut self, judge: Judge<'_>) -> Result<(), Refusal> {
        let Vcpu { steps_from, repaired, .. } = std::mem::take(self.vcpu());
        if let Some(at) = repaired {
            self.change_trap(at, |trap| trap.steppers = trap.steppers.saturating_sub(1));
        }
        self.close_pages(judge)?;
        if steps_from.is_none() {
            self.monitor.cancel_step(self.request.vcpu())?;
        }
        let view = self.plan.has_views.then_some(View::Trapped);
        let answer = Answer { action: Action::Run, toggles_steps: steps_from.is_some(), view };
        self.monitor.answer(&self.request, answer)
    }
}

impl Backend for Xen {
    fn waker(&self) -> Waker {
        self.monitor.waker()
    }

    fn key(&self, place: &Place) -> Key {
        Key(place.physical.0)
    }

    fn is_bound_to_pages(&self) -> bool {
        true
    }

    fn hiding(&self) -> Hiding {
        self.plan.hiding
    }

    fn add(&mut self, place: &Place, wanted: Option<Method>) -> Result<(), Refusal> {
        let (frame, offset) = split(place.physical);
        let mut page = self.pages.remove(&frame).map_or_else(|| self.take_page(frame), Ok)?;
        let code = Code::new(page.instruction(offset, place.code.bytes), true);
        let (method, may_move) = (self.plan.method(&code, wanted), !place.is_fixed);
        page.traps.push(Trap {
            offset,
            code,
            wanted,
            method,
            is_armed: false,
            steppers: 0,
            may_move,
        });
        self.pages.insert(frame, page);
        self.settle(frame)
    }

    fn has(&self, key: Key) -> bool {
        self.trap(PhysAddr(key.0)).is_some()
    }

    fn arm(&mut self, key: Key, is_armed: bool) -> Result<(), Refusal> {
        self.change_trap(PhysAddr(key.0), |trap| trap.is_armed = is_armed);
        Ok(())
    }

    fn remove(&mut self, key: Key) -> Result<(), Refusal> {
        self.arm(key, false)?;
        let (frame, offset) = split(PhysAddr(key.0));
        let Some(page) = self.pages.get_mut(&frame) else { return Ok(()) };
        page.traps.retain(|trap| trap.offset != offset);
        self.settle(frame)
    }

    #[inline]
    fn wait(&mut self, sight: &Sight<'_>, judge: Judge<'_>) -> Result<Option<Stop>, Refusal> {
        if !self.monitor.wait(&mut self.request)? {
            return Ok(None);
        }
        let (cause, rip) = (self.request.cause(), self.request.rip());
        let emulated = self.vcpu().emulates.take();
        // An instruction that Xen has emulated is not followed by a step's event.
        let has_moved_on = self.vcpu().steps_from.map(|from| from != rip);
        match cause {
            Cause::Breakpoint(at, len) if has_moved_on.is_none() => {
                return self.on_breakpoint(sight, at, len);
            }
            Cause::Access(violation) if has_moved_on != Some(true) => {
                self.on_access(sight, violation)
            }
            Cause::Unemulated if has_moved_on != Some(true) => self.on_unemulated(emulated),
            _ => self.end_step(judge),
        }
        .map(|()| None)
    }

    fn resume(&mut self, sight: &Sight<'_>, stop: &Stop) -> Result<(), Refusal> {
        self.run_instruction(sight, PhysAddr(stop.key.0), &stop.context)
    }

    fn divert(&mut self, context: &Context) -> Result<(), Refusal> {
        self.answer(Action::Done(context))
    }

    /// Our writes pass by the rights that keep a guest from traps and their copies.
    fn store(&mut self, (_, at): (VirtAddr, PhysAddr), bytes: &[u8]) -> bool {
        let frame = split(at).0;
        !self.pages.contains_key(&frame)
            && !self.monitor.is_shadow(frame)
            && self.monitor.store(at, bytes)
    }

    fn pause(&mut self, is_paused: bool) -> Result<(), Refusal> {
        self.monitor.pause(is_paused)
    }

    fn tend(&mut self, judge: Judge<'_>) -> Result<(), Refusal> {
        // A device's writes pass by the rights of a page.
        let is_exposed =
            |page: &&Page| !self.plan.has_rights || page.traps.iter().any(|trap| trap.may_move);
        let stale =
            self.pages.values().filter(is_exposed).filter(|page| !page.is_open && page.is_stale());
        let frames: Vec<u64> = stale.map(|page| page.frame).collect();
        frames.into_iter().try_for_each(|frame| self.take_in(frame, judge))
    }

    fn close(self: Box<Self>) -> Result<(), Refusal> {
        self.monitor.close()
    }
}
