//! Draws the model. Every text comes from a guest or from another host, so each is tamed.

use exoscope_service::status::{GuestStatus, Phase, ProcessRow};
use exoscope_service::{Level, Record, tame};
use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length, Max};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, Borders, Cell, Paragraph, Row, Table, TableState, Wrap};

use super::model::{Host, Model, Pane};
use crate::output::units::{self, known};

const KEYS: &str = "↑↓ PgUp PgDn move   Tab next pane   q quit";

pub fn draw(frame: &mut Frame<'_>, model: &Model) {
    let (guests, height) = (Vec::from_iter(model.guests()), frame.area().height);
    let troubles = troubles(model);
    let chosen = model.position().map(|position| guests[position].1);
    let findings = findings(chosen, &model.detail.findings[model.first_finding..]);
    let width = usize::from(frame.area().width).max(1);
    let findings_height: usize = findings.iter().map(|line| line.width() / width + 1).sum();
    let share = |rows: usize, pane, usual| {
        Length(rows.min(usize::from(height) * if model.pane == pane { 45 } else { usual } / 100)
            as u16)
    };
    let [summary_area, troubles_area, guests_area, findings_area, processes_area, keys_area] =
        frame.area().layout(&Layout::vertical([
            Length(1),
            Length(troubles.len().min(3) as u16),
            share(guests.len() + 2, Pane::Guests, 25),
            share(findings_height + 2, Pane::Findings, 30),
            Fill(1),
            Length(1),
        ]));
    frame.render_widget(summary(model, &guests), summary_area);
    frame.render_widget(Paragraph::new(troubles).yellow(), troubles_area);
    draw_guests(frame, guests_area, model, &guests);
    let name = chosen.map(|guest| format!(" of {}", tame(&guest.vm))).unwrap_or_default();
    let title = format!("Findings{name}: {}", chosen.map_or(0, |guest| guest.findings));
    frame.render_widget(
        Paragraph::new(findings).wrap(Wrap { trim: false }).block(block(
            model,
            Pane::Findings,
            title,
        )),
        findings_area,
    );
    let title = format!("Processes{name}: {}", chosen.map_or(0, |guest| guest.processes));
    frame.render_widget(
        processes(model).block(block(model, Pane::Processes, title)),
        processes_area,
    );
    frame.render_widget(Line::from(KEYS).dim(), keys_area);
}

fn block(model: &Model, pane: Pane, title: String) -> Block<'static> {
    let style = if model.pane == pane { Style::new().cyan().bold() } else { Style::new() };
    Block::new().borders(Borders::TOP).border_style(style).title(format!("─ {title} "))
}

fn percent(share: f64) -> String {
    format!("{:.2}%", share * 100.0)
}

fn level_style(level: Option<Level>) -> Style {
    match level {
        Some(Level::Critical | Level::High) => Style::new().red().bold(),
        Some(_) => Style::new().yellow(),
        None => Style::new(),
    }
}

fn summary(model: &Model, guests: &[(&Host, &GuestStatus)]) -> Line<'static> {
    let place = match &Vec::from_iter(model.hosts.values())[..] {
        [] => "no host has answered".into(),
        [Host { status, .. }] => {
            let budget =
                status.budget.map(|budget| format!(" of {}", percent(budget))).unwrap_or_default();
            format!("{}   CPU {}{budget}", tame(&status.host), percent(status.usage))
        }
        hosts => format!("{} hosts", hosts.len()),
    };
    let is_seen = |(host, guest): &&(&Host, &GuestStatus)| {
        !host.is_silent() && matches!(guest.state, Phase::Watched | Phase::Paused)
    };
    let findings = guests.iter().map(|(_, guest)| guest.findings).fold(0, usize::saturating_add);
    Line::from_iter([
        "exoscope   ".bold(),
        format!(
            "{place}   {} of {} guests watched   ",
            guests.iter().filter(is_seen).count(),
            guests.len()
        )
        .into(),
        Span::styled(
            format!("open findings: {findings}"),
            level_style(guests.first().and_then(|(_, guest)| guest.severity)),
        ),
    ])
}

fn troubles(model: &Model) -> Vec<Line<'static>> {
    let mut lines = Vec::from_iter(model.problem.clone());
    lines.extend(
        model
            .is_alone
            .then(|| "No service runs, so top watches by itself and records nothing.".into()),
    );
    for host in model.hosts.values() {
        let (status, name) = (&host.status, &host.status.host);
        if host.is_silent() {
            lines.push(format!("{name} has stopped answering"));
            continue;
        }
        lines.extend(status.problem.as_ref().map(|problem| format!("{name}: {problem}")));
        lines.extend(
            status.is_behind.then(|| format!("{name}: checks are past their longest delays")),
        );
        lines.extend(status.sinks.iter().filter_map(|sink| {
            Some(format!(
                "{name}: {} records wait for the sink {}: {}",
                sink.waiting,
                sink.name,
                sink.problem.as_ref()?
            ))
        }));
    }
    lines.iter().map(|line| tame(line).into()).collect()
}

fn right(text: String) -> Cell<'static> {
    Line::from(text).right_aligned().into()
}

fn draw_guests(frame: &mut Frame<'_>, area: Rect, model: &Model, guests: &[(&Host, &GuestStatus)]) {
    let row = |&(host, guest): &(&Host, &GuestStatus)| {
        let state = match guest.state {
            _ if host.is_silent() => "silent".red(),
            Phase::Uncovered => guest.state.as_str().red(),
            Phase::Watched if guest.is_late => "late".yellow(),
            Phase::Watched => guest.state.as_str().green(),
            _ => guest.state.as_str().yellow(),
        };
        let findings = guest
            .severity
            .map_or("-".into(), |level| format!("{} {}", guest.findings, level.as_str()));
        Row::new([
            tame(&host.status.host).into(),
            tame(&guest.vm).into(),
            state.into(),
            Cell::from(findings).style(level_style(guest.severity)),
            right(guest.processes.to_string()),
            right(percent(guest.usage)),
            right(format!("{:.0} ms", guest.interval * 1000.0)),
            tame(guest.kernel.as_ref().or(guest.reason.as_ref()).map_or("", |text| text)).into(),
        ])
    };
    // A fleet has far more rows than are worth building.
    let (position, page) = (model.position(), usize::from(area.height.saturating_sub(2)).max(1));
    let first = position.unwrap_or(0) / page * page;
    let shown = &guests[first..guests.len().min(first + page)];
    let widest = |width: fn(&(&Host, &GuestStatus)) -> usize| {
        Max(shown.iter().map(width).max().unwrap_or(0).clamp(5, 28) as u16)
    };
    let (hosts, names) =
        (widest(|(host, _)| host.status.host.len()), widest(|(_, guest)| tame(&guest.vm).len()));
    let table = Table::new(
        shown.iter().map(row),
        [hosts, names, Length(9), Length(12), Length(5), Length(6), Length(8), Fill(1)],
    )
    .header(
        Row::new(["HOST", "GUEST", "STATE", "FINDINGS", "PROCS", "   CPU", "   SWEEP", "KERNEL"])
            .bold(),
    )
    .column_spacing(2)
    .highlight_symbol("> ")
    .row_highlight_style(Style::new().bold())
    .block(block(model, Pane::Guests, "Guests".into()));
    frame.render_stateful_widget(
        table,
        area,
        &mut TableState::new().with_selected(position.map(|position| position - first)),
    );
}

fn findings(guest: Option<&GuestStatus>, findings: &[Record]) -> Vec<Line<'static>> {
    let reason = guest
        .and_then(|guest| guest.reason.as_ref())
        .map(|reason| Line::from(format!("Not covered: {}", tame(reason))).red());
    let lines = findings.iter().flat_map(|finding| {
        let text = |name| tame(finding.text(name));
        [
            Line::from_iter([
                Span::styled(
                    format!("{} ({})", text("check"), text("severity")),
                    level_style(finding.level()),
                ),
                format!(": {}", text("summary")).into(),
            ]),
            format!("  {}", text("evidence")).into(),
            Line::from(format!(
                "  since {}, id {}, technique {}",
                text("time"),
                text("id"),
                text("technique")
            ))
            .dim(),
        ]
    });
    reason.into_iter().chain(lines).collect()
}

/// Those that a finding names come first, then programs, newest first, then the kernel's threads.
fn processes(model: &Model) -> Table<'static> {
    let is_named = |process: &ProcessRow| {
        model
            .detail
            .findings
            .iter()
            .any(|finding| finding.fields.get("pid").is_some_and(|pid| *pid == process.pid))
    };
    let mut processes = Vec::from_iter(model.detail.processes.iter().rev());
    processes.sort_by_cached_key(|process| (!is_named(process), process.command.is_none()));
    let row = |process: &ProcessRow| {
        let cells = [
            right(process.pid.to_string()),
            right(known(process.ppid)),
            right(known(process.uid)),
            tame(&process.state.to_string()).into(),
            right(known(process.rss_bytes.map(units::bytes))),
            tame(&process.name).into(),
            process.command.as_deref().map_or("[kernel]".into(), tame).into(),
        ];
        Row::new(cells).style(if is_named(process) { Style::new().red() } else { Style::new() })
    };
    let widths = [Length(7), Length(7), Length(6), Length(1), Length(7), Length(20), Fill(1)];
    Table::new(processes.into_iter().skip(model.first_process).map(row), widths)
        .header(
            Row::new(["    PID", "   PPID", "   UID", "S", "    RSS", "NAME", "COMMAND"]).bold(),
        )
        .column_spacing(2)
}
