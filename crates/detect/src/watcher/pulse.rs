//! Tells from the guest's clock whether its kernel runs, is paused, or has been left behind.
//!
//! While the clock ticks, nothing else needs asking. That keeps a sweep cheap, and the
//! hypervisor's monitor free for others.

use std::time::{Duration, Instant};

use exoscope_linux::{FoundBy, Kernel, has_successor, is_superseded, is_tick, rests_in_kernel};
use exoscope_memory::{ReadPlan, Run, Source};

use super::Interruption;
use crate::Event;

/// How long the clock stands still before, and between, questions to the hypervisor.
const ASK_AFTER: Duration = Duration::from_secs(1);
/// Before RAM is searched for another kernel, where nothing else would show one.
const SEARCH_AFTER: Duration = Duration::from_secs(5);
/// An idle kernel's watchdog wakes it every four seconds.
const STALLED_AFTER: Duration = Duration::from_secs(10);

pub(super) struct Pulse {
    /// The last three readings. One copy of a counter can be torn, but their median is not.
    readings: [u64; 3],
    ticked_at: Instant,
    has_ticked: bool,
    asked_at: Instant,
    is_paused: bool,
    /// When the kernel was last known to be the guest's.
    pub alive_at: Instant,
}

pub(super) fn paused_by_hypervisor() -> Event {
    Event::Paused { reason: "the hypervisor has paused the guest".into() }
}

impl Pulse {
    pub fn new(ticks: u64) -> Self {
        let now = Instant::now();
        Self {
            readings: [ticks; 3],
            ticked_at: now,
            has_ticked: false,
            asked_at: now,
            is_paused: false,
            alive_at: now,
        }
    }

    pub fn ticks(&self) -> u64 {
        median(self.readings)
    }

    /// The time in which the guest did not exist is no stall of its clock.
    pub fn excuse_absence(&mut self) {
        self.ticked_at = Instant::now();
    }

    pub fn take(
        &mut self,
        source: &Source,
        kernel: &Kernel,
        ticks: u64,
        now: Instant,
        events: &mut Vec<Event>,
    ) -> Result<(), Interruption> {
        let before = self.readings;
        self.readings = [before[1], before[2], ticks];
        // A reboot that was missed altogether, or a return to a snapshot.
        if median(self.readings) < median(before) {
            return Err(Interruption::Rebooted);
        }
        if is_tick(before[2], ticks, now - self.ticked_at) {
            (self.ticked_at, self.alive_at, self.has_ticked) = (now, now, true);
            events.extend(std::mem::take(&mut self.is_paused).then_some(Event::Resumed));
            return Ok(());
        }
        source.check_presence().map_err(Interruption::Lost)?;
        let is_image = source.presence.is_none() && !self.has_ticked;
        if is_image {
            self.alive_at = now;
        }
        if now - self.ticked_at.max(self.asked_at) < ASK_AFTER {
            return Ok(());
        }
        self.asked_at = now;
        let answer = source.run();
        if answer.is_some_and(Run::has_ended) {
            return Err(Interruption::Ended);
        }
        // A monitor that has just failed to answer is not waited for again.
        let vcpus = answer.and_then(|_| source.vcpus_without_pause());
        let is_certain = vcpus.is_some() || rests_in_kernel(source);
        let has_stalled =
            now - self.ticked_at >= SEARCH_AFTER && !is_image && answer != Some(Run::Paused);
        if is_superseded(source, kernel, vcpus)
            && (!is_image || kernel.found_by == FoundBy::Trampoline)
            || has_stalled && has_successor(source, kernel)
        {
            // The guest may have woken meanwhile, and left the page tables that it was using.
            let still =
                kernel.look(source, &mut ReadPlan::default(), |look| look.ticks())? == Ok(ticks);
            return if still { Err(Interruption::Rebooted) } else { Ok(()) };
        }
        if is_certain {
            self.alive_at = now;
        }
        let stalled = now - self.ticked_at;
        let paused = if matches!(answer, Some(Run::Paused | Run::Unstarted)) {
            Some(paused_by_hypervisor())
        } else {
            let reason = format!(
                "the guest's clock has stood still for {} s: it is paused, halted or hung",
                stalled.as_secs()
            );
            (stalled >= STALLED_AFTER && !is_image).then_some(Event::Paused { reason })
        };
        events.extend(paused.filter(|_| !std::mem::replace(&mut self.is_paused, true)));
        Ok(())
    }
}

fn median(mut readings: [u64; 3]) -> u64 {
    readings.sort_unstable();
    readings[1]
}
