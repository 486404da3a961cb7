//! The report as tables for people, which the terminal and the page both show.

use super::traces::Traced;
use super::{Outcome, Report, Slowdown};
use crate::Workload;
use crate::journal::Condition;
use crate::stats::Effect;
use crate::xentrace::{Change, IDLE_DOMAIN};

const UNKNOWN: &str = "-";
/// How many of a mode's changed counts a table shows.
const LARGEST: usize = 4;

/// Its cells may hold a user's or a guest's text, as it came.
pub struct Table {
    /// What it shows.
    pub title: String,
    /// A name for each column.
    pub headings: Vec<String>,
    /// How many columns, from the left, hold words and not figures.
    pub labels: usize,
    /// Its cells.
    pub rows: Vec<Vec<String>>,
    /// How to read it.
    pub remarks: Vec<String>,
}

impl Table {
    fn new(
        title: &str,
        labels: usize,
        headings: &[&str],
        rows: impl Iterator<Item = Vec<String>>,
        remarks: &[&str],
    ) -> Self {
        let owned = |texts: &[&str]| texts.iter().map(|&text| text.into()).collect();
        Self {
            title: title.into(),
            headings: owned(headings),
            labels,
            rows: rows.collect(),
            remarks: owned(remarks),
        }
    }

    /// A row for each change.
    pub fn of_changes<'a>(title: &str, changes: impl Iterator<Item = &'a Change>) -> Self {
        let headings =
            ["domain", "measure", "before", "after", "before/s", "after/s", "change/s", "ratio"];
        Self::new(title, 2, &headings, changes.map(change_cells), &[])
    }
}

impl Report {
    /// What was studied, where and when.
    pub fn introduction(&self) -> Vec<String> {
        let header = &self.header;
        let lines = [
            format!("Guest: {} ({})", header.guest, header.source),
            format!("Host: {}", header.host),
            format!(
                "Begun {}, with exoscope {} and a run time of {}",
                header.started,
                header.exoscope,
                time(header.seconds)
            ),
        ];
        lines.into_iter().chain(header.note.clone()).collect()
    }

    /// All its tables that have a row.
    pub fn tables(&self) -> Vec<Table> {
        let mut tables = vec![
            self.averages(),
            self.trade(),
            self.by_workload(),
            self.latencies(),
            self.traces(),
            self.changes(),
        ];
        tables.retain(|table| !table.rows.is_empty());
        tables
    }

    fn averages(&self) -> Table {
        let row = |outcome: &Outcome| {
            let effect = outcome.average.effect?;
            let verdict = match effect.interval {
                None => "too few runs",
                Some(_) if !outcome.mode.has_monitor() => "the noise floor",
                Some(_) if outcome.average.is_noise => "within noise",
                Some(_) if effect.percent > 0.0 => "slower",
                Some(_) => "faster",
            };
            Some(vec![
                outcome.mode.name(),
                percent(effect.percent),
                interval(&effect),
                effect.pairs.to_string(),
                verdict.into(),
            ])
        };
        let headings = ["mode", "slowdown", "95% interval", "pairs", "verdict"];
        let remarks = [
            "An effect is within noise if its interval holds zero, or if it lies in the interval of the control, which has no monitor.",
        ];
        let mut table = Table::new(
            "Average slowdown",
            1,
            &headings,
            self.modes.iter().filter_map(row),
            &remarks,
        );
        if self.header.is_on_xen && self.header.seconds < 30.0 {
            let remark = "exoscope renews its mappings every 5 to 25 s. Runs this short leave that cost out, but the trace of the monitor alone has it.";
            table.remarks.push(remark.into());
        }
        table.remarks.extend(self.continuous_against_flush.map(|effect| {
            let is_noise = effect.interval.is_some() && effect.is_within(None);
            let verdict = if is_noise { ", which is within noise" } else { "" };
            format!(
                "Run for run, continuous against flush is {} ({}){verdict}.",
                percent(effect.percent),
                interval(&effect)
            )
        }));
        table
    }

    fn trade(&self) -> Table {
        let share = |share: Option<f64>| known(share, |share| figure(share) + "%");
        let row = |outcome: &Outcome| {
            vec![
                outcome.mode.name(),
                share(outcome.cpu_percent),
                share(outcome.paused_percent),
                known(outcome.pages_per_second, figure),
                known(outcome.lists_per_second, figure),
                known(outcome.delay_seconds, time),
                known(outcome.seen_percent, |share| format!("{share:.0}%")),
                known(outcome.after_reboot, |answer| answer.as_str().into()),
            ]
        };
        let headings = [
            "mode",
            "CPU",
            "paused",
            "pages mapped/s",
            "lists/s",
            "delay",
            "short-lived seen",
            "after a reboot",
        ];
        let remarks = [
            "CPU is a share of one processor. The delay is how long a new process waits, on average, to be listed.",
            "The short-lived processes last 10, 30, 100 and 300 ms. A dash stands for what was not measured.",
        ];
        Table::new(
            "What each monitor takes, and what it sees",
            1,
            &headings,
            self.monitored().map(row),
            &remarks,
        )
    }

    fn by_workload(&self) -> Table {
        let cell = |slowdown: &Slowdown| {
            let mark = mark(slowdown);
            known(slowdown.effect, |effect| format!("{mark}{}", percent(effect.percent)))
        };
        self.matrix(
            "Slowdown of each workload",
            false,
            cell,
            "~ marks an effect within noise, and ? one with too few runs.",
        )
    }

    fn latencies(&self) -> Table {
        let cell = |slowdown: &Slowdown| {
            let mark = mark(slowdown);
            known(slowdown.effect.zip(slowdown.values), |(effect, [_, longest])| {
                format!("{} ({mark}{})", time(longest / 1e6), percent(effect.percent))
            })
        };
        let remark = "wakeup is a timer's lateness, by the guest's clock. echo is a line's round trip, by the host's, which also runs while QEMU is paused.";
        self.matrix("Longest wait in a typical run", true, cell, remark)
    }

    /// A column for each workload of one sort that has a result.
    fn matrix(
        &self,
        title: &str,
        is_latency: bool,
        cell: impl Fn(&Slowdown) -> String,
        remark: &str,
    ) -> Table {
        let shown: Vec<(usize, &Workload)> = self
            .measured()
            .filter(|(_, workload)| workload.measure.is_latency() == is_latency)
            .collect();
        let headings = Vec::from_iter(
            ["mode"].into_iter().chain(shown.iter().map(|(_, workload)| workload.name.as_str())),
        );
        let row = |outcome: &Outcome| {
            [outcome.mode.name()]
                .into_iter()
                .chain(shown.iter().map(|&(index, _)| cell(&outcome.slowdowns[index])))
                .collect()
        };
        Table::new(
            title,
            1,
            &headings,
            self.modes.iter().filter(|_| !shown.is_empty()).map(row),
            &[remark],
        )
    }

    fn traces(&self) -> Table {
        let row = |traced: &Traced| {
            let trace = &traced.trace;
            let rate = |count: u64| figure(count as f64 / trace.seconds);
            vec![
                trace.mode.clone(),
                trace.condition.as_str().into(),
                figure(traced.dom0_cpu_percent) + "%",
                figure(traced.guest_cpu_percent) + "%",
                rate(trace.dom0.hypercalls),
                rate(trace.guest.hypercalls),
                rate(traced.mapping_hypercalls),
                known(traced.mapping_per_list, figure),
            ]
        };
        let headings = [
            "mode",
            "condition",
            "dom0 CPU",
            "guest CPU",
            "dom0 calls/s",
            "guest calls/s",
            "mapping calls/s",
            "for each list",
        ];
        let remarks = [
            "Calls are hypercalls. Those that map are dom0's mmu_update, update_va_mapping and memory_op; for each list, those of the idle host are taken off.",
        ];
        Table::new(
            "Xen's trace",
            2,
            &headings,
            self.modes.iter().flat_map(|outcome| &outcome.traces).map(row),
            &remarks,
        )
    }

    fn changes(&self) -> Table {
        let loaded = self
            .modes
            .iter()
            .flat_map(|outcome| &outcome.traces)
            .filter(|traced| traced.trace.condition == Condition::Both);
        // The work is the same and its time is not, so counts compare and rates do not.
        let growth = |change: &Change| change.values[1] - change.values[0];
        let rows = loaded.flat_map(|traced| {
            let mut counts =
                Vec::from_iter(traced.changes.iter().filter(|change| change.measure.contains('.')));
            counts.sort_by(|a, b| growth(b).abs().total_cmp(&growth(a).abs()));
            counts.into_iter().take(LARGEST).map(|change| {
                let mut cells = change_cells(change);
                cells.truncate(4);
                [vec![traced.trace.mode.clone()], cells, vec![signed(growth(change))]].concat()
            })
        });
        let headings = ["mode", "domain", "event", "workload only", "both", "change"];
        Table::new(
            "The counts that each monitor changes most, for one run of the workload",
            3,
            &headings,
            rows,
            &[],
        )
    }

    pub(super) fn monitored(&self) -> impl Iterator<Item = &Outcome> {
        self.modes.iter().filter(|outcome| outcome.mode.has_monitor())
    }

    /// The workloads that have a result, each with its place.
    pub(super) fn measured(&self) -> impl Iterator<Item = (usize, &Workload)> {
        let has_result = |&(index, _): &(usize, _)| {
            self.modes.iter().any(|outcome: &Outcome| outcome.slowdowns[index].effect.is_some())
        };
        self.header.workloads.iter().enumerate().filter(has_result)
    }
}

fn change_cells(change: &Change) -> Vec<String> {
    let value = |value: f64| if change.is_time { format!("{value:.2}") } else { grouped(value) };
    vec![
        format!("{}{}", change.domain, if change.domain == IDLE_DOMAIN { " (idle)" } else { "" }),
        change.measure.clone(),
        value(change.values[0]),
        value(change.values[1]),
        figure(change.rates[0]),
        figure(change.rates[1]),
        signed(change.growth()),
        change.ratio().map_or("new".into(), |ratio| format!("{}x", figure(ratio))),
    ]
}

fn signed(amount: f64) -> String {
    format!("{}{}", if amount < 0.0 { "-" } else { "+" }, figure(amount.abs()))
}

/// What stands before an effect that cannot be relied on.
fn mark(slowdown: &Slowdown) -> &'static str {
    match slowdown.effect.and_then(|effect| effect.interval) {
        None => "? ",
        Some(_) if slowdown.is_noise => "~ ",
        Some(_) => "",
    }
}

fn known<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> String {
    value.map_or(UNKNOWN.into(), show)
}

fn percent(percent: f64) -> String {
    format!("{percent:+.1}%")
}

fn interval(effect: &Effect) -> String {
    known(effect.interval, |[low, high]| format!("{} to {}", percent(low), percent(high)))
}

pub(super) fn time(seconds: f64) -> String {
    match seconds {
        1.0.. => figure(seconds) + " s",
        1e-3.. => figure(seconds * 1e3) + " ms",
        _ => figure(seconds * 1e6) + " µs",
    }
}

/// An amount, whole if it is large, and else to two or three digits.
pub fn figure(amount: f64) -> String {
    match amount {
        100.0.. => grouped(amount),
        _ if amount.fract() == 0.0 => grouped(amount),
        1.0.. => format!("{amount:.1}"),
        _ => format!("{amount:.*}", (1.0 - amount.abs().log10().floor()).clamp(2.0, 6.0) as usize),
    }
}

fn grouped(amount: f64) -> String {
    let digits = format!("{amount:.0}");
    let groups = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy);
    groups.collect::<Vec<_>>().join(",")
}
