//! Orders for a client that sets its own traps, and waits only when it likes.

use std::time::{Duration, Instant};

use exoscope_memory::{PhysAddr, Refusal};

use super::calls::Topic;
use super::{Monitor, Request, refused};

/// The record is rewritten for each change, so frames enter it in aligned groups of this many.
const FRAMES_IN_A_GROUP: u64 = 512;

impl Monitor {
    /// Says whether an `int3` stops its vCPU, or is the guest's own affair.
    pub fn report_breakpoints(&self, is_on: bool) -> Result<(), Refusal> {
        self.calls.subscribe(Topic::Breakpoint, is_on).map_err(refused("send the domain's events"))
    }

    /// Has a vCPU stop after each instruction.
    pub fn start_steps(&self, vcpu: u32) -> Result<(), Refusal> {
        self.calls.step(vcpu, true).map_err(refused("start single steps"))
    }

    /// Says what the guest has at a byte that may be an `int3` of ours from now on.
    pub fn note_patch(&mut self, at: PhysAddr, original: u8) -> Result<(), Refusal> {
        if self.claim.record().patches.get(&at.0) == Some(&original) {
            return Ok(());
        }
        self.claim.note(|record| _ = record.patches.insert(at.0, original))
    }

    /// Says that the rights of a frame are going to be changed.
    pub fn note_frames_around(&mut self, frame: u64) -> Result<(), Refusal> {
        if self.claim.record().frames.contains(&frame) {
            return Ok(());
        }
        let first = frame - frame % FRAMES_IN_A_GROUP;
        self.claim.note(|record| record.frames.extend(first..=first + (FRAMES_IN_A_GROUP - 1)))
    }

    /// How many events have no answer yet.
    pub fn pending(&self) -> usize {
        self.ring.pending()
    }

    /// As [`Self::wait`], for a limited time. A signal ends it too.
    pub fn wait_for(&self, request: &mut Request, limit: Duration) -> Result<bool, Refusal> {
        let (deadline, failed) = (Instant::now() + limit, refused("send the domain's events"));
        while !self.ring.peek(request) {
            if !self
                .channels
                .is_signalled(deadline.saturating_duration_since(Instant::now()))
                .map_err(&failed)?
            {
                return Ok(false);
            }
            self.channels.wait().map_err(&failed)?;
        }
        Ok(true)
    }
}
