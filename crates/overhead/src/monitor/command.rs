//! A command of the user's. One that ends is run again, once a second.

use std::ffi::{OsStr, OsString};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use exoscope_memory::Run;
use rustix::process::Signal;

use super::{Meter, Monitor, SECOND};
use crate::job::{Happening, Job};

/// The study's own processes in the guest run this program.
const PROBE: &str = "sleep";
/// How long a step waits for output, before the monitor sees whether it should end.
const SLICE: Duration = Duration::from_millis(100);
const GRACE: Duration = Duration::from_secs(3);

pub(super) struct Repeated {
    target: OsString,
    line: String,
    first_start: Instant,
    running: Option<(Job, Instant)>,
    has_ended_before: bool,
}

impl Repeated {
    pub fn new(target: &OsStr, line: &str) -> Self {
        Self {
            target: target.into(),
            line: line.into(),
            first_start: Instant::now(),
            running: None,
            has_ended_before: false,
        }
    }
}

impl Monitor for Repeated {
    fn step(&mut self, meter: &Meter) -> Result<Instant, String> {
        let (job, start) = match &mut self.running {
            Some(running) => running,
            idle => {
                let job = Job::shell(&self.line).map_err(|error| error.to_string())?;
                meter.session.store(job.id(), Ordering::Relaxed);
                idle.insert((job, Instant::now()))
            }
        };
        let (start, deadline) = (*start, Instant::now() + SLICE);
        loop {
            match job.next(deadline) {
                Happening::Line(_, line) => named_pids(&line).for_each(|pid| meter.saw(pid)),
                Happening::Nothing => return Ok(deadline),
                Happening::Ended(_, status) => {
                    let outcome = if status.success() {
                        Ok(start + SECOND)
                    } else {
                        Err(job.epitaph(status))
                    };
                    (self.running, self.has_ended_before) = (None, true);
                    meter.session.store(0, Ordering::Relaxed);
                    return outcome
                        .inspect(|_| meter.listed(start, true))
                        .inspect_err(|_| resume(&self.target));
                }
            }
        }
    }

    fn is_ready(&self) -> bool {
        self.has_ended_before || self.first_start.elapsed() >= SECOND
    }
}

impl Drop for Repeated {
    fn drop(&mut self) {
        if let Some((mut job, _)) = self.running.take()
            && !(self.has_ended_before && job.wait(GRACE).is_some())
        {
            for signal in [Signal::INT, Signal::KILL] {
                job.signal(signal);
                job.wait(GRACE);
            }
        }
        resume(&self.target);
    }
}

/// The command may have ended between its pause and its resume.
fn resume(target: &OsStr) {
    if let Ok(opened) = exoscope_sources::open(target)
        && opened.source.run() == Some(Run::Paused)
    {
        let _ = opened.source.pause.map(|pause| pause.lift());
    }
}

/// The numbers in a line of a process list, if it is a probe's. Its pid is one of them.
fn named_pids(line: &str) -> impl Iterator<Item = u32> {
    let words = line.split(|character: char| !character.is_ascii_alphanumeric());
    line.contains(PROBE).then_some(words).into_iter().flatten().filter_map(|word| word.parse().ok())
}
