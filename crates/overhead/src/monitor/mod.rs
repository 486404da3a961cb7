//! A monitor is a process of its own, as a user's would be.
//!
//! It prints a reading once it has settled, and another for each line of its input. It
//! ends when its input does, and so with the study, however that ends.

mod baseline;
mod cache;
mod command;
mod engine;
mod meter;

use std::ffi::OsStr;
use std::io::{self, BufRead, Write};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use exoscope::ProcessName;

pub use self::cache::{PageCache, pages_fetched};
use self::meter::Meter;
pub(crate) use self::meter::{Reading, Tally};
use crate::{Error, Mode, Result};

/// The period of the modes that have one.
const SECOND: Duration = Duration::from_secs(1);
/// How soon a monitor looks again for a guest that it has lost, as in a reboot.
const RETRY: Duration = Duration::from_millis(500);

/// One way of reading a guest.
trait Monitor {
    /// Does its work once, and says when to do it next.
    fn step(&mut self, meter: &Meter) -> Result<Instant, String>;

    /// Whether it has started, and is doing what it will go on doing.
    fn is_ready(&self) -> bool {
        true
    }
}

/// Is the monitor of one run. `mode` is what the study gave as an argument.
pub fn serve(mode: &str, target: &OsStr) -> Result<()> {
    let mode: Mode = serde_json::from_str(mode).map_err(|error| {
        Error::new(error.to_string(), "only `exoscope overhead` starts monitors")
    })?;
    let meter = Arc::new(Meter::default());
    let (alive, ended) = mpsc::channel::<()>();
    let asked = meter.clone();
    thread::spawn(move || {
        io::stdin().lock().lines().map_while(io::Result::ok).for_each(|_| print(&asked.read()));
        drop(alive);
    });
    let wait_until =
        |time: Instant| ended.recv_timeout(time - Instant::now()) == Err(RecvTimeoutError::Timeout);
    let (mut monitor, mut due) = match settle(&mode, target, &meter, wait_until) {
        Ok(settled) => settled,
        Err(cause) => {
            print(&Reading { trouble: Some(cause), ..Reading::default() });
            return Ok(());
        }
    };
    print(&meter.read());
    while wait_until(due) {
        due = monitor.step(&meter).unwrap_or_else(|cause| {
            meter.failed(cause);
            Instant::now() + RETRY
        });
    }
    Ok(())
}

/// Runs the monitor until it is ready, and then to a random point of its period, since runs would
/// otherwise all start at the same. Returns it, with the time of its next step.
fn settle(
    mode: &Mode,
    target: &OsStr,
    meter: &Meter,
    wait_until: impl Fn(Instant) -> bool,
) -> Result<(Box<dyn Monitor>, Instant), String> {
    let (mut monitor, mut run_starts) = (open(mode, target)?, None);
    loop {
        let due = monitor.step(meter)?;
        if monitor.is_ready() {
            run_starts
                .get_or_insert_with(|| Instant::now() + mode.period().mul_f64(fastrand::f64()));
        }
        if !wait_until(run_starts.map_or(due, |start| due.min(start))) {
            return Err("the study has ended".into());
        } else if run_starts.is_some_and(|start| Instant::now() >= start) {
            return Ok((monitor, due));
        }
    }
}

fn open(mode: &Mode, target: &OsStr) -> Result<Box<dyn Monitor>, String> {
    Ok(match mode {
        Mode::None | Mode::Control => return Err("this mode has no monitor".into()),
        Mode::Reattach => Box::new(baseline::Reattach::new(target)),
        Mode::Poll => Box::new(baseline::Cached::new(target, SECOND, None)),
        Mode::Cache => Box::new(baseline::Cached::new(target, Duration::ZERO, None)),
        Mode::Flush(interval) => {
            Box::new(baseline::Cached::new(target, Duration::ZERO, Some(*interval)))
        }
        Mode::Watch(interval) => Box::new(engine::Watching::open(target, *interval)?),
        Mode::Continuous => Box::new(engine::Listing::open(target)?),
        Mode::Command { line, .. } => Box::new(command::Repeated::new(target, line)),
    })
}

/// If the study has gone, the input has ended too.
fn print(reading: &Reading) {
    let line = serde_json::to_string(reading).expect("a reading is plain data");
    let _ = writeln!(io::stdout(), "{line}");
}

/// Finds the processes that are new in each list.
#[derive(Default)]
struct Newcomers {
    last: Vec<u32>,
}

impl Newcomers {
    fn note(&mut self, list: &[ProcessName], meter: &Meter) {
        let pids = || list.iter().map(|process| process.pid);
        if !pids().eq(self.last.iter().copied()) {
            self.last.sort_unstable();
            pids()
                .filter(|pid| self.last.binary_search(pid).is_err())
                .for_each(|pid| meter.saw(pid));
            self.last = pids().collect();
        }
    }
}
