use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use exoscope_lab::Shell;
use nix::time::ClockId;
use nix::unistd::Pid;

/// The median seconds of each job. They take turns, so that the host's noise falls on all alike.
pub fn race<const N: usize>(
    rounds: usize,
    repeats: u32,
    mut jobs: [&mut dyn FnMut(); N],
) -> [f64; N] {
    let mut times = [const { Vec::new() }; N];
    for _ in 0..rounds {
        for (job, times) in jobs.iter_mut().zip(&mut times) {
            let start = Instant::now();
            (0..repeats).for_each(|_| job());
            times.push(start.elapsed().as_secs_f64() / f64::from(repeats));
        }
    }
    times.map(|mut times| {
        times.sort_by(f64::total_cmp);
        times[rounds / 2]
    })
}

/// Of all the threads that a process has had.
pub fn cpu_time(pid: u32) -> Result<Duration> {
    Ok(ClockId::pid_cpu_clock_id(Pid::from_raw(pid as i32))?.now()?.into())
}

pub fn run_quietly(command: &mut Command) {
    assert!(command.stdout(Stdio::null()).status().unwrap().success(), "{command:?} failed");
}

/// Brings the guest to this many processes.
pub fn fill(guest: &Shell, processes: usize) -> Result<()> {
    let count = || -> Result<usize> { Ok(guest.run("set -- /proc/[0-9]*; echo $#")?.parse()?) };
    guest.run(&format!("workload idle {} idle", processes - count()?))?;
    ensure!(count()?.abs_diff(processes) < 10, "the guest has {} processes", count()?);
    Ok(())
}

pub fn report(what: &str, figures: &str, target: &str, is_met: bool) {
    println!("{what:<46} {figures:<52} {} {target}", if is_met { "met:   " } else { "MISSED:" });
}

pub fn note(what: &str, figures: &str) {
    println!("{what:<46} {figures}");
}
