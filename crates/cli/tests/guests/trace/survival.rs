//! However a tracer ends, the guest runs on with no trap. One that was left would stall or crash the
//! threads of `calls forever`, which pass the traced call all the time on every vCPU.

use std::time::Instant;

use fastrand::Rng;

use super::hiding::{Function, kernel_page};
use crate::bed::{Bed, Place, Running};
use crate::support::Result;

const TRACE: &str = "exoscope --json trace $GUEST --syscall getpriority --results";

struct Busy<'a>(&'a Bed<'a>, String);

impl<'a> Busy<'a> {
    fn start(bed: &'a Bed<'a>) -> Result<Self> {
        Ok(Self(bed, bed.guest.run("echo $(calls forever)")?))
    }

    fn ensure_free(&self) -> Result {
        self.0.wait_for_guardian()?;
        self.0.guest.run("calls advance").map(drop)
    }
}

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        let _ = self.0.guest.run(&format!("kill {}", self.1));
    }
}

fn guardian(bed: &Bed<'_>, tracer: &Running<'_>) -> Result<String> {
    bed.shell(&format!("cat /proc/{}/task/*/children", tracer.pid))
}

/// Sends a signal at a seeded moment after the record appears, which is before the first change.
fn signal_soon(bed: &Bed<'_>, tracer: &mut Running<'_>, signal: &str, random: &mut Rng) -> Result {
    let appear = "until [ -e ${EXOSCOPE_RUN_DIR:-/run/exoscope}/*.json ]; do sleep 0.02; done";
    let pid = tracer.pid;
    // Under Bochs, setting the breakpoints takes a good part of this.
    let most = if matches!(bed.host, Place::Xen(_)) { 3000 } else { 200 };
    bed.shell(&format!("{appear}; sleep 0.{:04}; kill -{signal} -{pid}", random.u32(..most)))?;
    assert_eq!(tracer.wait()?, if signal == "KILL" { 137 } else { 0 }, "{:?}", tracer.warnings);
    Ok(())
}

/// Each round ends a trace in each way.
pub fn every_end_leaves_no_trap(bed: &Bed<'_>, choices: &[&str], rounds: usize) -> Result {
    let checksum = kernel_page(bed)?;
    let (before, busy, mut random) = (checksum()?, Busy::start(bed)?, Rng::with_seed(1));
    for round in 0..rounds {
        let command = format!("{TRACE} {}", choices[round % choices.len()]);
        for signal in ["KILL", "INT"] {
            let mut trace = bed.spawn(&format!("{command} --name nobody"))?;
            if random.bool() {
                trace.next("attached")?;
            }
            signal_soon(bed, &mut trace, signal, &mut random)?;
            busy.ensure_free()?;
        }
        for end in [
            format!("--duration {}ms >/dev/null", random.u32(..20)),
            format!("| head -n {}", random.u32(1..20)),
        ] {
            assert_eq!(bed.run(&format!("sh -c '{command} {end}'"))?.stderr, "");
            busy.ensure_free()?;
        }
    }
    assert_eq!(checksum()?, before);
    Ok(())
}

/// The library's example starts in a third of the command's time, which counts under Bochs.
pub fn a_hundred_kills_leave_no_trap(bed: &Bed<'_>, choices: &[&str]) -> Result {
    let checksum = kernel_page(bed)?;
    let (before, busy, mut random) = (checksum()?, Busy::start(bed)?, Rng::with_seed(1));
    for (round, choice) in choices.iter().cycle().take(100).enumerate() {
        let mut held = bed.spawn(&format!("hold $GUEST kernel __x64_sys_getpriority {choice}"))?;
        signal_soon(bed, &mut held, "KILL", &mut random)?;
        busy.ensure_free()?;
        println!(
            "kill {round} came {} the breakpoint was set",
            if held.warnings.iter().any(|line| line == choice) { "after" } else { "before" }
        );
    }
    assert_eq!(checksum()?, before);
    Ok(())
}

pub fn the_next_start_removes_what_two_kills_leave(bed: &Bed<'_>, options: &str) -> Result {
    let busy = Busy::start(bed)?;
    for mend in ["--clean-up", "--syscall sync --duration 0"] {
        let mut trace = bed.spawn(&format!("{TRACE} {options} --name nobody"))?;
        trace.next("attached")?;
        bed.shell(&format!("kill -KILL {} {}", guardian(bed, &trace)?, trace.pid))?;
        trace.wait()?;
        bed.shell("ls ${EXOSCOPE_RUN_DIR:-/run/exoscope}/*.json")?;
        assert_eq!(bed.run(&format!("exoscope trace $GUEST {mend}"))?.status, Some(0));
        busy.ensure_free()?;
    }
    let mut trace = bed.spawn(&format!("{TRACE} {options} --name nobody"))?;
    trace.next("attached")?;
    bed.shell(&format!("kill -KILL {}", guardian(bed, &trace)?))?;
    trace.stop()?;
    busy.ensure_free()
}

pub fn the_library_removes_a_hook_on_drop_and_on_a_panic(
    bed: &Bed<'_>,
    choices: &[&str],
    rounds: usize,
) -> Result {
    const CALLS: u64 = 200;
    let function = Function::start(bed)?;
    let hold = |round: usize| -> Result<Running<'_>> {
        let choice = choices[round % choices.len()];
        let running = bed.spawn(&format!(
            "hold $GUEST {} {:x} {choice}",
            function.pid,
            function.address + 4
        ))?;
        assert!(running.lines.until(|_| true)?.concat().starts_with(choice));
        Ok(running)
    };
    let mut held = hold(0)?;
    let start = Instant::now();
    assert_eq!(function.ask(&format!("call {CALLS}"))?, "ok");
    let counts: Vec<u64> =
        held.ask("drop")?.split(' ').map(|count| count.parse().unwrap()).collect();
    // The first two hits count what setting up and first uses took. Upkeep allocates too, between
    // hits, twenty times a second.
    let most = 2 + start.elapsed().as_millis() as u64 / 50 + 1;
    assert!(counts[0] == CALLS && counts[1] <= most.min(CALLS - 1), "{counts:?}");
    assert_eq!(function.ask("call 5")?, "ok");
    assert!(held.ask("count")?.starts_with(&format!("{CALLS} ")));
    held.send("end")?;
    assert_eq!(held.wait()?, 0);
    for round in 0..rounds {
        let mut held = hold(round)?;
        held.ask("panic")?;
        assert_eq!(function.ask("call 5")?, "ok");
        bed.wait_for_guardian()?;
        held.send("end")?;
        assert_eq!(held.wait()?, 1);
        assert!(
            held.warnings.iter().any(|line| line.contains("a callback has panicked")),
            "{:?}",
            held.warnings
        );
    }
    Ok(())
}
