//! The report as one page, which loads nothing and runs nothing.

use exoscope::GuestText;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use plotters::style::RGBColor;

use super::plots::{self, BASELINES, Cost, OURS};
use super::{Report, Table};

const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'";

pub(super) fn draw(report: &Report) -> String {
    let title = format!("What introspection costs {}", shown(&report.header.guest));
    let ink = |RGBColor(red, green, blue)| format!("color: rgb({red} {green} {blue})");
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 { (title) }
                @for line in report.introduction() { p { (shown(&line)) } }
                @if !report.notes.is_empty() {
                    ul.notes { @for note in &report.notes { li { (note) } } }
                }
                h2 { "Slowdown, with 95% intervals" }
                .plots { (plot("On average", plots::slowdowns(report, 760, |outcome| outcome.average))) }
                p.remark {
                    b style=(ink(OURS)) { "Blue" } " is exoscope, and "
                    b style=(ink(BASELINES)) { "orange" } " reads as LibVMI does. "
                    "The band is the noise floor, and a hollow point is within noise."
                }
                h2 { "Cost against detection delay" }
                .plots {
                    (plot("To the guest", plots::against_delay(report, Cost::Slowdown)))
                    (plot("To the host", plots::against_delay(report, Cost::Processor)))
                }
                p.remark { "The best corner is the lower left." }
                @for table in report.tables() { (self::table(&table)) }
                h2 { "Each workload, with 95% intervals" }
                .plots {
                    @for (index, workload) in report.measured() {
                        (plot(&workload.name, plots::slowdowns(report, 540, |outcome| outcome.slowdowns[index])))
                    }
                }
                h2 { "The modes" }
                dl {
                    @for mode in &report.header.modes {
                        dt { (shown(&mode.name())) }
                        dd { (shown(&mode.description())) }
                    }
                }
            }
        }
    };
    page.into_string()
}

/// Text with no character that could hide or reorder another.
pub(super) fn shown(text: &str) -> String {
    GuestText::from(text).to_string()
}

fn plot(caption: &str, svg: Option<String>) -> Markup {
    html! { @if let Some(svg) = svg { figure { figcaption { (shown(caption)) } (PreEscaped(svg)) } } }
}

fn table(table: &Table) -> Markup {
    html! {
        h2 { (table.title) }
        .scroll {
            table {
                tr { @for (column, heading) in table.headings.iter().enumerate() { th.label[column < table.labels] { (shown(heading)) } } }
                @for row in &table.rows {
                    tr { @for (column, cell) in row.iter().enumerate() { td.label[column < table.labels] { (shown(cell)) } } }
                }
            }
        }
        @for remark in &table.remarks { p.remark { (remark) } }
    }
}
