//! A guest that has work to do and is allowed to run, yet whose clock stands still.
//!
//! An idle guest has no work, and a paused one, or one on a starved host, gets no processor time.

use std::time::{Duration, Instant};

use exoscope_linux::{
    Kernel, Look, Missing, Phase, Unreadable, bios_clock, has_successor, is_superseded, is_tick,
};
use exoscope_memory::x86_64::Vcpu;
use exoscope_memory::{CpuTime, Run, Source};

use super::{Check, Observation, Pace, series};
use crate::{CheckName, Finding};

/// A CPU that has a task ticks a hundred times a second or more.
const SUSPECT_AFTER: Duration = Duration::from_millis(100);
const HUNG_AFTER: Duration = Duration::from_millis(1500);
/// An idle CPU's watchdog wakes it every four seconds, even if it polls.
const IDLE_HUNG_AFTER: Duration = Duration::from_secs(10);
const BETWEEN_QUESTIONS: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct GuestHang {
    stall: Option<Stall>,
    /// The BIOS's clock before the first look.
    bios_clock: Option<u32>,
    /// Whether the kernel has ticked since, so that this reading belongs to its boot.
    has_ticked: bool,
}

/// A time in which the clock has not moved.
struct Stall {
    ticks: u64,
    since: Instant,
    /// The CPUs that have had a task in every look, once that has been read.
    busy: Option<Vec<u32>>,
    /// The vCPUs' times when they were first asked for, and the most that one has used since.
    start_times: Option<Vec<CpuTime>>,
    used: Duration,
    next_question: Instant,
    /// What shows that it is a hang.
    proof: Option<String>,
    /// Whether the vCPU that spins may as well be in the firmware or in the next kernel.
    may_be_rebooting: bool,
}

impl Check for GuestHang {
    fn ask(&mut self, source: &Source, kernel: &Kernel) -> Result<(), Missing> {
        if source.presence.is_none() {
            return Err(Missing::Source("a running guest"));
        }
        match &mut self.stall {
            None => self.bios_clock = bios_clock(source, kernel),
            Some(stall) if Instant::now() >= stall.next_question => {
                stall.question(source, kernel, self.bios_clock.filter(|_| self.has_ticked));
            }
            Some(_) => {}
        }
        Ok(())
    }

    fn run(&mut self, look: &Look<'_>) -> Result<Observation, Unreadable> {
        let (ticks, now) = (look.ticks()?, Instant::now());
        let Some(stall) = self.stall.as_mut().filter(|stall| stall.ticks == ticks) else {
            self.has_ticked |= self
                .stall
                .as_ref()
                .is_some_and(|last| is_tick(last.ticks, ticks, now - last.since));
            self.stall = Some(Stall {
                ticks,
                since: now,
                // A guest that is seen to tick needs no closer look.
                busy: self.stall.is_none().then(|| look.busy_cpus()).transpose()?,
                start_times: None,
                used: Duration::ZERO,
                next_question: now + SUSPECT_AFTER,
                proof: None,
                may_be_rebooting: false,
            });
            return Ok(Observation::default());
        };
        if stall.busy.as_ref().is_none_or(|busy| !busy.is_empty()) {
            let mut busy = look.busy_cpus()?;
            busy.retain(|cpu| stall.busy.as_ref().is_none_or(|before| before.contains(cpu)));
            stall.busy = Some(busy);
        }
        let is_hung =
            |_: &&String| look.phase() == Ok(Phase::Running) && look.has_panicked() != Ok(true);
        let Some(proof) = stall.proof.as_ref().filter(is_hung) else {
            return Ok(Observation::default());
        };
        if stall.may_be_rebooting {
            let gap = format!(
                "the clock stands still and {proof}, but without registers a hang cannot be told from a reboot"
            );
            return Ok(Observation { gaps: vec![gap], ..Observation::default() });
        }
        let summary = "the guest runs, but its kernel makes no progress".into();
        let busy = series(stall.busy.iter().flatten());
        let evidence =
            format!("its clock stands at tick {ticks}; {proof}; CPUs with a task to run: {busy}");
        let hang = Finding::new(look.kernel, CheckName::GuestHang, ticks, summary, evidence)
            .number("ticks", ticks);
        Ok(Observation { suspects: vec![hang], ..Observation::default() })
    }

    fn pace(&self) -> Pace {
        let is_open = |stall: &Stall| {
            // On a busy host, a vCPU that spins gets only a share of the time.
            let may_spin = stall.since.elapsed() < HUNG_AFTER + 2 * SUSPECT_AFTER + 10 * stall.used;
            stall.proof.is_none() && stall.is_busy() && may_spin
        };
        if self.stall.as_ref().is_some_and(is_open) { Pace::Undecided } else { Pace::EverySweep }
    }
}

impl Stall {
    fn is_busy(&self) -> bool {
        self.busy.as_ref().is_some_and(|busy| !busy.is_empty())
    }

    fn question(&mut self, source: &Source, kernel: &Kernel, bios_clock_at_boot: Option<u32>) {
        let (now, limit) =
            (Instant::now(), if self.is_busy() { HUNG_AFTER } else { IDLE_HUNG_AFTER });
        let stalled = now - self.since;
        // Idle guests stand still for a second or so all the time.
        if !self.is_busy() && stalled < limit / 2 {
            return;
        }
        if let Some(times) = source.cpu_times() {
            let start = self.start_times.get_or_insert_with(|| times.clone());
            let used =
                start.iter().zip(&times).map(|(start, now)| now.used.saturating_sub(start.used));
            self.used = used.max().unwrap_or_default();
        }
        let wait = (limit.saturating_sub(stalled).max(SUSPECT_AFTER / 2)).min(BETWEEN_QUESTIONS);
        let is_near = self.proof.is_none() && (stalled < limit || self.used >= limit / 10);
        self.next_question = now + if is_near { wait } else { BETWEEN_QUESTIONS };
        // The time may be that of all vCPUs together.
        let spins = self.used.min(stalled) >= limit;
        if !spins && (!self.is_busy() || stalled < limit || self.used >= limit / 10) {
            return;
        }
        let (run, vcpus) = (source.run(), source.vcpus_without_pause());
        let sleeps = run == Some(Run::Idle)
            || run == Some(Run::Running) && vcpus.as_deref().is_some_and(are_halted);
        self.may_be_rebooting = vcpus.is_none()
            && source.run_of_only_boot().is_none()
            && bios_clock_at_boot.is_none_or(|then| bios_clock(source, kernel) != Some(then));
        if is_superseded(source, kernel, vcpus) || has_successor(source, kernel) {
            self.proof = None;
        } else if spins {
            self.proof = Some(format!(
                "a vCPU has run for {:.1} s since it last moved",
                self.used.as_secs_f64()
            ));
        } else if sleeps {
            self.proof = Some("every vCPU is halted".into());
        }
    }
}

fn are_halted(vcpus: &[Vcpu]) -> bool {
    vcpus.iter().all(|vcpu| vcpu.is_halted == Some(true) && vcpu.interrupts_enabled == Some(false))
}
