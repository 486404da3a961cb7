//! Waits for a kernel that is alive and has booted.

use std::time::{Duration, Instant};

use exoscope_linux::{AttachError, FoundBy, Kernel, Phase, Profile, Search, attach, is_tick};
use exoscope_memory::{ReadPlan, Run, Source};

use super::{Interruption, WatchError};
use crate::Event;

const RETRY: Duration = Duration::from_millis(200);
/// A guest that is this slow to come back is reported, and then tried less often.
const SLOW_BOOT: Duration = Duration::from_secs(60);
const SLOW_RETRY: Duration = Duration::from_secs(1);
const TIME_PER_TRY: u32 = 3;
const BETWEEN_SCANS: Duration = Duration::from_secs(30);
/// An intruder must not keep the watcher waiting by saying that the kernel still boots.
const LONGEST_BOOT: Duration = Duration::from_secs(120);

pub(super) struct Waiting {
    /// How long to wait for the first boot. After a reboot there is no limit.
    patience: Option<Duration>,
    since: Instant,
    next_try: Instant,
    next_scan: Instant,
    /// The kernel that the last try found, and its ticks then.
    last_seen: Option<([u64; 2], u64)>,
    has_warned: bool,
    is_paused: bool,
}

impl Waiting {
    pub fn first(patience: Duration) -> Self {
        Self { patience: Some(patience), next_scan: Instant::now(), ..Self::after_reboot() }
    }

    pub fn after_reboot() -> Self {
        let now = Instant::now();
        Self {
            patience: None,
            since: now,
            next_try: now,
            next_scan: now + BETWEEN_SCANS,
            last_seen: None,
            has_warned: false,
            is_paused: false,
        }
    }

    pub fn poll(
        &mut self,
        source: &Source,
        may_scan: bool,
        profile: Option<&Profile>,
        events: &mut Vec<Event>,
    ) -> Result<Option<Kernel>, Interruption> {
        let now = Instant::now();
        if now < self.next_try {
            return Ok(None);
        }
        if source.run_of_only_boot().is_some_and(Run::has_ended) {
            return Err(Interruption::Ended);
        }
        let is_image = source.presence.is_none() && self.patience.is_some();
        let search =
            if may_scan && now >= self.next_scan { Search::Thorough } else { Search::Quick };
        let mut outcome = attach(source, search);
        let misfit = outcome
            .as_mut()
            .ok()
            .zip(profile)
            .and_then(|(kernel, profile)| kernel.adopt(source, profile).err());
        match (misfit, &mut outcome) {
            (Some(wrong), _) if self.patience.is_some() => {
                return Err(Interruption::Failed(WatchError::WrongProfile(wrong)));
            }
            // A guest that reboots into another kernel is still watched.
            (Some(wrong), Ok(kernel)) => {
                kernel.warnings.push(format!("this boot is read without a profile: {wrong}"))
            }
            _ => {}
        }
        if search == Search::Thorough {
            self.next_scan = Instant::now() + BETWEEN_SCANS;
        }
        let failure = match outcome {
            Ok(kernel) if is_image && kernel.missing_ram > 0 => {
                return Err(Interruption::Failed(WatchError::CutOff(kernel.missing_ram)));
            }
            Ok(kernel) if is_image || self.is_ready(source, &kernel)? => {
                events.extend(
                    std::mem::take(&mut self.is_paused)
                        .then_some(Event::Resumed)
                        .filter(|_| !is_paused(source)),
                );
                return Ok(Some(kernel));
            }
            Ok(_) => None,
            Err(AttachError::Lost(lost)) => return Err(Interruption::Lost(lost)),
            Err(failure) if is_image => {
                return Err(Interruption::Failed(WatchError::Attach(failure)));
            }
            Err(failure) => Some(failure),
        };
        self.keep_waiting(source, failure, events)?;
        // On a slow host, the tries must leave the guest time to boot.
        if search == Search::Quick {
            self.next_try = self.next_try.max(now + now.elapsed() * TIME_PER_TRY);
        }
        Ok(None)
    }

    fn is_ready(&mut self, source: &Source, kernel: &Kernel) -> Result<bool, Interruption> {
        let (phase, time, ticks) = kernel.look(source, &mut ReadPlan::default(), |look| {
            (look.phase(), look.time(), look.ticks())
        })?;
        if phase == Ok(Phase::Booting) && time.is_ok_and(|time| time.uptime < LONGEST_BOOT) {
            return Ok(false);
        }
        if kernel.is_half_inferred() && self.since.elapsed() < LONGEST_BOOT {
            return Ok(false);
        }
        // Until the next boot has come far, only registers can tell that the last kernel is dead.
        let may_be_dead = kernel.found_by != FoundBy::Registers
            && (self.patience.is_none() || phase == Ok(Phase::Stopping));
        let seen = (kernel.boot_identity(), ticks.unwrap_or(0));
        let has_ticked = self
            .last_seen
            .replace(seen)
            .is_some_and(|last| last.0 == seen.0 && is_tick(last.1, seen.1, self.since.elapsed()));
        Ok(!may_be_dead || has_ticked)
    }

    fn keep_waiting(
        &mut self,
        source: &Source,
        failure: Option<AttachError>,
        events: &mut Vec<Event>,
    ) -> Result<(), Interruption> {
        let now = Instant::now();
        let is_paused = is_paused(source);
        if std::mem::replace(&mut self.is_paused, is_paused) != is_paused {
            events.push(if is_paused {
                super::pulse::paused_by_hypervisor()
            } else {
                Event::Resumed
            });
        }
        if is_paused || failure == Some(AttachError::Unstarted) {
            self.since = now;
        }
        let waited = now - self.since;
        let cause = failure
            .as_ref()
            .map_or("its kernel is starting or stopping".into(), AttachError::to_string);
        if let (Some(patience), Some(failure)) = (self.patience, failure)
            && waited >= patience
        {
            return Err(Interruption::Failed(WatchError::Attach(failure)));
        }
        if !self.has_warned && (self.patience.is_some() || waited >= SLOW_BOOT) {
            self.has_warned = true;
            let limit = self
                .patience
                .map(|patience| format!(", for up to {patience:?}"))
                .unwrap_or_default();
            events.push(Event::Warning(format!("waiting for the guest to boot{limit}: {cause}")));
        }
        self.next_try = now + if waited < SLOW_BOOT { RETRY } else { SLOW_RETRY };
        Ok(())
    }
}

fn is_paused(source: &Source) -> bool {
    source.run() == Some(Run::Paused)
}
