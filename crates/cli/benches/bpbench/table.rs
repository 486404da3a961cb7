//! The medians, and each method's ratio to its baseline.

use std::fmt::Write;

use super::rig::Holder;
use super::{Row, WORKLOADS};

/// `samples` are in order.
pub fn quantile(samples: &[u64], share: f64) -> Option<f64> {
    Some(*samples.get(((samples.len().max(1) - 1) as f64 * share).round() as usize)? as f64)
}

pub fn render(title: &str, rows: &[Row], (ticks, unit): (f64, &str)) -> String {
    let mut text = format!(
        "{title}: the median of each repeat, in {unit}, with the timer's own cost left in\n\n"
    );
    let _ = writeln!(
        text,
        "| method, hiding | {} | least hit | hit ÷ baseline's |",
        WORKLOADS.join(" | ")
    );
    let _ = writeln!(text, "|---|{}", "--:|".repeat(WORKLOADS.len() + 2));
    let figure = |samples: &[u64], share| {
        let digits = |value: f64| if ticks == 1.0 || value >= 100.0 { 0 } else { 2 };
        quantile(samples, share)
            .map(|value| value / ticks)
            .map(|value| format!("{value:.*}", digits(value)))
            .unwrap_or_default()
    };
    for row in rows {
        let medians = row.samples.each_ref().map(|samples| figure(samples, 0.5));
        let ratio = baseline(row, rows).and_then(|other| {
            let ratio = quantile(&row.samples[1], 0.5)? / quantile(&other.samples[1], 0.5)?;
            Some(format!("{ratio:.2} of {}", other.name))
        });
        let _ = writeln!(
            text,
            "| {} | {} | {} | {} |",
            row.name,
            medians.join(" | "),
            figure(&row.samples[1], 0.0),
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
