//! The timed runs: a warm-up, and then blocks in which one workload runs once under each mode.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use super::remote::Outcome;
use super::watcher::Watcher;
use super::{News, Setting, Step, Stop, Study};
use crate::error::quoted;
use crate::journal::{Record, Run};
use crate::monitor::Tally;
use crate::{Error, Mode, Workload};

const FIRST_CONTACT: Duration = Duration::from_secs(60);
const LONGEST_WARM_UP: Duration = Duration::from_secs(60 * 60);
const SHORTEST_LIMIT: Duration = Duration::from_secs(60);
/// A run counts as hung once it has taken this many times as long as in the warm-up.
const HUNG_FACTOR: u32 = 10;
const MAX_FITTINGS: usize = 12;
const MAX_GROWTH: f64 = 30.0;
/// A workload that fails this often in a row with no monitor is given up.
const MAX_FAILURES: usize = 3;

/// A workload that has been warmed up.
#[derive(Clone)]
pub(super) struct Sized {
    pub workload: Workload,
    script: String,
    limit: Duration,
    /// How often in a row it has failed with no monitor.
    failures: usize,
}

impl Sized {
    pub fn run(&self, setting: Setting<'_>) -> Step<Outcome> {
        setting.measure(&self.script, self.workload.measure, self.limit)
    }
}

impl Study<'_> {
    pub(super) fn ensure_guest_answers(&mut self) -> Step {
        if self.setting.options.via.is_none() {
            return Ok(());
        }
        self.begin("reaching the guest", 0.0)?;
        match self.setting.numbers_from("true", FIRST_CONTACT) {
            Err(Stop::Failed(cause)) => Err(Stop::Fatal(Error::new(
                format!("cannot run a script in the guest: {cause}"),
                "--via gets the script as one more argument, as `ssh root@HOST` takes it, and cannot ask for a password",
            ))),
            outcome => outcome.map(drop),
        }
    }

    pub(super) fn warm_up(&mut self) -> Step {
        for workload in &self.setting.options.workloads {
            let what = format!("the workload {}", quoted(&workload.name));
            self.begin(&format!("warming up {what}"), 0.0)?;
            let sized = self.fit(workload);
            let sized = self.or_skip(&what, sized)?;
            self.workloads.extend(sized);
        }
        self.ensure_workloads()
    }

    /// Runs a workload until its size gives the run time, or once if its size is known.
    fn fit(&mut self, workload: &Workload) -> Step<Sized> {
        let options = self.setting.options;
        let saved = self.journal.records.iter().find_map(|record| match record {
            Record::Size { workload: name, size, .. } if *name == workload.name => Some(*size),
            _ => None,
        });
        let is_own = workload.command.is_some();
        let limit_after =
            |time: Duration| options.timeout.unwrap_or((time * HUNG_FACTOR).max(SHORTEST_LIMIT));
        let limit = if is_own {
            options.timeout.unwrap_or(LONGEST_WARM_UP)
        } else {
            limit_after(options.run_time)
        };
        let run = |size| self.setting.measure(&workload.script(size), workload.measure, limit);
        let mut size = saved.unwrap_or(1);
        let mut time = run(size)?.time;
        if saved.is_none() {
            if workload.has_size() {
                // The first run has found every cache cold.
                time = run(size)?.time;
            }
            for _ in 0..if workload.has_size() { MAX_FITTINGS } else { 0 } {
                let growth = options.run_time.div_duration_f64(time).min(MAX_GROWTH);
                let next = (size as f64 * growth).round().max(1.0) as u64;
                if next == size || (0.85..1.15).contains(&growth) {
                    break;
                }
                (size, time) = (next, run(next)?.time);
            }
            self.journal.add(Record::Size {
                workload: workload.name.clone(),
                size,
                seconds: time.as_secs_f64(),
            })?;
        }
        Ok(Sized {
            workload: workload.clone(),
            script: workload.script(size),
            limit: limit_after(time),
            failures: 0,
        })
    }

    /// Starts each monitor once. That warms it up, and leaves out one that this guest does not allow.
    pub(super) fn try_modes(&mut self) -> Step {
        let modes = self.modes_without(|_, _| false);
        for mode in &modes {
            let what = format!("the mode {}", quoted(&mode.name()));
            self.begin(&format!("trying {what}"), 0.0)?;
            let started = Watcher::start(self.setting, mode).map(drop);
            if self.or_skip(&what, started)?.is_none() {
                self.modes.retain(|other| other != mode);
            }
        }
        if !modes.is_empty() && !self.modes.iter().any(Mode::has_monitor) {
            return Err(Stop::Failed("none of the monitors can run".into()));
        }
        Ok(())
    }

    pub(super) fn rounds_left(&self) -> f64 {
        let blocks = self
            .workloads
            .iter()
            .map(|sized| self.setting.options.rounds.saturating_sub(self.whole_blocks(sized)));
        blocks.map(f64::from).sum::<f64>() * self.modes.len() as f64
    }

    /// A block that was interrupted keeps its pairs, but does not count as a round.
    fn whole_blocks(&self, sized: &Sized) -> u32 {
        let mut blocks: BTreeMap<u64, HashSet<&str>> = BTreeMap::new();
        for run in self.runs().filter(|run| run.workload == sized.workload.name) {
            blocks.entry(run.block).or_default().insert(&run.mode);
        }
        let names: Vec<String> = self.modes.iter().map(Mode::name).collect();
        blocks
            .values()
            .filter(|modes| names.iter().all(|name| modes.contains(name.as_str())))
            .count() as u32
    }

    fn runs(&self) -> impl Iterator<Item = &Run> {
        self.journal.records.iter().filter_map(|record| match record {
            Record::Run(run) => Some(run),
            _ => None,
        })
    }

    pub(super) fn run_rounds(&mut self) -> Step {
        for round in 1..=self.setting.options.rounds {
            let mut order: Vec<usize> = (0..self.workloads.len()).collect();
            order.retain(|&index| self.whole_blocks(&self.workloads[index]) < round);
            fastrand::shuffle(&mut order);
            order.into_iter().try_for_each(|index| self.run_block(round, index))?;
            self.workloads.retain(|sized| sized.failures < MAX_FAILURES);
            self.ensure_workloads()?;
        }
        Ok(())
    }

    fn run_block(&mut self, round: u32, index: usize) -> Step {
        let block = self.runs().map(|run| run.block.saturating_add(1)).max().unwrap_or(1);
        let workload = self.workloads[index].workload.name.clone();
        let mut modes = self.modes.clone();
        fastrand::shuffle(&mut modes);
        // Another workload has had the caches. If this run fails, the next will, and is reported.
        if self.workloads.len() > 1
            && let Err(stop @ Stop::Interrupted) = self.workloads[index].run(self.setting)
        {
            return Err(stop);
        }
        for mode in modes {
            let what = format!("{} under {}", quoted(&workload), quoted(&mode.name()));
            self.begin(&format!("round {round} of {}: {what}", self.setting.options.rounds), 1.0)?;
            let (value, tally, failure) =
                match run_under(self.setting, &self.workloads[index], &mode) {
                    Ok((value, tally)) => (Some(value), tally, None),
                    Err(Stop::Failed(cause)) => {
                        (self.news)(News::Warning(&format!(
                            "a run of {what} is left out: {cause}"
                        )));
                        (None, None, Some(cause))
                    }
                    Err(stop) => return Err(stop),
                };
            let failures = &mut self.workloads[index].failures;
            if !mode.has_monitor() {
                *failures = if value.is_some() { 0 } else { *failures + 1 };
            }
            let is_given_up = *failures == MAX_FAILURES;
            self.journal.add(Record::Run(Run {
                block,
                workload: workload.clone(),
                mode: mode.name(),
                value,
                failure,
                tally,
            }))?;
            if is_given_up {
                let cause = Stop::Failed(format!(
                    "it failed {MAX_FAILURES} times in a row with no monitor"
                ));
                return self
                    .or_skip::<()>(
                        &format!("the rest of the workload {}", quoted(&workload)),
                        Err(cause),
                    )
                    .map(drop);
            }
        }
        Ok(())
    }

    fn ensure_workloads(&self) -> Step {
        if self.workloads.is_empty() {
            Err(Stop::Failed("none of the workloads can run".into()))
        } else {
            Ok(())
        }
    }
}

fn run_under(setting: Setting<'_>, workload: &Sized, mode: &Mode) -> Step<(f64, Option<Tally>)> {
    // A machine that has rested starts slower, so a monitor that takes long to settle would seem
    // to cost more if the other runs began at once.
    let start = Instant::now() + setting.options.lead_in;
    let mut watcher = mode.has_monitor().then(|| Watcher::start(setting, mode)).transpose()?;
    setting.rest(start - Instant::now())?;
    watcher.as_mut().map(Watcher::read_sound).transpose()?;
    let value = workload.run(setting)?.value;
    Ok((value, watcher.as_mut().map(Watcher::read_sound).transpose()?.map(|(tally, _)| tally)))
}
