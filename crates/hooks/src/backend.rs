//! What Xen's and QEMU's ways of trapping have in common.

use exoscope_memory::x86_64::Context;
use exoscope_memory::{PhysAddr, Refusal, VirtAddr};
use exoscope_sources::Waker;

use crate::sight::Sight;
use crate::site::Place;
use crate::{Hiding, Method};

/// What tells one trap from another: a physical address on Xen, and a virtual one on QEMU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Key(pub u64);

/// A vCPU at a trap.
#[derive(Clone, Copy)]
pub(crate) struct Stop {
    pub key: Key,
    pub vcpu: u32,
    pub context: Context,
}

/// Says whether a trap may stay, after the guest has written to its page.
pub(crate) type Judge<'j> = &'j dyn Fn(Key) -> bool;

pub(crate) trait Backend {
    fn waker(&self) -> Waker;

    fn key(&self, place: &Place) -> Key;

    /// Whether a trap stays behind when the guest moves its code to another page.
    fn is_bound_to_pages(&self) -> bool;

    /// The weakest hiding of any trap so far.
    fn hiding(&self) -> Hiding;

    /// Makes a trap, not yet armed. Without a method, it gets the cheapest that is safe.
    fn add(&mut self, place: &Place, method: Option<Method>) -> Result<(), Refusal>;

    fn has(&self, key: Key) -> bool;

    /// Switches a trap on or off, with no allocation or mapping.
    fn arm(&mut self, key: Key, is_armed: bool) -> Result<(), Refusal>;

    fn remove(&mut self, key: Key) -> Result<(), Refusal>;

    /// Waits for a hit, which must be resumed. It may return early with none.
    fn wait(&mut self, sight: &Sight<'_>, judge: Judge<'_>) -> Result<Option<Stop>, Refusal>;

    fn resume(&mut self, sight: &Sight<'_>, stop: &Stop) -> Result<(), Refusal>;

    /// Lets the vCPU go on with other registers, and so without running its instruction.
    fn divert(&mut self, context: &Context) -> Result<(), Refusal>;

    /// Writes bytes within one page for the vCPU that has stopped, which knows them by both addresses.
    fn store(&mut self, at: (VirtAddr, PhysAddr), bytes: &[u8]) -> bool;

    /// Stops the other vCPUs during a hit, or lets them run again.
    fn pause(&mut self, is_paused: bool) -> Result<(), Refusal>;

    /// Catches up with what has changed without a vCPU's stopping.
    fn tend(&mut self, judge: Judge<'_>) -> Result<(), Refusal>;

    fn close(self: Box<Self>) -> Result<(), Refusal>;
}

pub(crate) fn cannot_skip(place: &Place) -> Refusal {
    Refusal::new(
        format!("skip cannot carry out the instruction at {}", place.at),
        "leave the method out, so that each site gets one that suits it",
    )
}
