//! Waits for vCPUs, and calls the program back. No lock is held meanwhile, so a callback may call anything.

use std::time::{Duration, Instant};

use exoscope::Space;
use exoscope::internal::bare::{self, Cause, Fate, MAX_READ, Reply, Rights, Stopped};

use super::record::{Callback, EXECUTE, Event, Instruction, READ, ReadData, Site, WRITE};
use crate::access::PAGE;
use crate::failure::{Failure, Outcome, SUCCESS, Status, guard, status};
use crate::handles::Handle;
use crate::instance::Instance;
use crate::pointers::null;
use crate::registers::{Block, block_of};

const EMULATE: u32 = 1 << 1;
const EMULATE_WITHOUT_WRITES: u32 = 1 << 2;
const READ_DATA: u32 = 1 << 3;
const TOGGLE_STEPS: u32 = 1 << 5;
const SET_REGISTERS: u32 = 1 << 7;
const INSTRUCTION: u32 = 1 << 8;
const CHANGES: u32 = EMULATE_WITHOUT_WRITES | READ_DATA | SET_REGISTERS | INSTRUCTION;

/// Events that never cease must not keep the program from its own loop.
const LONGEST_BATCH: Duration = Duration::from_millis(20);
/// A wait holds the instance, and gives other threads a turn this often.
const LONGEST_HOLD: Duration = Duration::from_millis(10);

impl Instance {
    fn wait(&mut self, limit: Duration) -> Outcome<Option<Stopped>> {
        if self.events()?.0.is_in_callback() {
            return Err(Failure::loud("a callback cannot listen for events"));
        }
        // This fails once the guest is gone.
        self.guest.page_table(Space::Kernel)?;
        let control = self.control.as_mut().expect("events have a control");
        Ok(control.wait(bare::memory(&self.guest), limit)?)
    }

    /// Fills in the events that are due, and returns each with its callback.
    fn prepare(&mut self, stopped: &Stopped) -> Outcome<Vec<(Event, Option<Callback>)>> {
        let (vcpu, [address, table]) = (
            stopped.registers.vcpu(),
            ["rip", "cr3"].map(|name| stopped.registers.get(name).unwrap_or(0)),
        );
        let site = |physical: u64| Site { address, frame: physical / PAGE, offset: address % PAGE };
        let stepped = (stopped.cause == Cause::Step)
            .then(|| site(self.guest.translate(Space::Tables(table), address).unwrap_or(0)));
        let (events, control) = self.events()?;
        let mut due = Vec::new();
        match (stopped.cause, stepped) {
            (Cause::Breakpoint(at, len), _) => due.extend(events.interrupt.inspect(|event| {
                let mut body = event.interrupt();
                (body.len, body.reinject, body.site) = (len.into(), -1, site(at.0));
                event.change(|record| record.body.interrupt = body);
            })),
            (Cause::Access(violation), _) => {
                let bits = [
                    (violation.reads, READ),
                    (violation.writes, WRITE),
                    (violation.executes, EXECUTE),
                ];
                let (frame, found) =
                    (violation.at.0 / PAGE, bits.iter().filter(|bit| bit.0).map(|bit| bit.1).sum());
                let is_wanted = |event: &&Event| event.memory().wanted & found != 0;
                match events.pages.get(&frame).filter(is_wanted) {
                    Some(own) => due.push(*own),
                    None => due.extend(events.generic.iter().filter(is_wanted)),
                }
                for event in &due {
                    let mut body = event.memory();
                    (body.frame, body.offset, body.found) =
                        (frame, violation.at.page_offset(), found);
                    (body.has_address, body.is_table_walk) =
                        (violation.through.is_some().into(), violation.through.is_none().into());
                    body.address = violation.through.unwrap_or_default().0;
                    event.change(|record| record.body.memory = body);
                }
                // With nobody to ask, the vCPU would stop there for ever.
                if due.is_empty() {
                    control.set_rights(frame..frame + 1, Rights::All)?;
                }
            }
            (_, Some(site)) => match events.steps.get(&vcpu) {
                Some(&event) => {
                    event.change(|record| record.body.step.site = site);
                    due.push(event);
                }
                None => {
                    events
                        .postponed
                        .iter_mut()
                        .filter(|other| other.vcpu == vcpu)
                        .for_each(|other| other.steps -= 1);
                    let back =
                        Vec::from_iter(events.postponed.extract_if(.., |other| other.steps == 0));
                    events.end_own_steps(control, vcpu)?;
                    back.iter()
                        .filter(|other| other.instead.is_none())
                        .try_for_each(|other| events.register(control, other.event))?;
                    return Ok(back
                        .iter()
                        .filter(|other| other.instead.is_some())
                        .map(|other| (other.event, other.instead))
                        .collect());
                }
            },
            _ => {}
        }
        Ok(due.into_iter().map(|event| (event, event.get().callback)).collect())
    }

    /// Adds what a callback has asked for to the reply.
    fn heed(
        &mut self,
        stopped: &Stopped,
        event: Event,
        response: u32,
        registers: &Block,
        reply: &mut Reply,
    ) -> Outcome {
        reply.toggles_steps |= response & TOGGLE_STEPS != 0;
        if let Cause::Breakpoint(..) = stopped.cause {
            reply.fate = match event.interrupt().reinject {
                0 => Fate::Run,
                1 => Fate::Reinject,
                _ => return Err(Failure::loud("a callback for INT3 must set reinject to 0 or 1")),
            };
        }
        if response & CHANGES != 0 {
            self.ensure_may_write()?;
        }
        if response & SET_REGISTERS != 0 {
            self.change_from(stopped.registers.vcpu(), &block_of(&stopped.registers), registers)?;
        }
        if response & INSTRUCTION != 0 {
            reply.fate = Fate::EmulateAs(
                take_attachment(event, registers, |given: &Instruction| given.is_kept)?.bytes,
            );
        } else if response & READ_DATA != 0 {
            let (given, mut bytes) = (
                take_attachment(event, registers, |given: &ReadData| given.is_kept)?,
                [0; MAX_READ],
            );
            bytes
                .iter_mut()
                .zip(given.bytes)
                .take(given.len as usize)
                .for_each(|(byte, given)| *byte = given);
            reply.fate = Fate::EmulateReading(bytes);
        } else if response & EMULATE_WITHOUT_WRITES != 0 {
            reply.fate = Fate::EmulateWithoutWrites;
        } else if response & EMULATE != 0 {
            reply.fate = Fate::Emulate;
        }
        match response & !(CHANGES | EMULATE | TOGGLE_STEPS) {
            0 => Ok(()),
            rest => Err(Failure::loud(format!("the response {rest:#x} is not supported"))),
        }
    }
}

/// What a callback has put in the place of the registers. It is freed unless the program keeps it.
fn take_attachment<T: Copy>(
    event: Event,
    registers: &Block,
    is_kept: impl Fn(&T) -> u8,
) -> Outcome<T> {
    let place = event.get().attachment;
    if place.is_null() || place.cast_const() == registers.as_ptr().cast() {
        return Err(null().printed());
    }
    let given = unsafe { place.cast::<T>().read() };
    if is_kept(&given) == 0 {
        unsafe { libc::free(place) };
    }
    Ok(given)
}

fn call_back(vmi: Handle, stopped: &Stopped, reply: &mut Reply) -> Outcome {
    let (due, page_mode) = vmi.with(|instance| {
        instance.events()?.0.to_free = Some(Vec::new());
        Ok((instance.prepare(stopped)?, instance.page_mode))
    })?;
    for (event, callback) in due {
        let mut registers = block_of(&stopped.registers);
        event.change(|record| {
            (record.vcpu, record.page_mode, record.attachment) =
                (stopped.registers.vcpu(), page_mode, registers.as_mut_ptr().cast());
        });
        let response = callback.map_or(0, |callback| callback(vmi, event.as_ptr()));
        let outcome =
            vmi.with(|instance| instance.heed(stopped, event, response, &registers, reply));
        event.change(|record| record.attachment = std::ptr::null_mut());
        outcome?;
    }
    Ok(())
}

fn wait(vmi: Handle, limit: Duration) -> Outcome<Option<Stopped>> {
    let deadline = Instant::now() + limit;
    loop {
        let start = Instant::now();
        let part = deadline.saturating_duration_since(start).min(LONGEST_HOLD);
        let stopped = vmi.with_while_waiting(|instance| instance.wait(part))?;
        // A part that ends early has been cut short by a signal.
        if stopped.is_some() || part < LONGEST_HOLD || start.elapsed() < part {
            return Ok(stopped);
        }
    }
}

/// Whatever goes wrong, the vCPU is answered.
fn serve(vmi: Handle, stopped: &Stopped) -> Outcome {
    let mut reply = Reply { fate: Fate::Reinject, toggles_steps: false };
    let outcome = call_back(vmi, stopped, &mut reply);
    let (answered, to_free) = vmi.with(|instance| {
        let to_free = instance.events()?.0.to_free.take();
        let control = instance.control.as_mut().expect("events have a control");
        Ok((control.reply(bare::memory(&instance.guest), reply), to_free))
    })?;
    to_free.into_iter().flatten().for_each(|(event, free)| free(event.as_ptr(), SUCCESS));
    outcome.and(answered.map_err(Into::into))
}

#[unsafe(no_mangle)]
extern "C" fn vmi_events_listen(vmi: Handle, milliseconds: u32) -> Status {
    status(guard(|| {
        let Some(first) = wait(vmi, Duration::from_millis(milliseconds.into()))? else {
            return Ok(());
        };
        let start = Instant::now();
        serve(vmi, &first)?;
        while start.elapsed() < LONGEST_BATCH
            && vmi.with(|instance| Ok(instance.events()?.1.pending()? > 0))?
            && let Some(next) = vmi.with(|instance| instance.wait(Duration::ZERO))?
        {
            serve(vmi, &next)?;
        }
        Ok(())
    }))
}
