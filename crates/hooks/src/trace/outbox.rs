//! Calls on their way to a reader that may be slow. The guest never waits for it.
// A slot is large, and moves between three owners.
#![allow(clippy::vec_box)]

use std::collections::VecDeque;
use std::sync::Mutex;

use super::call::Slot;
use crate::runner::lock;

/// How many calls may wait, and how much they may hold.
const MAX_CALLS: usize = 65_536;
const MAX_BYTES: usize = 64 << 20;
/// How many slots are kept for use again.
const SPARE: usize = 4096;
/// How many are decoded at once.
const BATCH: usize = 1024;

pub(super) struct Outbox(Mutex<Queue>);

struct Queue {
    /// Each with how many were dropped just before it.
    ready: VecDeque<(u64, Box<Slot>)>,
    spare: Vec<Box<Slot>>,
    bytes: usize,
    dropped: u64,
}

impl Outbox {
    pub fn new() -> Self {
        let (ready, mut spare) = (VecDeque::with_capacity(MAX_CALLS), Vec::with_capacity(SPARE));
        spare.resize_with(SPARE, Slot::new);
        Self(Mutex::new(Queue { ready, spare, bytes: 0, dropped: 0 }))
    }

    pub fn slot(&self) -> Box<Slot> {
        lock(&self.0).spare.pop().unwrap_or_else(Slot::new)
    }

    pub fn discard(&self, slot: Box<Slot>) {
        lock(&self.0).keep(slot);
    }

    pub fn send(&self, slot: Box<Slot>) {
        let mut queue = lock(&self.0);
        if queue.ready.len() < MAX_CALLS && queue.bytes < MAX_BYTES {
            let dropped = std::mem::take(&mut queue.dropped);
            queue.bytes += slot.bytes();
            queue.ready.push_back((dropped, slot));
        } else {
            queue.dropped += 1;
            queue.keep(slot);
        }
    }

    /// Gives `read` the oldest calls, and each count of dropped ones in its place. Says whether
    /// there may be more.
    pub fn take(&self, mut read: impl FnMut(Result<&Slot, u64>)) -> bool {
        for _ in 0..BATCH {
            let mut queue = lock(&self.0);
            let (dropped, slot) = match queue.ready.pop_front() {
                Some((dropped, slot)) => (dropped, Some(slot)),
                None => (std::mem::take(&mut queue.dropped), None),
            };
            queue.bytes -= slot.as_ref().map_or(0, |slot| slot.bytes());
            drop(queue);
            if dropped > 0 {
                read(Err(dropped));
            }
            let Some(mut slot) = slot else { return false };
            read(Ok(&slot));
            slot.capture.trim();
            self.discard(slot);
        }
        true
    }
}

impl Queue {
    fn keep(&mut self, slot: Box<Slot>) {
        if self.spare.len() < SPARE {
            self.spare.push(slot);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_has_no_room_is_counted_in_its_place() {
        let outbox = Outbox::new();
        let send = |vcpu| {
            let mut slot = outbox.slot();
            slot.vcpu = vcpu;
            outbox.send(slot);
        };
        let (last, mut seen) = (MAX_CALLS as u32, Vec::new());
        (0..last + 7).for_each(send);
        outbox.take(|item| seen.push(item.map(|slot| slot.vcpu)));
        send(last + 7);
        while outbox.take(|item| seen.push(item.map(|slot| slot.vcpu))) {}
        assert!(seen.into_iter().eq((0..last).map(Ok).chain([Err(7), Ok(last + 7)])));
    }
}
