//! Traces Xen under four conditions for each mode.

use std::fs::{self, File};
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use super::guest::host_cpu_hz;
use super::rounds::Sized;
use super::watcher::Watcher;
use super::{Setting, Step, Stop, Study};
use crate::error::quoted;
use crate::job::Job;
use crate::journal::{Condition, Record, Trace};
use crate::{Error, Mode, xentrace};

/// Changes of run state, entries of PV guests with their multicalls, and exits of other guests with
/// their handlers: `TRC_SCHED_MIN`, `TRC_PV_ENTRY`, `TRC_PV_SUBCALL` and two of `TRC_HVM`'s.
const EVENTS: &str = "0x002a3000";
/// Pages for each processor. Xen keeps the first size that it is given in a boot.
const BUFFER_PAGES: &str = "512";
const POLL_MILLISECONDS: &str = "50";
const PATIENCE: Duration = Duration::from_secs(30);
const CONDITIONS: [Condition; 4] =
    [Condition::Idle, Condition::Workload, Condition::Monitor, Condition::Both];
/// By then exoscope has renewed each of its mappings.
const LONGEST_LEASE: Duration = Duration::from_secs(30);
/// A mode's traces take about as long as this many runs.
const WORK: f64 = 8.0;

impl Study<'_> {
    fn untraced(&self) -> Vec<Mode> {
        let is_wanted = self.setting.guest.is_on_xen && self.setting.options.traces;
        let is_done = |record: &Record, name: &str| matches!(record, Record::Trace(trace) if trace.mode == name && trace.condition == Condition::Both);
        self.modes_without(is_done).into_iter().filter(|_| is_wanted).collect()
    }

    pub(super) fn traces_left(&self) -> f64 {
        self.untraced().len() as f64 * WORK
    }

    pub(super) fn trace_modes(&mut self) -> Step {
        for mode in self.untraced() {
            let what = format!("Xen's trace of {}", quoted(&mode.name()));
            self.begin(&what, WORK)?;
            let traced = self.trace_mode(&mode);
            self.or_skip(&what, traced)?;
        }
        Ok(())
    }

    /// The first workload stands for all.
    fn trace_mode(&mut self, mode: &Mode) -> Step {
        let (setting, workload) = (self.setting, self.workloads[0].clone());
        let mut watcher = None;
        for condition in CONDITIONS {
            if condition == Condition::Monitor {
                watcher = Some(Watcher::start(setting, mode)?);
            }
            let trace = trace(setting, mode, condition, &workload, watcher.as_mut())?;
            self.journal.add(Record::Trace(trace))?;
        }
        Ok(())
    }
}

/// Keeps `xenalyze`'s summary in the study's folder. The raw trace can be gigabytes, and goes.
fn trace(
    setting: Setting<'_>,
    mode: &Mode,
    condition: Condition,
    workload: &Sized,
    mut watcher: Option<&mut Watcher<'_>>,
) -> Step<Trace> {
    let guest_id = setting.guest.xen_id().ok_or(Stop::Failed("the domain is gone".into()))?;
    let folder = setting.options.folder.join("traces");
    let failed = |error| Error::writing(&folder, error);
    fs::create_dir_all(&folder).map_err(failed)?;
    let raw = tempfile::NamedTempFile::new_in(&folder).map_err(failed)?;
    let mut command = Command::new("xentrace");
    command.args(["-D", "-e", EVENTS, "-S", BUFFER_PAGES, "-s", POLL_MILLISECONDS]).arg(raw.path());
    let mut xentrace = Tracer(
        Job::tied(&mut command)
            .map_err(|error| Stop::Failed(format!("xentrace cannot be run: {error}")))?,
    );
    let deadline = Instant::now() + PATIENCE;
    while raw.as_file().metadata().map_err(failed)?.len() == 0 {
        setting.go_on()?;
        if let Some(status) = xentrace.0.wait(Duration::from_millis(20)) {
            return Err(Stop::Failed(format!("xentrace failed: {}", xentrace.0.epitaph(status))));
        } else if Instant::now() >= deadline {
            return Err(Stop::Failed("xentrace writes nothing".into()));
        }
    }

    let mut read = || watcher.as_mut().map(|watcher| watcher.read_sound()).transpose();
    read()?;
    match condition {
        Condition::Idle => setting.rest(setting.options.run_time)?,
        Condition::Monitor => setting.rest(setting.options.run_time.max(steady_span(mode)))?,
        Condition::Workload | Condition::Both => _ = workload.run(setting)?,
    }
    let lists_per_second = read()?.map(|(tally, _)| tally.lists as f64 / tally.seconds);
    drop(xentrace);

    let path = folder.join(format!("{}-{}.txt", file_name(setting, mode), condition.as_str()));
    let mut text = File::options()
        .read(true)
        .write(true)
        .create(true)
        .truncate(true)
        .open(path)
        .map_err(failed)?;
    let mut summary =
        xentrace::summarise(raw.path(), &mut text).map_err(|error| Stop::Failed(error.message))?;
    setting.options.cpu_hz.or_else(host_cpu_hz).into_iter().for_each(|rate| summary.rescale(rate));
    Ok(Trace {
        mode: mode.name(),
        condition,
        workload: workload.workload.name.clone(),
        seconds: summary.seconds,
        lists_per_second,
        guest_id,
        dom0: summary.totals_of(0),
        guest: summary.totals_of(guest_id),
        warnings: summary.warnings,
    })
}

/// How long a monitor takes to do all that it ever does.
fn steady_span(mode: &Mode) -> Duration {
    let leases = if matches!(mode, Mode::Watch(_) | Mode::Continuous) {
        LONGEST_LEASE
    } else {
        Duration::ZERO
    };
    leases.max(3 * mode.period())
}

/// A user's name for a mode need not be fit for a file.
fn file_name(setting: Setting<'_>, mode: &Mode) -> String {
    let mut commands =
        setting.options.modes.iter().filter(|mode| matches!(mode, Mode::Command { .. }));
    let place = commands.position(|other| other == mode);
    place.map_or_else(|| mode.name().replace(':', "-"), |place| format!("command-{}", place + 1))
}

/// `xentrace` switches Xen's tracing off only if it is asked to end.
struct Tracer(Job);

impl Drop for Tracer {
    fn drop(&mut self) {
        self.0.signal(Signal::INT);
        self.0.wait(PATIENCE);
    }
}
