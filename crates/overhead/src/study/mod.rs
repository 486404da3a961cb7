//! Runs a study, or what is left of one.

mod guest;
mod probes;
mod remote;
mod rounds;
mod tracing;
mod watcher;

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use self::guest::Guest;
use crate::error::{quoted, quoted_path};
use crate::journal::{Header, Journal, Record};
use crate::{Error, Mode, Result, Workload};

/// What to measure, and how.
#[derive(Clone, Debug)]
pub struct Options {
    /// The guest.
    pub target: OsString,
    /// A line of this host's shell, which runs the script that is added to it in the guest.
    pub via: Option<String>,
    /// A line of this host's shell that reboots the guest.
    pub reboot: Option<String>,
    /// The modes that have a monitor.
    pub modes: Vec<Mode>,
    /// The workloads.
    pub workloads: Vec<Workload>,
    /// How often each workload runs under each mode.
    pub rounds: u32,
    /// How long a built-in workload runs.
    pub run_time: Duration,
    /// How long the guest rests before each run, at least.
    pub lead_in: Duration,
    /// When a workload counts as hung. By default that follows from its warm-up.
    pub timeout: Option<Duration>,
    /// Whether Xen is traced.
    pub traces: bool,
    /// The rate of the time-stamp counter, if not what Linux says.
    pub cpu_hz: Option<f64>,
    /// Words for the top of the report.
    pub note: Option<String>,
    /// Where the results go.
    pub folder: PathBuf,
    /// The command that leads to [`monitor::serve`](crate::monitor::serve), but for its two arguments.
    pub monitor_command: Vec<OsString>,
}

/// What a study tells as it goes. Its text is safe to print.
pub enum News<'a> {
    /// It has begun a step.
    Progress {
        /// The step.
        doing: &'a str,
        /// The share of this sitting's work that is done.
        done: f64,
        /// How long the rest will take, once that can be told.
        left: Option<Duration>,
    },
    /// Something that the user may not expect.
    Note(&'a str),
    /// Something failed or was left out.
    Warning(&'a str),
}

/// How a study ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// Every step was tried.
    Complete,
    /// It was told to stop.
    Interrupted,
}

/// Why a step gave no result.
enum Stop {
    Interrupted,
    /// The step failed, and the study goes on.
    Failed(String),
    Fatal(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

type Step<T = ()> = Result<T, Stop>;

/// What the steps share, and none changes.
#[derive(Clone, Copy)]
struct Setting<'a> {
    options: &'a Options,
    guest: &'a Guest,
    is_interrupted: &'a AtomicBool,
}

impl Setting<'_> {
    fn go_on(&self) -> Step {
        if self.is_interrupted.load(Ordering::Relaxed) { Err(Stop::Interrupted) } else { Ok(()) }
    }
}

struct Study<'a> {
    setting: Setting<'a>,
    journal: Journal,
    /// The modes and workloads that have not been given up.
    modes: Vec<Mode>,
    workloads: Vec<rounds::Sized>,
    news: &'a mut dyn FnMut(News<'_>),
    /// Work is counted in runs.
    done: f64,
    planned: f64,
    start: Instant,
}

/// Runs the study until it is complete or `is_interrupted` is set. Either way, its results so far
/// are in its folder, and the guest runs.
pub fn run(
    options: &Options,
    is_interrupted: &AtomicBool,
    news: &mut dyn FnMut(News<'_>),
) -> Result<Ending> {
    let mut modes = vec![Mode::None, Mode::Control];
    modes.extend(options.modes.iter().filter(|mode| mode.has_monitor()).cloned());
    ensure_distinct("mode", modes.iter().map(Mode::name))?;
    ensure_distinct(
        "workload",
        options
            .workloads
            .iter()
            .map(|workload| workload.name.clone())
            .chain([crate::report::AVERAGE.into()]),
    )?;
    let guest = Guest::open(&options.target)?;
    let (format, version) = Header::stamp();
    let header = Header {
        format,
        version,
        exoscope: env!("CARGO_PKG_VERSION").into(),
        started: format!("{:.0}", jiff::Timestamp::now()),
        guest: guest.name.clone(),
        source: guest.description.clone(),
        is_on_xen: guest.is_on_xen,
        host: guest::describe_host(),
        note: options.note.clone(),
        seconds: options.run_time.as_secs_f64(),
        modes: modes.clone(),
        workloads: options.workloads.clone(),
    };
    let mut study = Study {
        setting: Setting { options, guest: &guest, is_interrupted },
        journal: Journal::open(&options.folder, &header)?,
        modes,
        workloads: Vec::new(),
        news,
        done: 0.0,
        planned: 0.0,
        start: Instant::now(),
    };
    study.tell_of_resuming(&header);
    match study.conduct() {
        Ok(()) => Ok(Ending::Complete),
        Err(Stop::Interrupted) => Ok(Ending::Interrupted),
        Err(Stop::Failed(cause)) => Err(Error::new(cause, "see the warnings")),
        Err(Stop::Fatal(error)) => Err(error),
    }
}

impl Study<'_> {
    fn conduct(&mut self) -> Step {
        self.ensure_guest_answers()?;
        self.warm_up()?;
        self.try_modes()?;
        self.start = Instant::now();
        self.planned =
            self.rounds_left() + self.probes_left() + self.traces_left() + self.reboots_left();
        self.run_rounds()?;
        self.probe_short_lives()?;
        self.trace_modes()?;
        self.probe_reboots()?;
        Ok(self.journal.add(Record::Finished)?)
    }

    fn tell_of_resuming(&mut self, header: &Header) {
        let Some(earlier) = &self.journal.earlier else { return };
        let runs =
            self.journal.records.iter().filter(|record| matches!(record, Record::Run(_))).count();
        let folder = quoted_path(&self.setting.options.folder);
        (self.news)(News::Note(&format!(
            "Resuming the study in {folder}, which has {runs} runs. To measure afresh, remove that folder or give another."
        )));
        for (then, now) in [
            (&earlier.exoscope, &header.exoscope),
            (&earlier.host, &header.host),
            (&earlier.source, &header.source),
        ] {
            if then != now {
                let (then, now) = (quoted(then), quoted(now));
                (self.news)(News::Warning(&format!(
                    "the study began with {then}, and goes on with {now}"
                )));
            }
        }
    }

    /// Tells of a step that is about to do this much work.
    fn begin(&mut self, doing: &str, work: f64) -> Step {
        let rest = (self.planned - self.done).max(0.0);
        let left = (self.done > 0.0).then(|| self.start.elapsed().mul_f64(rest / self.done));
        let done = if self.planned > 0.0 { (self.done / self.planned).min(1.0) } else { 0.0 };
        (self.news)(News::Progress { doing, done, left });
        self.done += work;
        self.setting.go_on()
    }

    /// The step's result, or nothing if it failed. That is then told, and saved for the report.
    fn or_skip<T>(&mut self, what: &str, outcome: Step<T>) -> Step<Option<T>> {
        match outcome {
            Err(Stop::Failed(cause)) => {
                (self.news)(News::Warning(&format!("{what} is left out: {cause}")));
                self.journal.add(Record::Skipped { what: what.into(), cause })?;
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    /// The modes with a monitor, but for those of which `is_done` finds a record.
    fn modes_without(&self, is_done: impl Fn(&Record, &str) -> bool) -> Vec<Mode> {
        let is_left = |mode: &&Mode| {
            let name = mode.name();
            mode.has_monitor() && !self.journal.records.iter().any(|record| is_done(record, &name))
        };
        self.modes.iter().filter(is_left).cloned().collect()
    }
}

fn ensure_distinct(kind: &str, mut names: impl Iterator<Item = String>) -> Result<()> {
    let mut seen = HashSet::new();
    names.find(|name| !seen.insert(name.clone())).map_or(Ok(()), |name| {
        Err(Error::new(
            format!("the name {} is taken by another {kind}", quoted(&name)),
            "give each a name of its own",
        ))
    })
}
