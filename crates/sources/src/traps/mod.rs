//! The way to a live guest's breakpoints, and what keeps them from outliving their owner.

mod record;
mod unpatched;

use std::path::Path;
use std::sync::Arc;

use exoscope_memory::Refusal;

pub(crate) use self::record::{Claim, Record, Shelf};
pub(crate) use self::unpatched::{Originals, PatchNews, unpatch, unpatch_by};
use crate::qemu::StubDoor;
use crate::xen::MonitorDoor;

/// Ends a wait for a hit, from any thread.
pub type Waker = Arc<dyn Fn() + Send + Sync>;

/// How a guest's breakpoints are reached. Having one changes nothing.
pub enum Door {
    /// Through Xen's events.
    Xen(MonitorDoor),
    /// Through QEMU's GDB stub.
    Qemu(StubDoor),
}

impl Door {
    /// Undoes what a tracer and its guardian have left, if both were killed, and says whether they had.
    pub fn clean_up(&self, gdb: Option<&Path>) -> Result<bool, Refusal> {
        match self {
            _ if !self.has_leftovers() => return Ok(false),
            Self::Xen(door) => door.claim().map(drop)?,
            Self::Qemu(door) => door.open(gdb)?.close()?,
        }
        Ok(true)
    }

    /// Whether the guest may have breakpoints that nobody serves.
    pub fn has_leftovers(&self) -> bool {
        self.shelf().is_orphaned()
    }

    pub(crate) fn shelf(&self) -> Shelf {
        match self {
            Self::Xen(door) => door.shelf(),
            Self::Qemu(door) => door.shelf.clone(),
        }
    }
}

/// What to do if a guardian could not finish.
pub(crate) const BY_HAND: &str = "`exoscope trace TARGET --clean-up` tries again";

pub(crate) fn taken() -> Refusal {
    Refusal::new(
        "another exoscope has breakpoints in it",
        "stop the other `trace` or `watch --exact`; a guest takes one at a time",
    )
}
