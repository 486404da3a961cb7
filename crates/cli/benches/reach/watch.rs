//! What the default `exoscope watch` costs the host and the guest.

use std::fs;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use exoscope_lab::{Guest, Kernel, Lines, Machine, Ram};
use procfs::process::{MMPermissions, Process};

use crate::PROGRAM;
use crate::measure::{cpu_time, fill, note, report, run_quietly};

const SPAN: Duration = Duration::from_secs(15);
/// The first round judges all the code once.
const FIRST_ROUND: Duration = Duration::from_secs(3);
const SWEEPS_PER_SECOND: f64 = 20.0;

pub fn run() -> Result<()> {
    for (ram, label) in [(Ram::File, "shared"), (Ram::Private, "private")] {
        let guest = Machine { mib: 1024, ram, ..Machine::new(Kernel::V6_12) }.boot()?;
        fill(&guest, 500)?;
        // QEMU allocates as it emulates, so compare with a span in which nobody watches.
        let start = resident_kib(&guest)?;
        sleep(SPAN);
        let unwatched = resident_kib(&guest)?;
        let (quiet_share, heap) = cost(&guest, &[])?;
        let watched = resident_kib(&guest)?;
        report(
            &format!("processor, {label}"),
            &format!("{quiet_share:.2}% of a core"),
            "under 1%",
            quiet_share < 1.0,
        );
        let growth = |part: usize| (watched[part] - unwatched[part], unwatched[part] - start[part]);
        let (ram_growth, all_growth) = (growth(0), growth(1));
        let figures = format!(
            "guest RAM {:+} KiB ({:+} unwatched), all {:+} ({:+})",
            ram_growth.0, ram_growth.1, all_growth.0, all_growth.1
        );
        report(
            &format!("QEMU's resident memory, {label}"),
            &figures,
            "no growth",
            ram_growth.0 <= ram_growth.1.max(0),
        );

        report(
            &format!("heap and stacks, {label}"),
            &format!("{heap:.1} MiB"),
            "under 64 MiB",
            heap < 64.0,
        );
        let (usual, mean) = system_calls(&guest)?;
        report(
            &format!("system calls in a sweep, {label}"),
            &format!("median {usual}, mean {mean:.1} with the checks"),
            "at most 5",
            usual <= 5,
        );
        guest.run("while :; do /bin/usleep 50000; done & true")?;
        let (share, _) = cost(&guest, &[])?;
        report(
            &format!("processor, an exec in each sweep, {label}"),
            &format!("{share:.2}% of a core"),
            "under 1%",
            share < 1.0,
        );
        let (usual, mean) = system_calls(&guest)?;
        note(
            &format!("system calls then, {label}"),
            &format!("median {usual}, mean {mean:.1} with the reports"),
        );
        guest.run("kill $!")?;
        fill(&guest, 5000)?;
        let (large, heap) = cost(&guest, &[])?;
        let figures =
            format!("{large:.2}% of a core, ratio {:.1}; {heap:.1} MiB", large / quiet_share);
        report(
            &format!("processor, 5,000 against 500, {label}"),
            &figures,
            "at most 12",
            large <= 12.0 * quiet_share,
        );
        let stops = guest.events()?.iter().filter(|event| *event == "STOP").count();
        report(&format!("STOP events, {label}"), &stops.to_string(), "none", stops == 0);
    }
    Ok(())
}

/// Once it has settled: its share of a core in percent, and its anonymous memory in MiB.
pub fn cost(guest: &Guest, options: &[&str]) -> Result<(f64, f64)> {
    let mut watch = Command::new(PROGRAM)
        .args(["watch", guest.name()])
        .args(options)
        .stdout(Stdio::piped())
        .spawn()?;
    let lines = Lines::new(watch.stdout.take().context("no output")?);
    lines.until(|line| line.contains("attached"))?;
    sleep(FIRST_ROUND);
    let (start, before) = (Instant::now(), cpu_time(watch.id())?);
    sleep(SPAN);
    let share = (cpu_time(watch.id())? - before).div_duration_f64(start.elapsed());
    let heap_kib = Process::new(watch.id() as i32)?.status()?.rssanon.context("no RssAnon")?;
    watch.kill()?;
    watch.wait()?;
    Ok((100.0 * share, heap_kib as f64 / 1024.0))
}

/// Of the guest's RAM, which is the one writable gigabyte that holds no code, and of all of QEMU.
fn resident_kib(guest: &Guest) -> Result<[i64; 2]> {
    let mut totals = [0; 2];
    for map in Process::new(guest.pid() as i32)?.smaps()? {
        let kib = map.extension.map.get("Rss").map_or(0, |&bytes| bytes as i64 / 1024);
        let is_ram =
            map.address.1 - map.address.0 == 1 << 30 && !map.perms.contains(MMPermissions::EXECUTE);
        totals = [totals[0] + if is_ram { kib } else { 0 }, totals[1] + kib];
    }
    Ok(totals)
}

/// The median and the mean count from one wait to the next, the wait included.
fn system_calls(guest: &Guest) -> Result<(usize, f64)> {
    let trace = guest.folder().join("strace");
    run_quietly(Command::new("strace").args(["-f", "-o"]).arg(&trace).args([
        PROGRAM,
        "watch",
        guest.name(),
        "--duration",
        "10s",
    ]));
    let trace = fs::read_to_string(trace)?;
    let mut counts: Vec<usize> =
        trace.split("ETIMEDOUT").map(|sweep| sweep.matches('\n').count()).collect();
    // Leave out the first second, in which it attaches and makes its plans, and the exit.
    counts.drain(..SWEEPS_PER_SECOND as usize);
    counts.truncate(counts.len() - 3);
    counts.sort_unstable();
    Ok((counts[counts.len() / 2], counts.iter().sum::<usize>() as f64 / counts.len() as f64))
}
