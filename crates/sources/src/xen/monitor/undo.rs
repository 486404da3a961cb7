//! Takes a domain from any state that its record allows to the one it had before.
//!
//! Every step may be repeated, and a vCPU that waited simply runs its instruction afresh.

use std::time::Duration;
use std::{io, thread};

use exoscope_memory::PAGE_SIZE;
use exoscope_memory::x86_64::INT3;

use super::calls::{Calls, RingOrder, Topic};
use super::channel::DeviceModel;
use super::ring::{Answer, Request, Ring, SLOTS};
use super::{Rights, View};
use crate::traps::{Record, Shelf};

/// How long a vCPU that waited for a slot gets to take one.
const QUEUE_SETTLES: Duration = Duration::from_millis(20);

/// `ring` is the one that Xen was given, for a process that has it mapped. `uuid` is the domain's.
pub(super) fn undo(
    calls: Calls,
    uuid: [u8; 16],
    shelf: &Shelf,
    ring: Option<&Ring>,
) -> io::Result<()> {
    let Some(record) = shelf.load()? else { return Ok(()) };
    let domain = || {
        let info = calls.xen.control.domain(calls.id)?;
        io::Result::Ok(info.filter(|info| info.uuid == uuid && !info.is_dying()))
    };
    if let Some(info) = domain()?
        && let Err(error) = restore(calls, &record, ring, info.vcpus().end)
        && domain()?.is_some()
    {
        return Err(error);
    }
    shelf.clear()
}

fn restore(calls: Calls, record: &Record, ring: Option<&Ring>, vcpus: u32) -> io::Result<()> {
    // A frame that the guest has given back since has nothing to restore.
    for (address, &original) in &record.patches {
        match calls.map(address / PAGE_SIZE) {
            Ok(frame) => frame.replace((address % PAGE_SIZE) as usize, INT3, original),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
    }
    if record.views {
        calls.switch_views(false)?;
    }
    let model = DeviceModel::open().map_err(io::Error::other)?;
    for &frame in &record.frames {
        let _ = calls.set_rights(View::Host, frame, Rights::All);
        let _ = model.mark_changed(calls.id, frame, 1);
    }
    for &frame in &record.shadows {
        let _ = calls.remove_frame(frame);
    }
    if record.listening {
        stop_listening(calls, ring, vcpus)?;
    }
    if let Some(pages) = record.page_limit {
        calls.set_page_limit(pages)?;
    }
    if record.paused {
        let _ = calls.unpause();
    }
    Ok(())
}

fn stop_listening(calls: Calls, ring: Option<&Ring>, vcpus: u32) -> io::Result<()> {
    // Each of these waits until no vCPU is on its way into the ring.
    for topic in [Topic::Breakpoint, Topic::Step, Topic::Unemulated] {
        let _ = calls.subscribe(topic, false);
    }
    let frame = calls.ring_frame()?;
    match ring {
        Some(ring) if calls.has_ring() => {
            for _ in 0..vcpus.saturating_sub(1) / SLOTS {
                release(calls, ring, vcpus)?;
                thread::sleep(QUEUE_SETTLES);
            }
            release(calls, ring, vcpus)?;
            calls.ring(RingOrder::Disable)?;
        }
        Some(_) => {}
        // Xen leaves waiting vCPUs paused when a ring goes, and only an answer wakes them.
        None => {
            calls.pause()?;
            let outcome = release_through_new_ring(calls, frame, vcpus);
            calls.unpause().and(outcome)?;
        }
    }
    for vcpu in 0..vcpus {
        let _ = calls.step(vcpu, false);
    }
    let _ = calls.map_or_add(frame);
    Ok(())
}

fn release_through_new_ring(calls: Calls, frame: u64, vcpus: u32) -> io::Result<()> {
    if calls.has_ring() {
        calls.ring(RingOrder::Disable)?;
    }
    let ring = Ring(calls.map_or_add(frame)?);
    ring.reset();
    calls.ring(RingOrder::Enable)?;
    let outcome = release(calls, &ring, vcpus);
    calls.ring(RingOrder::Disable).and(outcome)
}

/// Xen ignores an answer for a vCPU that does not wait.
fn release(calls: Calls, ring: &Ring, vcpus: u32) -> io::Result<()> {
    (0..vcpus).try_for_each(|vcpu| {
        ring.answer(&Request::of_vcpu(vcpu), Answer::default());
        calls.ring(RingOrder::Resume).map(drop)
    })
}
