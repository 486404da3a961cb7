//! What the C library needs beyond the public interface.

pub use exoscope_hooks::{Control, Fate, Reply, Role, Stopped};
use exoscope_memory::Glance;
pub use exoscope_memory::x86_64::{Context, GENERAL};
pub use exoscope_memory::{Descent, PhysAddr, PhysicalMemory, Refusal, Run, VirtAddr};
pub use exoscope_sources::{Cause, MAX_READ, Rights};

use crate::error::untraceable;
use crate::{Architecture, Guest, Result, Space};

/// Each step of a translation.
pub fn descend(guest: &mut Guest, space: Space, address: u64) -> Result<Descent> {
    let tables = guest.tables(space, address)?.unwrap_or(guest.kernel.page_tables);
    let descent = tables.descend(&Glance::new(memory(guest)), VirtAddr(address));
    descent.map_err(|error| guest.bad_address(error))
}

/// The guest's RAM.
pub fn memory(guest: &Guest) -> &dyn PhysicalMemory {
    guest.kernel.memory(&guest.opened.source)
}

/// What the guest is doing, if its source can say.
pub fn run(guest: &Guest) -> Option<Run> {
    guest.opened.source.run()
}

/// Whether its kernel has all its types and symbols, so that it needs no profile.
pub fn is_described(guest: &Guest) -> bool {
    guest.kernel.ensure_described().is_ok()
}

/// Takes a live guest, so as to write to it or to hear its events.
pub fn control(guest: &mut Guest, has_events: bool) -> Result<Control> {
    guest.refresh()?;
    guest.opened.find_writer();
    let control = match &guest.opened.door {
        None => Err(Refusal::new("it is an image, and is never changed", "name a running guest")),
        Some(_) if has_events && guest.kernel.architecture() != Architecture::X86_64 => {
            Err(Refusal::new("only x86-64 guests have events", "open it without them"))
        }
        Some(door) => Control::open(door, has_events),
    };
    let verb = if has_events { "trace" } else { "write to" };
    control.map_err(|refusal| untraceable(refusal, &guest.target).in_order_to(verb))
}
