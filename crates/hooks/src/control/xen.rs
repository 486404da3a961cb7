//! Xen's own events, passed on as they are.

use std::ops::Range;
use std::time::Duration;

use exoscope_memory::x86_64::{Context, INT3, RegisterSet};
use exoscope_memory::{PhysAddr, PhysicalMemory, Refusal, VirtAddr};
use exoscope_sources::{
    Abilities, Action, Answer, Cause, Monitor, MonitorDoor, Request, Rights, View,
};

use super::{Driver, Fate, Reply, Stopped};

pub(super) struct Xen {
    door: MonitorDoor,
    /// A write needs no events, and a PV guest has none.
    events: Option<(Monitor, Abilities)>,
    /// The event that waits for a reply, with the registers that its vCPU is to have.
    stopped: Option<(Request, Option<Context>)>,
}

fn no_events() -> Refusal {
    Refusal::new("it was opened without events", "open it again, with them")
}

impl Xen {
    pub fn start(door: &MonitorDoor, has_events: bool) -> Result<Self, Refusal> {
        let listen = || {
            let claimed = door.claim()?;
            let abilities = claimed.abilities.clone();
            Ok::<_, Refusal>((claimed.listen_quietly()?, abilities))
        };
        Ok(Self { door: door.clone(), events: has_events.then(listen).transpose()?, stopped: None })
    }

    fn monitor(&mut self) -> Result<&mut Monitor, Refusal> {
        self.events.as_mut().map(|events| &mut events.0).ok_or_else(no_events)
    }

    fn abilities(&self) -> Result<&Abilities, Refusal> {
        self.events.as_ref().map(|events| &events.1).ok_or_else(no_events)
    }
}

impl Driver for Xen {
    fn store(&mut self, at: PhysAddr, bytes: &[u8]) -> Result<(), Refusal> {
        self.door.store(at, bytes)
    }

    fn plant(&mut self, at: PhysAddr, _: Option<VirtAddr>, original: u8) -> Result<(), Refusal> {
        self.monitor()?.note_patch(at, original)?;
        self.store(at, &[INT3])
    }

    /// It stays in the record, since it is likely to come back after one step.
    fn lift(&mut self, at: PhysAddr, original: u8) -> Result<(), Refusal> {
        self.store(at, &[original])
    }

    fn report_breakpoints(&mut self, is_on: bool) -> Result<(), Refusal> {
        self.monitor()?.report_breakpoints(is_on)
    }

    fn ensure_steps(&self) -> Result<(), Refusal> {
        self.abilities()?.steps.clone()
    }

    fn step(&mut self, vcpu: u32, is_on: bool) -> Result<(), Refusal> {
        let monitor = self.monitor()?;
        if is_on { monitor.start_steps(vcpu) } else { monitor.cancel_step(vcpu) }
    }

    fn set_rights(&mut self, mut frames: Range<u64>, rights: Rights) -> Result<(), Refusal> {
        self.abilities()?.rights.clone()?;
        let monitor = self.monitor()?;
        frames.try_for_each(|frame| {
            monitor.note_frames_around(frame)?;
            monitor.set_rights(View::Host, frame, rights)
        })
    }

    fn hold(&mut self, is_held: bool) -> Result<(), Refusal> {
        self.monitor()?.pause(is_held)
    }

    fn registers(&mut self, vcpu: u32) -> Result<Option<RegisterSet>, Refusal> {
        let own = self.stopped.as_ref().filter(|(request, _)| request.vcpu() == vcpu);
        Ok(own.map(|(request, changed)| request.register_set(changed.as_ref())))
    }

    fn change(&mut self, vcpu: u32, change: &dyn Fn(&mut Context)) -> Result<(), Refusal> {
        let (request, changed) =
            self.stopped.as_mut().filter(|(request, _)| request.vcpu() == vcpu).ok_or_else(
                || {
                    Refusal::new(
                        "on Xen, only the registers of a vCPU at an event can be changed",
                        "change them in its callback",
                    )
                },
            )?;
        change(changed.get_or_insert_with(|| request.context()));
        Ok(())
    }

    fn pending(&mut self) -> Result<usize, Refusal> {
        Ok(self.monitor()?.pending().saturating_sub(self.stopped.is_some().into()))
    }

    fn wait(
        &mut self,
        _: &dyn PhysicalMemory,
        limit: Duration,
    ) -> Result<Option<Stopped>, Refusal> {
        let (monitor, mut request) = (self.monitor()?, Request::default());
        if !monitor.wait_for(&mut request, limit)? {
            return Ok(None);
        }
        if request.cause() == Cause::Unemulated {
            // Xen would have done the same.
            monitor.inject(request.vcpu(), None)?;
            return monitor.answer(&request, Answer::default()).map(|()| None);
        }
        self.stopped = Some((request, None));
        Ok(Some(Stopped { cause: request.cause(), registers: request.register_set(None) }))
    }

    fn reply(
        &mut self,
        _: &dyn PhysicalMemory,
        Reply { fate, toggles_steps }: Reply,
    ) -> Result<(), Refusal> {
        let Some((request, changed)) = self.stopped.take() else { return Ok(()) };
        let monitor = self.monitor()?;
        let (action, outcome) = match (&fate, request.cause()) {
            (Fate::Reinject, Cause::Breakpoint(_, len)) => {
                (None, monitor.inject(request.vcpu(), Some(len)))
            }
            (Fate::Run | Fate::Reinject, _) => (None, Ok(())),
            (Fate::Emulate, _) => (Some(Action::Emulate), Ok(())),
            (Fate::EmulateAs(bytes), _) => (Some(Action::EmulateAs(bytes)), Ok(())),
            (Fate::EmulateReading(bytes), _) => (Some(Action::EmulateReading(bytes)), Ok(())),
            (Fate::EmulateWithoutWrites, _) => (Some(Action::EmulateWithoutWrites), Ok(())),
        };
        let is_both = action.is_some() && changed.is_some();
        let action = action.or(changed.as_ref().map(Action::Done)).unwrap_or_default();
        monitor.answer(&request, Answer { action, toggles_steps, view: None }).and(outcome)?;
        let refusal =
            || Refusal::new("one reply cannot both emulate and change registers", "do one of them");
        (!is_both).then_some(()).ok_or_else(refusal)
    }

    fn close(self: Box<Self>) -> Result<(), Refusal> {
        self.events.map_or(Ok(()), |(monitor, _)| monitor.close())
    }
}
