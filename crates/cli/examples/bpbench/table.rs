//! The medians, and each method's ratio to its baseline.

use std::fmt::Write;

use super::rig::Holder;
use super::{Row, WORKLOADS};

/// `samples` are in order.
pub fn quantile(samples: &[u64], share: f64) -> Option<f64> {
    Some(*samples.get(((samples.len().max(1) - 1) as f64 * share).round() as usize)? as f64)
}

/// `stops_clock` says that the guest cannot time a hit, so that ratios are the host's.
pub fn render(title: &str, rows: &[Row], (ticks, unit): (f64, &str), stops_clock: bool) -> String {
    let mut text = format!("{title}: medians in {unit}, with the timer's own cost left in\n\n");
    let hit = if stops_clock { "a hit, by the host's clock" } else { "the least hit" };
    let _ =
        writeln!(text, "| method, hiding | {} | {hit} | ratio of medians |", WORKLOADS.join(" | "));
    let _ = writeln!(text, "|---|{}", "--:|".repeat(WORKLOADS.len() + 2));
    let figure = |value: Option<f64>, ticks: f64| {
        let digits = |value: f64| if ticks == 1.0 || value >= 100.0 { 0 } else { 2 };
        value
            .map(|value| format!("{:.*}", digits(value / ticks), value / ticks))
            .unwrap_or_default()
    };
    let cost = |row: &Row| quantile(if stops_clock { &row.by_host } else { &row.samples[1] }, 0.5);
    for row in rows {
        let medians = row.samples.each_ref().map(|samples| figure(quantile(samples, 0.5), ticks));
        let hit = match row.holder {
            None => String::new(),
            Some(_) if stops_clock => figure(cost(row), 1e3),
            Some(_) => figure(quantile(&row.samples[1], 0.0), ticks),
        };
        let ratio = baseline(row, rows)
            .and_then(|other| Some(format!("{:.2} of {}", cost(row)? / cost(other)?, other.name)));
        let _ = writeln!(
            text,
            "| {} | {} | {hit} | {} |",
            row.name,
            medians.join(" | "),
            ratio.unwrap_or_default()
        );
    }
    text
}

/// The bare loop with the same method, or for skip the cheapest of those, or else GDB.
fn baseline<'r>(row: &Row, rows: &'r [Row]) -> Option<&'r Row> {
    let Some(Holder::Ours(choice)) = row.holder else { return None };
    let method = choice.split(' ').next()?;
    let fits = |other: &&Row| match other.holder {
        Some(Holder::Bare(bare)) => bare == method || method == "skip",
        ref holder => matches!(holder, Some(Holder::Gdb(_))),
    };
    rows.iter().filter(fits).min_by_key(|other| other.samples[1].get(other.samples[1].len() / 2))
}
