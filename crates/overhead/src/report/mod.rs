//! What a study's raw results come to.

mod page;
mod plots;
mod rows;
mod tables;
mod traces;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

pub use self::tables::{Table, figure};
use self::traces::Traced;
use crate::error::quoted;
use crate::journal::{self, AfterReboot, Header, Record, Run};
use crate::monitor::Tally;
use crate::stats::Effect;
use crate::{Error, Measure, Mode, Result, Workload};

/// What stands in the place of a workload's name, for all of them but the latency probes.
pub(crate) const AVERAGE: &str = "average";

/// A study's results, however far it has come.
pub struct Report {
    header: Header,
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

/// The runs, by workload and mode, and then by block.
struct Runs<'a>(BTreeMap<(&'a str, &'a str), BTreeMap<u64, &'a Run>>);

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
        let flush = Mode::Flush(Default::default());
        let continuous_against_flush = runs.average(&header.workloads, &flush, &Mode::Continuous);
        Ok(Self { header, modes, continuous_against_flush, notes })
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

impl<'a> Runs<'a> {
    fn new(records: &'a [Record]) -> Self {
        let mut runs: BTreeMap<_, BTreeMap<_, _>> = BTreeMap::new();
        for record in records {
            if let Record::Run(run) = record {
                runs.entry((run.workload.as_str(), run.mode.as_str()))
                    .or_default()
                    .insert(run.block, run);
            }
        }
        Self(runs)
    }

    fn of(&self, workload: &Workload, mode: &Mode) -> impl Iterator<Item = &'a Run> + use<'a> {
        let name = mode.name();
        let blocks = self.0.get(&(workload.name.as_str(), name.as_str()));
        Vec::from_iter(blocks.into_iter().flat_map(|blocks| blocks.values().copied())).into_iter()
    }

    /// The values of each block in which both modes succeeded.
    fn pairs(&self, workload: &Workload, base: &Mode, mode: &Mode) -> Vec<[f64; 2]> {
        let value = |run: &Run| Some((run.block, run.value.filter(|&value| value > 0.0)?));
        let bases: BTreeMap<u64, f64> = self.of(workload, base).filter_map(value).collect();
        self.of(workload, mode)
            .filter_map(value)
            .filter_map(|(block, value)| Some([*bases.get(&block)?, value]))
            .collect()
    }

    fn log_ratios(&self, workload: &Workload, base: &Mode, mode: &Mode) -> Vec<f64> {
        let sign = if workload.measure == Measure::Score { -1.0 } else { 1.0 };
        self.pairs(workload, base, mode)
            .iter()
            .map(|[base, value]| sign * (value.ln() - base.ln()))
            .collect()
    }

    fn average(&self, workloads: &[Workload], base: &Mode, mode: &Mode) -> Option<Effect> {
        let averaged = workloads.iter().filter(|workload| !workload.measure.is_latency());
        let mut groups =
            Vec::from_iter(averaged.map(|workload| self.log_ratios(workload, base, mode)));
        // A workload with one pair would leave the whole average with no interval.
        if groups.iter().any(|group| group.len() > 1) {
            groups.retain(|group| group.len() > 1);
        }
        Effect::of(&groups)
    }
}

fn quotient(amount: f64, whole: f64) -> Option<f64> {
    (whole > 0.0).then(|| amount / whole)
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
