//! Runs a script in the guest, and judges the run.
//!
//! A run is timed here, since a guest's clock may stop while it is paused. It is timed between two
//! lines of its output, so that the time to connect is left out.

use std::process::ExitStatus;
use std::thread;
use std::time::{Duration, Instant};

use super::{Setting, Step, Stop};
use crate::job::{Happening, Job};
use crate::{Measure, workload};

const START: &str = "@@exoscope-start";
const END: &str = "@@exoscope-end";
/// How soon an interruption is noticed.
const SLICE: Duration = Duration::from_millis(100);
/// The guest ends a script that hangs. This host waits longer, so that none runs on into the next.
const CONNECTING: Duration = Duration::from_secs(10);
const BETWEEN_ECHOES: Duration = Duration::from_millis(2);

/// A script that runs.
pub(super) struct Script<'a> {
    setting: Setting<'a>,
    job: Job,
    limit: Duration,
    deadline: Instant,
    started: Instant,
    has_started: bool,
    finished: Option<Instant>,
    status: Option<ExitStatus>,
    pid_in_guest: Option<u32>,
}

/// A run that succeeded.
pub(super) struct Outcome {
    pub value: f64,
    pub time: Duration,
}

impl<'a> Setting<'a> {
    /// Waits for a job's next line or its end, but not past an interruption.
    pub(super) fn wait_for(&self, job: &mut Job, deadline: Instant) -> Step<Happening> {
        loop {
            self.go_on()?;
            match job.next(deadline.min(Instant::now() + SLICE)) {
                Happening::Nothing if Instant::now() < deadline => {}
                happening => return Ok(happening),
            }
        }
    }

    pub(super) fn rest(&self, time: Duration) -> Step {
        let deadline = Instant::now() + time;
        while Instant::now() < deadline {
            self.go_on()?;
            thread::sleep(SLICE.min(deadline - Instant::now()));
        }
        Ok(())
    }

    pub(super) fn start(&self, script: &str, limit: Duration) -> Step<Script<'a>> {
        let (line, patience) = match &self.options.via {
            Some(via) => {
                let seconds = limit.as_secs_f64().ceil();
                let limited =
                    format!("echo {START} $$; exec timeout -k 2 {seconds} {}", in_sh(script));
                let marked = format!("{}; code=$?; echo; echo {END}; exit $code", in_sh(&limited));
                (through(via, &marked), limit + CONNECTING)
            }
            None => (script.into(), limit),
        };
        let started = Instant::now();
        let job = Job::shell(&line)
            .map_err(|error| Stop::Failed(format!("sh cannot be run: {error}")))?;
        let has_started = self.options.via.is_none();
        Ok(Script {
            setting: *self,
            job,
            limit,
            deadline: started + patience,
            started,
            has_started,
            finished: None,
            status: None,
            pid_in_guest: None,
        })
    }

    /// Runs a script, and returns its lines that are numbers.
    pub(super) fn numbers_from(&self, script: &str, limit: Duration) -> Step<Vec<u32>> {
        let (mut script, mut numbers) = (self.start(script, limit)?, Vec::new());
        script.finish(|line| numbers.extend(line.trim().parse::<u32>()))?;
        Ok(numbers)
    }

    pub(super) fn measure(&self, script: &str, measure: Measure, limit: Duration) -> Step<Outcome> {
        let (mut script, mut last) = (self.start(script, limit)?, String::new());
        let longest_echo = if measure == Measure::Echo { script.echo()? } else { Duration::ZERO };
        let time = script.finish(|line| last = line)?;
        let value = match measure {
            Measure::Time => time.as_secs_f64(),
            Measure::Echo if longest_echo.is_zero() => {
                return Err(Stop::Failed("the command of --via does not pass its input on".into()));
            }
            Measure::Echo => longest_echo.as_secs_f64() * 1e6,
            Measure::Score | Measure::Cost | Measure::Latency => {
                workload::score(&last).map_err(Stop::Failed)?
            }
        };
        Ok(Outcome { value, time })
    }
}

impl Script<'_> {
    /// Gives `take` each line that is not blank, and returns how long the script ran.
    pub fn finish(&mut self, mut take: impl FnMut(String)) -> Step<Duration> {
        self.job.close_input();
        while let Some((_, line)) = self.next_line()? {
            (!line.trim().is_empty()).then(|| take(line));
        }
        let time = self.finished.map_or(Duration::ZERO, |finished| finished - self.started);
        match self.status {
            Some(status) if status.success() && self.has_started && !time.is_zero() => Ok(time),
            Some(status) if status.success() => Err(Stop::Failed(
                "the command of --via ended, and printed nothing of the script that it was given"
                    .into(),
            )),
            Some(status) if time < self.limit.mul_f64(0.98) => {
                Err(Stop::Failed(self.job.epitaph(status)))
            }
            _ => Err(self.hung()),
        }
    }

    /// Has lines sent back for the length of a run, and returns the longest that one took.
    fn echo(&mut self) -> Step<Duration> {
        let (mut longest, mut end) = (Duration::ZERO, None);
        while end.is_none_or(|end| Instant::now() < end) {
            let sent = Instant::now();
            self.job.send_line();
            let Some((received, _)) = self.next_line()? else { return Ok(Duration::ZERO) };
            match end {
                // The first has waited for the connection.
                None => end = Some(received + self.setting.options.run_time),
                Some(_) => longest = longest.max(received - sent),
            }
            thread::sleep(BETWEEN_ECHOES);
        }
        Ok(longest)
    }

    /// The script's next line of its own, until it has ended.
    fn next_line(&mut self) -> Step<Option<(Instant, String)>> {
        while self.status.is_none() {
            match self.setting.wait_for(&mut self.job, self.deadline)? {
                Happening::Line(at, line) if line.starts_with(START) => {
                    (self.started, self.has_started) = (at, true);
                    self.pid_in_guest =
                        self.pid_in_guest.or(line[START.len()..].trim().parse().ok());
                }
                Happening::Line(at, line) if line == END => _ = self.finished.get_or_insert(at),
                // A login may print a greeting.
                Happening::Line(..) if !self.has_started => {}
                Happening::Line(at, line) => return Ok(Some((at, line))),
                Happening::Ended(at, status) => {
                    self.finished.get_or_insert(at);
                    self.status = Some(status);
                }
                Happening::Nothing => return Err(self.hung()),
            }
        }
        Ok(None)
    }

    fn hung(&self) -> Stop {
        Stop::Failed(format!("it hung, and was ended after {:.0?}", self.limit))
    }
}

/// A script outlives its connection, so one that is cut short is told to end.
impl Drop for Script<'_> {
    fn drop(&mut self) {
        if let (Some(via), Some(pid), Err(Stop::Interrupted), None) =
            (&self.setting.options.via, self.pid_in_guest, self.setting.go_on(), self.status)
        {
            let _ = Job::shell(&through(via, &format!("kill {pid}")))
                .map(|mut job| job.wait(CONNECTING));
        }
    }
}

/// The guest's login shell may be of any kind, so it only starts `sh`.
fn through(via: &str, script: &str) -> String {
    format!("{} {}", via.trim_end(), quote(&in_sh(script)))
}

fn in_sh(script: &str) -> String {
    format!("sh -c {}", quote(script))
}

fn quote(text: &str) -> String {
    shlex::try_quote(text).expect("no argument holds a NUL").into_owned()
}
