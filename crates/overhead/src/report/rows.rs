//! The report as flat rows. Scripts depend on these fields: add to them, and never rename one.

use serde_json::{Value, json};

use super::{AVERAGE, Outcome, Report, Slowdown};
use crate::{Measure, Mode};

impl Report {
    /// A row for the study, and then those of each mode.
    pub fn rows(&self) -> Vec<Value> {
        let header = &self.header;
        let contrast = self.continuous_against_flush;
        let interval = contrast.and_then(|effect| effect.interval);
        let study = json!({
            "kind": "study",
            "vm": header.guest,
            "source": header.source,
            "machine": header.host,
            "started": header.started,
            "note": header.note,
        "complete": self.is_complete,
            "continuous_against_flush_percent": contrast.map(|effect| effect.percent),
            "continuous_against_flush_low": interval.map(|[low, _]| low),
            "continuous_against_flush_high": interval.map(|[_, high]| high),
        });
        let mut rows = vec![study];
        for outcome in &self.modes {
            rows.push(mode_row(outcome));
            let workloads = header
                .workloads
                .iter()
                .map(|workload| (workload.name.as_str(), Some(workload.measure)));
            let all = [((AVERAGE, None), &outcome.average)]
                .into_iter()
                .chain(workloads.zip(&outcome.slowdowns));
            let known =
                all.filter(|(_, slowdown)| slowdown.effect.is_some() || slowdown.failed_runs > 0);
            rows.extend(known.map(|((name, measure), slowdown)| {
                slowdown_row(&outcome.mode, name, measure, slowdown)
            }));
            rows.extend(trace_rows(outcome));
        }
        rows
    }
}

fn mode_row(outcome: &Outcome) -> Value {
    json!({
        "kind": "mode",
        "mode": outcome.mode.name(),
        "cpu_percent": outcome.cpu_percent,
        "paused_percent": outcome.paused_percent,
        "pages_mapped_per_second": outcome.pages_per_second,
        "lists_per_second": outcome.lists_per_second,
        "delay_seconds": outcome.delay_seconds,
        "short_lived_seen_percent": outcome.seen_percent,
        "after_reboot": outcome.after_reboot,
        "description": outcome.mode.description(),
    })
}

fn slowdown_row(
    mode: &Mode,
    workload: &str,
    measure: Option<Measure>,
    slowdown: &Slowdown,
) -> Value {
    let interval = slowdown.effect.and_then(|effect| effect.interval);
    json!({
        "kind": "slowdown",
        "mode": mode.name(),
        "workload": workload,
        "slowdown_percent": slowdown.effect.map(|effect| effect.percent),
        "low_percent": interval.map(|[low, _]| low),
        "high_percent": interval.map(|[_, high]| high),
        "within_noise": interval.map(|_| slowdown.is_noise),
        "pairs": slowdown.effect.map_or(0, |effect| effect.pairs),
        "failed_runs": slowdown.failed_runs,
        "measure": measure,
        "baseline_value": slowdown.values.map(|[baseline, _]| baseline),
        "value": slowdown.values.map(|[_, value]| value),
    })
}

fn trace_rows(outcome: &Outcome) -> Vec<Value> {
    let mut rows = Vec::new();
    for traced in &outcome.traces {
        let trace = &traced.trace;
        rows.push(json!({
            "kind": "trace",
            "mode": trace.mode,
            "condition": trace.condition,
            "workload": trace.workload,
            "seconds": trace.seconds,
            "dom0_cpu_percent": traced.dom0_cpu_percent,
            "guest_cpu_percent": traced.guest_cpu_percent,
            "dom0_hypercalls": trace.dom0.hypercalls,
            "guest_hypercalls": trace.guest.hypercalls,
            "mapping_hypercalls": traced.mapping_hypercalls,
            "lists_per_second": trace.lists_per_second,
            "mapping_hypercalls_per_list": traced.mapping_per_list,
            "complete": trace.warnings.is_empty(),
        }));
        rows.extend(traced.changes.iter().map(|change| {
            let mut row = change.row();
            (row["mode"], row["condition"]) = (json!(trace.mode), json!(trace.condition));
            row
        }));
    }
    rows
}

/// Rows of one kind, under a line of their names. With no rows, there is no file.
pub(super) fn csv<'a>(rows: impl Iterator<Item = &'a Value>) -> Option<Vec<u8>> {
    let mut rows = rows.filter_map(Value::as_object).peekable();
    let mut file = csv::Writer::from_writer(Vec::new());
    file.write_record(rows.peek()?.keys().skip(1)).ok()?;
    rows.try_for_each(|row| file.write_record(row.values().skip(1).map(cell))).ok()?;
    file.into_inner().ok()
}

fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        // A spreadsheet would take these for the start of a formula. Where it splits at semicolons,
        // what follows one starts a cell too.
        Value::String(text) => {
            let text = super::page::shown(text);
            let defused = text.split_inclusive(';').map(|part| {
                let is_formula = part
                    .trim_start_matches(|c: char| c.is_whitespace() || c == '"')
                    .starts_with(['=', '+', '-', '@']);
                if is_formula { format!("'{part}") } else { part.into() }
            });
            defused.collect()
        }
        other => other.to_string(),
    }
}
