//! Calls that wait for their end: for a result, or for arguments that the kernel has yet to page in.
//!
//! The trap lies where the call will return to, and is armed only while one waits. Nothing on the
//! guest's stack is changed, so a call that outlives the tracer comes to no harm.

use exoscope_memory::{PageTables, Refusal, VirtAddr};
use foldhash::HashMap;

use super::call::Slot;
use crate::backend::Key;
use crate::site::Place;
use crate::traps::{FIRST_HELPER, Tag, Traps};

pub(super) const RETURN: Tag = FIRST_HELPER;
const MAX_WAITING: usize = 16_384;
const MAX_BYTES: usize = 64 << 20;
const MAX_SITES: usize = 4096;

pub(super) struct Waiting {
    pub slot: Box<Slot>,
    /// Its process's, for as long as an argument is missing.
    pub tables: Option<PageTables>,
    returns_to: VirtAddr,
    bytes: usize,
}

#[derive(Default)]
pub(super) struct Returns {
    /// By the stack pointer after the return. A tail call shares that, and comes one deeper.
    waiting: HashMap<(u64, u8), Waiting>,
    /// Each place's trap, if it can have one, and how many calls wait for it.
    sites: HashMap<VirtAddr, (Option<Key>, usize)>,
    bytes: usize,
}

impl Returns {
    /// Keeps a call whose stack is at `stack`, or gives it back if its return cannot be caught.
    pub fn keep(
        &mut self,
        traps: &mut Traps<'_>,
        (stack, returns_to): (VirtAddr, VirtAddr),
        slot: Box<Slot>,
        tables: Option<PageTables>,
    ) -> Option<Box<Slot>> {
        // A module's code can go, and other code can come in its place.
        let site = self.sites.get(&returns_to).copied();
        let is_gone = |(key, count): (Option<Key>, usize)| {
            count == 0 && key.is_some_and(|key| !traps.has(key, RETURN))
        };
        if site.map_or(self.sites.len() < MAX_SITES, is_gone) {
            let place =
                traps.sight.look_once(|look| Place::after_call(look, returns_to)).ok().flatten();
            self.sites.insert(
                returns_to,
                (place.and_then(|place| traps.add_helper(&place, RETURN).ok()), 0),
            );
        }
        let has_room = self.waiting.len() < MAX_WAITING && self.bytes < MAX_BYTES;
        let mut keys = (0..=u8::MAX).map(|depth| ((stack + 8).0, depth));
        let free = keys.find(|key| !self.waiting.contains_key(key)).filter(|_| has_room);
        let (Some((Some(trap), count)), Some(key)) = (self.sites.get_mut(&returns_to), free) else {
            return Some(slot);
        };
        if *count == 0 && traps.arm(*trap, RETURN, true).is_err() {
            let _ = traps.arm(*trap, RETURN, false);
            return Some(slot);
        }
        *count += 1;
        self.bytes += slot.bytes();
        self.waiting.insert(key, Waiting { bytes: slot.bytes(), slot, tables, returns_to });
        None
    }

    /// Gives `end` each call that returns with this stack pointer, the outermost first.
    pub fn take_returning(
        &mut self,
        traps: &mut Traps<'_>,
        stack: VirtAddr,
        mut end: impl FnMut(Waiting, VirtAddr),
    ) -> Result<(), Refusal> {
        for depth in 0..=u8::MAX {
            let Some(waiting) = self.waiting.remove(&(stack.0, depth)) else { break };
            let returns_to = waiting.returns_to;
            self.release(traps, &waiting)?;
            end(waiting, returns_to);
        }
        Ok(())
    }

    /// Gives `end` each call that need not wait any longer.
    pub fn take_if(
        &mut self,
        traps: &mut Traps<'_>,
        mut is_done: impl FnMut(&mut Waiting) -> bool,
        mut end: impl FnMut(Waiting),
    ) -> Result<(), Refusal> {
        let done: Vec<Waiting> = self
            .waiting
            .extract_if(|_, waiting| is_done(waiting))
            .map(|(_, waiting)| waiting)
            .collect();
        done.into_iter()
            .try_for_each(|waiting| self.release(traps, &waiting).map(|()| end(waiting)))
    }

    fn release(&mut self, traps: &mut Traps<'_>, waiting: &Waiting) -> Result<(), Refusal> {
        self.bytes -= waiting.bytes;
        let Some((Some(trap), count)) = self.sites.get_mut(&waiting.returns_to) else {
            return Ok(());
        };
        *count -= 1;
        if *count == 0 { traps.arm(*trap, RETURN, false) } else { Ok(()) }
    }

    pub fn all(&mut self) -> impl Iterator<Item = &mut Waiting> {
        self.waiting.values_mut()
    }

    /// All of them, the oldest first, once there are no traps any more.
    pub fn into_slots(self) -> impl Iterator<Item = Box<Slot>> {
        let mut slots: Vec<_> = self.waiting.into_values().map(|waiting| waiting.slot).collect();
        slots.sort_by_key(|slot| slot.time);
        slots.into_iter()
    }
}
