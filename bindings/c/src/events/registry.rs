//! Registers and clears events.

use std::ffi::c_int;
use std::ops::Range;
use std::ptr::null_mut;

use exoscope::internal::bare::{Control, Rights};

use super::record::{
    Callback, EXECUTE, Event, Free, INT3, INTERRUPT, MEMORY, NO_ACCESS, READ, Record, STEP,
    VERSION, WRITE,
};
use super::{Events, Postponed};
use crate::failure::{Failure, Outcome, Status};
use crate::handles::Handle;
use crate::instance::Instance;

const MAX_STEPPED_VCPUS: u32 = 32;

/// The rights that make these accesses stop a vCPU.
fn rights(access: u8) -> Outcome<Rights> {
    match (access & READ != 0, access & WRITE != 0, access & EXECUTE != 0) {
        _ if access == NO_ACCESS => Ok(Rights::All),
        _ if access & !(READ | WRITE | EXECUTE) != 0 => {
            Err(Failure::loud("only reads, writes and fetches can be trapped"))
        }
        (true, true, true) => Ok(Rights::None),
        (true, true, false) => Ok(Rights::Execute),
        (false, true, true) => Ok(Rights::Read),
        (false, true, false) => Ok(Rights::ReadAndExecute),
        (false, false, true) => Ok(Rights::Data),
        _ => Err(Failure::loud("the processor cannot trap reads of a page and not its writes")),
    }
}

fn set_access(control: &mut Control, frames: Range<u64>, access: u8, view: u16) -> Outcome {
    if view != 0 {
        return Err(Failure::loud("only the view with id 0 is supported"));
    }
    Ok(control.set_rights(frames, rights(access)?)?)
}

fn only(frame: u64) -> Range<u64> {
    frame..frame.saturating_add(1)
}

fn taken() -> Failure {
    Failure::loud("an event is registered for that already")
}

fn unknown() -> Failure {
    Failure::quiet("the event is not registered")
}

impl Events {
    pub(super) fn register(&mut self, control: &mut Control, event: Event) -> Outcome {
        match event.get().kind {
            INTERRUPT if event.interrupt().kind == INT3 => {
                self.interrupt.map_or(Ok(()), |_| Err(taken()))?;
                control.report_breakpoints(true)?;
                self.interrupt = Some(event);
            }
            STEP => {
                control.ensure_steps()?;
                let vcpus =
                    (0..MAX_STEPPED_VCPUS).filter(|vcpu| event.step().vcpus >> vcpu & 1 != 0);
                vcpus
                    .clone()
                    .try_for_each(|vcpu| self.steps.get(&vcpu).map_or(Ok(()), |_| Err(taken())))?;
                for vcpu in vcpus {
                    self.steps.insert(vcpu, event);
                    if event.step().is_on != 0 {
                        control.step(vcpu, true)?;
                    }
                }
            }
            MEMORY if event.memory().is_generic != 0 => {
                // This changes no frame, but fails where none could be changed.
                control.set_rights(0..0, Rights::All)?;
                if self.generic.iter().any(|other| other.memory().wanted == event.memory().wanted) {
                    return Err(taken());
                }
                self.generic.push(event);
            }
            MEMORY => {
                let frame = event.memory().frame;
                self.pages.get(&frame).map_or(Ok(()), |_| Err(taken()))?;
                set_access(control, only(frame), event.memory().wanted, event.get().views[0])?;
                self.pages.insert(frame, event);
            }
            _ => {
                return Err(Failure::loud(
                    "only events for INT3, single steps and memory are supported",
                ));
            }
        }
        Ok(())
    }

    fn clear(&mut self, control: &mut Control, event: Event, is_freed: bool) -> Outcome {
        let count = |events: &Self| events.generic.len() + events.postponed.len();
        let before = count(self);
        self.generic.retain(|other| *other != event);
        // A callback may postpone its event and then clear it, as well as the other way round.
        let is_for_good = is_freed || !self.is_in_callback();
        let postponed = Vec::from_iter(
            self.postponed.extract_if(.., |other| is_for_good && other.event == event),
        );
        postponed.iter().try_for_each(|other| self.end_own_steps(control, other.vcpu))?;
        let vcpus = Vec::from_iter(
            self.steps.iter().filter(|entry| *entry.1 == event).map(|entry| *entry.0),
        );
        if self.interrupt.take_if(|other| *other == event).is_some() {
            Ok(control.report_breakpoints(false)?)
        } else if event.get().kind == MEMORY
            && self.pages.get(&event.memory().frame) == Some(&event)
        {
            self.pages.remove(&event.memory().frame);
            set_access(control, only(event.memory().frame), NO_ACCESS, 0)
        } else if vcpus.is_empty() && count(self) == before {
            Err(unknown())
        } else {
            vcpus.into_iter().try_for_each(|vcpu| self.stop_steps(control, vcpu))
        }
    }

    fn stop_steps(&mut self, control: &mut Control, vcpu: u32) -> Outcome {
        // A program may have named vCPUs that the guest does not have.
        let outcome = control.step(vcpu, false);
        self.steps
            .remove(&vcpu)
            .filter(|event| event.step().is_on == 0)
            .map_or(Ok(outcome?), |_| Ok(()))
    }

    /// Ends the steps that only postponed events needed.
    pub(super) fn end_own_steps(&mut self, control: &mut Control, vcpu: u32) -> Outcome {
        if self.postponed.iter().all(|other| other.vcpu != vcpu) {
            control.step(vcpu, false)?;
        }
        Ok(())
    }
}

fn with_events(vmi: Handle, job: impl FnOnce(&mut Events, &mut Control) -> Outcome) -> Status {
    vmi.status(|instance| instance.events().and_then(|(events, control)| job(events, control)))
}

fn find(vmi: Handle, find: impl FnOnce(&Events) -> Option<Event>) -> *mut Record {
    vmi.call(|instance| find(instance.events()?.0).ok_or_else(unknown))
        .map_or(null_mut(), Event::as_ptr)
}

/// Does a job that gives an event up, and then has that freed.
fn give_up(
    vmi: Handle,
    record: *mut Record,
    mut free: Option<Free>,
    job: impl FnOnce(&mut Events, &mut Control, Event) -> Outcome,
) -> Status {
    let status = with_events(vmi, |events, control| {
        let event = Event::new(record)?;
        let outcome = job(events, control, event);
        // The event of a callback is in use until that returns.
        if let Some(later) = &mut events.to_free {
            let is_new = outcome.is_ok() && later.iter().all(|other| other.0 != event);
            later.extend(free.take().filter(|_| is_new).map(|free| (event, free)));
        }
        outcome
    });
    free.filter(|_| !record.is_null()).into_iter().for_each(|free| free(record, status));
    status
}

#[unsafe(no_mangle)]
extern "C" fn vmi_events_version() -> u32 {
    VERSION
}

#[unsafe(no_mangle)]
extern "C" fn vmi_register_event(vmi: Handle, record: *mut Record) -> Status {
    with_events(vmi, |events, control| events.register(control, Event::checked(record)?))
}

#[unsafe(no_mangle)]
extern "C" fn vmi_clear_event(vmi: Handle, record: *mut Record, free: Option<Free>) -> Status {
    give_up(vmi, record, free, |events, control, event| {
        events.clear(control, event, free.is_some())
    })
}

#[unsafe(no_mangle)]
extern "C" fn vmi_swap_events(
    vmi: Handle,
    old: *mut Record,
    new: *mut Record,
    free: Option<Free>,
) -> Status {
    give_up(vmi, old, free, |events, control, old| {
        let (new, frame) = (Event::checked(new)?, old.memory().frame);
        if events.pages.get(&frame) != Some(&old)
            || new.get().kind != MEMORY
            || new.memory().frame != frame
        {
            return Err(Failure::loud(
                "only a registered memory event can be swapped, and for one of the same frame",
            ));
        }
        set_access(control, only(frame), new.memory().wanted, new.get().views[0])?;
        events.pages.insert(frame, new);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn vmi_get_mem_event(vmi: Handle, frame: u64, access: u8) -> *mut Record {
    find(vmi, |events| {
        events
            .generic
            .iter()
            .find(|event| event.memory().wanted == access)
            .or(events.pages.get(&frame))
            .copied()
    })
}

#[unsafe(no_mangle)]
extern "C" fn vmi_get_singlestep_event(vmi: Handle, vcpu: u32) -> *mut Record {
    find(vmi, |events| events.steps.get(&vcpu).copied())
}

#[unsafe(no_mangle)]
extern "C" fn vmi_set_mem_event(vmi: Handle, frame: u64, access: u8, view: u16) -> Status {
    vmi_set_mem_event_range(vmi, frame, frame.saturating_add(1), access, view)
}

#[unsafe(no_mangle)]
extern "C" fn vmi_set_mem_event_range(
    vmi: Handle,
    first: u64,
    end: u64,
    access: u8,
    view: u16,
) -> Status {
    with_events(vmi, |events, control| {
        if access != NO_ACCESS
            && events.generic.iter().all(|event| event.memory().wanted & access == 0)
        {
            return Err(Failure::loud("no generic memory event is registered for that access"));
        }
        set_access(control, first..end, access, view)
    })
}

#[unsafe(no_mangle)]
extern "C" fn vmi_step_event(
    vmi: Handle,
    record: *mut Record,
    vcpu: u32,
    steps: u64,
    instead: Option<Callback>,
) -> Status {
    with_events(vmi, |events, control| {
        let event = Event::checked(record)?;
        if steps == 0 || events.steps.contains_key(&vcpu) {
            return Err(Failure::loud(
                "vmi_step_event needs a step or more, on a vCPU that has no single-step event",
            ));
        }
        control.ensure_steps()?;
        control.step(vcpu, true)?;
        events.postponed.push(Postponed { event, vcpu, steps, instead });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn vmi_toggle_single_step_vcpu(
    vmi: Handle,
    record: *mut Record,
    vcpu: u32,
    is_on: bool,
) -> Status {
    with_events(vmi, |events, control| {
        let (event, bit) = (Event::checked(record)?, 1_u32.unbounded_shl(vcpu));
        control.ensure_steps()?;
        control.step(vcpu, is_on)?;
        let vcpus = if is_on { event.step().vcpus | bit } else { event.step().vcpus & !bit };
        event.change(|record| record.body.step.vcpus = vcpus);
        _ = if is_on { events.steps.insert(vcpu, event) } else { events.steps.remove(&vcpu) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn vmi_stop_single_step_vcpu(vmi: Handle, record: *mut Record, vcpu: u32) -> Status {
    vmi_toggle_single_step_vcpu(vmi, record, vcpu, false)
}

#[unsafe(no_mangle)]
extern "C" fn vmi_shutdown_single_step(vmi: Handle) -> Status {
    with_events(vmi, |events, control| {
        Vec::from_iter(events.steps.keys().copied())
            .into_iter()
            .try_for_each(|vcpu| events.stop_steps(control, vcpu))
    })
}

#[unsafe(no_mangle)]
extern "C" fn vmi_are_events_pending(vmi: Handle) -> c_int {
    vmi.call(|instance: &mut Instance| Ok(instance.events()?.1.pending()? as c_int)).unwrap_or(-1)
}
