//! What tracking costs in VM exits, by Xen's own trace, and at each switch between processes.

use anyhow::{Context, Result};

use crate::Shell;
use crate::xen::{Dom0, Exit};

/// Intel's numbers for the reasons.
const EXCEPTION: u32 = 0;
const INTERRUPT: u32 = 1;
const INTERRUPT_WINDOW: u32 = 7;
const CPUID: u32 = 10;
const VMCALL: u32 = 18;
const MSR_WRITE: u32 = 32;
/// Xen hands the floating-point registers back to a guest at this exception, after dom0 has run.
const NO_FPU: u32 = 7;
/// The hypercall that sets the guest's timer.
const VCPU_OP: u32 = 24;
const END_OF_INTERRUPT: u32 = 0x80b;

/// One run of the program `switches`, after its set-up.
#[derive(Clone, Copy, Debug, Default)]
pub struct Switches {
    /// The nanoseconds of one switch to another process and back.
    pub nanoseconds: u64,
    /// The exits that come with time alone: for the host's interrupts, and two for each of the guest's ticks.
    pub unrelated: usize,
    /// The other hypercalls.
    pub hypercalls: usize,
    /// The other exits.
    pub others: usize,
}

impl Switches {
    /// Runs it under a method, or "none", in the only guest of a host on Bochs.
    pub fn measure(dom0: &Dom0, guest: &Shell, method: &str) -> Result<Self> {
        let trace = dom0.trace_exits()?;
        let output = guest.run(&format!("switches {method}"))?;
        let exits = trace.exits()?;
        let (mark, nanoseconds) = output.split_once(' ').context(output.clone())?;
        let mark: u64 = mark.parse()?;
        let parts: Vec<_> =
            exits.split(|exit| (exit.reason, exit.address) == (CPUID, mark)).collect();
        let [_, between, _] = parts[..] else { anyhow::bail!("the trace lacks a mark") };
        let mut own = Self { nanoseconds: nanoseconds.parse()?, ..Self::default() };
        let mut unanswered_timers = 0;
        for &Exit { reason, detail, .. } in between {
            let count = match (reason, detail) {
                (INTERRUPT | INTERRUPT_WINDOW, _) | (EXCEPTION, Some(NO_FPU)) => &mut own.unrelated,
                (VMCALL, Some(VCPU_OP)) => {
                    unanswered_timers += 1;
                    &mut own.unrelated
                }
                (VMCALL, _) => &mut own.hypercalls,
                (MSR_WRITE, Some(END_OF_INTERRUPT)) if unanswered_timers >= 0 => {
                    unanswered_timers -= 1;
                    &mut own.unrelated
                }
                _ => &mut own.others,
            };
            *count += 1;
        }
        Ok(own)
    }
}
