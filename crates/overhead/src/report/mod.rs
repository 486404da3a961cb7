//! What a study's raw results come to.

mod page;
mod plots;
mod rows;
mod runs;
mod tables;
mod traces;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use self::runs::Runs;
pub use self::tables::{Table, figure};
use self::traces::Traced;
use crate::error::quoted;
use crate::journal::{self, AfterReboot, Header, Record, Run};
use crate::monitor::Tally;
use crate::stats::Effect;
use crate::{Error, Mode, Result, Workload};

/// What stands in the place of a workload's name, for all of them but the latency probes.
pub(crate) const AVERAGE: &str = "average";

/// A study's results, however far it has come.
pub struct Report {
    header: Header,
    is_complete: bool,
    /// Every mode of which anything is known, but the baseline.
    modes: Vec<Outcome>,
    /// exoscope's continuous list against the baseline's that flushes, run for run.
    continuous_against_flush: Option<Effect>,
    /// What failed or was left out. It is safe to print.
    pub notes: Vec<String>,
}

/// Both sides of one mode's trade.
struct Outcome {
    mode: Mode,
    average: Slowdown,
    /// In the order of the header's workloads.
    slowdowns: Vec<Slowdown>,
    cpu_percent: Option<f64>,
    paused_percent: Option<f64>,
    pages_per_second: Option<f64>,
    lists_per_second: Option<f64>,
    /// How long a change waits, on average, for the end of a list that shows it.
    delay_seconds: Option<f64>,
    seen_percent: Option<f64>,
    after_reboot: Option<AfterReboot>,
    traces: Vec<Traced>,
}

#[derive(Clone, Copy, Default)]
struct Slowdown {
    effect: Option<Effect>,
    is_noise: bool,
    failed_runs: usize,
    /// The geometric means of the paired runs' own values, with no monitor and with this one.
    values: Option<[f64; 2]>,
}

impl Report {
    /// Reads the raw results in a study's folder.
    pub fn read(folder: &Path) -> Result<Self> {
        let journal::Saved { header, records, torn_line, .. } = journal::read(folder)?;
        let runs = Runs::new(&records);
        let has_results = |outcome: &Outcome| {
            outcome
                .slowdowns
                .iter()
                .any(|slowdown| slowdown.effect.is_some() || slowdown.failed_runs > 0)
        };
        let outcomes = header.modes.iter().filter(|&mode| *mode != Mode::None);
        let outcomes = outcomes.map(|mode| Outcome::new(mode, &header.workloads, &runs, &records));
        let modes: Vec<Outcome> = outcomes.filter(has_results).collect();
        if modes.is_empty() {
            let hint = "run the study, or resume it with the command that began it";
            return Err(Error::reading(folder, "it has no pair of runs yet", hint));
        }
        let mut notes = notes(&records, &modes);
        notes.extend(
            torn_line
                .map(|line| format!("line {line} of the raw results is cut off, and is left out")),
        );
        let is_complete = matches!(records.last(), Some(Record::Finished));
        notes.extend(
            (!is_complete)
                .then(|| "the study is not complete; the command that began it resumes it".into()),
        );
        notes.extend(uneven_averages(&header.workloads, &runs, &modes));
        let flush = Mode::Flush(Default::default());
        let continuous_against_flush = runs.average(&header.workloads, &flush, &Mode::Continuous);
        Ok(Self { header, is_complete, modes, continuous_against_flush, notes })
    }

    /// Writes the page, the CSV files and the JSON Lines into a folder. Returns the page's path.
    pub fn write(&self, folder: &Path) -> Result<PathBuf> {
        let write = |name: &str, bytes: &[u8]| {
            let path = folder.join(name);
            fs::write(&path, bytes).map_err(|error| Error::writing(&path, error)).map(|()| path)
        };
        let all = self.rows();
        write(
            "report.jsonl",
            all.iter().map(|row| format!("{row}\n")).collect::<String>().as_bytes(),
        )?;
        for (name, kind) in [
            ("slowdowns.csv", "slowdown"),
            ("modes.csv", "mode"),
            ("traces.csv", "trace"),
            ("changes.csv", "change"),
        ] {
            rows::csv(all.iter().filter(|row| row["kind"] == kind))
                .map(|text| write(name, &text))
                .transpose()?;
        }
        write("report.html", page::draw(self).as_bytes())
    }
}

impl Outcome {
    fn new(mode: &Mode, workloads: &[Workload], runs: &Runs<'_>, records: &[Record]) -> Self {
        let name = mode.name();
        let judged = |effect: Option<Effect>, noise: Option<Effect>| Slowdown {
            effect,
            is_noise: effect.is_some_and(|effect| {
                effect.is_within(noise.as_ref().filter(|_| mode.has_monitor()))
            }),
            ..Slowdown::default()
        };
        let slowdown = |workload: &Workload| {
            let effect = |mode| Effect::of(&[runs.log_ratios(workload, &Mode::None, mode)]);
            let pairs = runs.pairs(workload, &Mode::None, mode);
            let mean = |side: usize| {
                (pairs.iter().map(|pair| pair[side].ln()).sum::<f64>() / pairs.len() as f64).exp()
            };
            Slowdown {
                failed_runs: runs.of(workload, mode).filter(|run| run.value.is_none()).count(),
                values: (!pairs.is_empty()).then(|| [0, 1].map(mean)),
                ..judged(effect(mode), effect(&Mode::Control))
            }
        };
        let slowdowns: Vec<Slowdown> = workloads.iter().map(slowdown).collect();
        let averaged =
            workloads.iter().zip(&slowdowns).filter(|(workload, _)| !workload.measure.is_latency());
        let average = |mode| runs.average(workloads, &Mode::None, mode);

        let tallies: Vec<&Tally> = workloads
            .iter()
            .flat_map(|workload| runs.of(workload, mode))
            .filter_map(|run| run.tally.as_ref())
            .collect();
        let sum = |part: fn(&Tally) -> f64| tallies.iter().copied().map(part).sum::<f64>();
        let per_second = |part| quotient(sum(part), sum(|tally| tally.seconds));
        // Of a user's command, only its processor time, its output and its ends are seen.
        let is_own = !matches!(mode, Mode::Command { .. });
        let latest = records.iter().rev();
        Self {
            average: Slowdown {
                failed_runs: averaged.map(|(_, slowdown)| slowdown.failed_runs).sum(),
                ..judged(average(mode), average(&Mode::Control))
            },
            slowdowns,
            cpu_percent: per_second(|tally| 100.0 * tally.cpu_seconds),
            paused_percent: per_second(|tally| 100.0 * tally.paused_seconds).filter(|_| is_own),
            pages_per_second: per_second(|tally| tally.pages_mapped as f64).filter(|_| is_own),
            lists_per_second: per_second(|tally| tally.lists as f64)
                .filter(|&rate| is_own || rate > 0.0),
            delay_seconds: quotient(
                sum(|tally| tally.wait_integral),
                sum(|tally| tally.covered_seconds),
            ),
            seen_percent: latest.clone().find_map(|record| match record {
                Record::Probe { mode, started, seen } if *mode == name => {
                    quotient(100.0 * *seen as f64, *started as f64)
                }
                _ => None,
            }),
            after_reboot: latest.clone().find_map(|record| match record {
                Record::Reboot { mode, answer } if *mode == name => Some(*answer),
                _ => None,
            }),
            traces: Traced::of(&name, records),
            mode: mode.clone(),
        }
    }
}

fn quotient(amount: f64, whole: f64) -> Option<f64> {
    (whole > 0.0).then(|| amount / whole)
}

/// Averages over other workloads cannot be compared.
fn uneven_averages(workloads: &[Workload], runs: &Runs<'_>, modes: &[Outcome]) -> Vec<String> {
    let parts = Vec::from_iter(
        modes.iter().map(|outcome| runs.averaged(workloads, &Mode::None, &outcome.mode).0),
    );
    let lacks = |(outcome, own): (&Outcome, &Vec<&Workload>)| {
        let is_lacking = |workload: &&Workload| {
            !own.contains(workload) && parts.iter().any(|other| other.contains(workload))
        };
        let names = Vec::from_iter(
            workloads.iter().filter(is_lacking).map(|workload| quoted(&workload.name)),
        );
        (!names.is_empty()).then(|| {
            format!(
                "the average of {} lacks {}, which others have",
                quoted(&outcome.mode.name()),
                names.join(", ")
            )
        })
    };
    modes.iter().zip(&parts).filter_map(lacks).collect()
}

fn notes(records: &[Record], modes: &[Outcome]) -> Vec<String> {
    let sitting = records.rsplit(|record| matches!(record, Record::Resumed { .. })).next();
    let mut notes =
        Vec::from_iter(sitting.into_iter().flatten().filter_map(|record| match record {
            Record::Skipped { what, cause } => Some(format!("{what} is left out: {cause}")),
            _ => None,
        }));
    let mut failures = BTreeMap::new();
    for record in records {
        if let Record::Run(Run { workload, mode, failure: Some(cause), .. }) = record {
            failures.entry((workload, mode)).or_insert((0, cause)).0 += 1;
        }
    }
    notes.extend(failures.into_iter().map(|((workload, mode), (count, cause))| {
        let runs = if count == 1 { "1 run".into() } else { format!("{count} runs") };
        format!("left out: {runs} of {} under {}: {cause}", quoted(workload), quoted(mode))
    }));
    for Traced { trace, .. } in modes.iter().flat_map(|outcome| &outcome.traces) {
        let of = format!("the trace of {} ({})", quoted(&trace.mode), trace.condition.as_str());
        notes.extend(trace.warnings.iter().map(|warning| format!("{of}: {warning}")));
    }
    // The file may have been edited.
    notes.iter().map(|note| note.replace(char::is_control, " ")).collect()
}
