//! Events and findings, each of which says when and where it happened.

use std::time::SystemTime;

use anstream::adapter::strip_str;
use anstyle::Style;
use exoscope::{Call, Counts, Event, Finding, Hook, Process, Setup, Unscanned};
use exoscope_service::{Record, Worded, tame};
use serde_json::{Value, json};

use super::diagnostics::{BOLD, RED, YELLOW};
use super::{Format, call, diagnostics, escaped, guard, json, units};

/// Writes the records of one guest.
pub struct Recorder {
    format: Format,
    host: String,
    vm: String,
    uuid: Option<String>,
}

/// An event in both of its forms.
struct Rendered {
    kind: &'static str,
    fields: Value,
    words: String,
}

impl Recorder {
    pub fn new(format: Format, vm: &str, uuid: Option<&str>) -> Self {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        Self { format, host, vm: vm.to_owned(), uuid: uuid.map(str::to_owned) }
    }

    /// The line for an event, with how any breakpoints are set. A warning goes to standard error.
    pub fn report(&self, event: &Event, setup: Option<&Setup>) -> Option<String> {
        if let Event::Warning(message) = event {
            diagnostics::warning(&format!("{}: {message}", escaped(&self.vm)));
        }
        let mut rendered = render(event)?;
        if let (Event::Attached { .. }, Some(setup)) = (event, setup) {
            rendered.fields = json::merge(rendered.fields, call::setup_fields(setup));
            rendered.words += &call::setup_words(setup);
        }
        Some(self.write(rendered))
    }

    pub fn call(&self, call: &Call) -> String {
        let (fields, words) = match self.format {
            Format::Json => (call::fields(call), String::new()),
            Format::Table => (Value::Null, call::words(call)),
        };
        self.write_at(call.time, Rendered { kind: "call", fields, words })
    }

    pub fn dropped(&self, count: u64, things: &str) -> String {
        let words = format!("{count} {things}, since the output was not read fast enough");
        self.write(Rendered { kind: "dropped", fields: json!({"count": count}), words })
    }

    pub fn unscanned(&self, unscanned: &Unscanned) -> String {
        let (fields, words) = guard::unscanned(unscanned);
        self.write(Rendered { kind: "unscanned", fields, words })
    }

    pub fn totals(&self, counts: &Counts) -> String {
        let (fields, words) = guard::totals(counts);
        self.write(Rendered { kind: "totals", fields, words })
    }

    /// The line that ends a watch which was stopped.
    pub fn detached(&self, reason: &str) -> String {
        self.write(with_reason("detached", reason))
    }

    fn write(&self, rendered: Rendered) -> String {
        self.write_at(SystemTime::now(), rendered)
    }

    fn write_at(&self, now: SystemTime, Rendered { kind, fields, words }: Rendered) -> String {
        if self.format == Format::Table {
            let time = units::timestamp(now).unwrap_or_default();
            return table_line(&format!("{time:.3}"), &self.vm, kind, &words);
        }
        let mut record =
            json!({"kind": kind, "time": json::time(now), "host": self.host, "vm": self.vm});
        if let Some(uuid) = &self.uuid {
            record["uuid"] = json!(uuid);
        }
        json::line(&json::merge(record, fields))
    }
}

/// The line for a record of the service's.
pub fn of_service(record: &Record, format: Format) -> String {
    if format == Format::Json {
        return record.json() + "\n";
    }
    let subject =
        Some(record.text("vm")).filter(|vm| !vm.is_empty()).unwrap_or(record.text("host"));
    table_line(&tame(record.text("time")), subject, &tame(record.kind()), &record.words)
}

/// An event as a worker of the service's reports it.
pub fn worded(event: &Event) -> Option<Worded> {
    render(event)
        .map(|Rendered { kind, fields, words }| (kind, fields, strip_str(&words).to_string()))
}

fn table_line(time: &str, vm: &str, kind: &str, words: &str) -> String {
    let style = match kind {
        "attached" => BOLD,
        "finding" | "crashed" | "uncovered" => RED,
        "paused" | "rebooted" | "saved" | "detached" | "dropped" | "unscanned" | "behind"
        | "warning" => YELLOW,
        _ => Style::new(),
    };
    let line = format!("{time}  {}  {style}{kind:<13}{style:#}  {words}", escaped(vm));
    format!("{}\n", line.trim_end())
}

fn render(event: &Event) -> Option<Rendered> {
    let plain = |kind, fields, words| Rendered { kind, fields, words };
    Some(match event {
        Event::Attached { kernel, processes, modules, .. } => Rendered {
            kind: "attached",
            fields: json!({"kernel": json::text(kernel), "processes": processes, "modules": modules}),
            words: format!("Linux {kernel}, {processes} processes, {modules} modules"),
        },
        Event::ProcessStart { process, exec, .. } => plain(
            "process-start",
            json::merge(json::process(process), json!({"exec": exec})),
            format!("{}{}", describe(process), if *exec { "  (exec)" } else { "" }),
        ),
        Event::ProcessExit(process) => {
            plain("process-exit", json::process(process), describe(process))
        }
        Event::ModuleLoad(module) => {
            plain("module-load", json::module(module), module.name.to_string())
        }
        Event::ModuleUnload(module) => {
            plain("module-unload", json::module(module), module.name.to_string())
        }
        Event::HookAttach(hook) => plain("hook-attach", json::hook(hook), describe_hook(hook)),
        Event::HookDetach(hook) => plain("hook-detach", json::hook(hook), describe_hook(hook)),
        Event::Finding(finding) => Rendered {
            kind: "finding",
            fields: json::finding(finding),
            words: format!(
                "{RED}{} ({}){RED:#}: {}\n    evidence: {}\n    id {}, technique {}{}",
                finding.check,
                finding.severity,
                finding.summary,
                finding.evidence,
                finding.id,
                finding.technique,
                allow_line(finding)
            ),
        },
        Event::Cleared { id, check, .. } => plain(
            "cleared",
            json!({"id": id, "check": check.to_string()}),
            format!("{check}, id {id}"),
        ),
        Event::Paused { reason, .. } => with_reason("paused", reason),
        Event::Resumed => plain("resumed", json!({}), String::new()),
        Event::Rebooted => plain("rebooted", json!({}), "waiting for the next kernel".into()),
        Event::Saved => {
            plain("saved", json!({}), "or moved to another host; waiting for its return".into())
        }
        Event::Restored => plain("restored", json!({}), String::new()),
        Event::Crashed => plain("crashed", json!({}), "waiting for its restart".into()),
        Event::Detached { reason, .. } => with_reason("detached", reason),
        _ => return None,
    })
}

fn with_reason(kind: &'static str, reason: &str) -> Rendered {
    Rendered { kind, fields: json!({"reason": reason}), words: reason.to_owned() }
}

fn describe(process: &Process) -> String {
    let (ppid, uid) = (units::known(process.ppid), units::known(process.uid));
    let mut line = format!("pid {} ({})  ppid {ppid}  uid {uid}", process.pid, process.name);
    line.extend(process.container.as_ref().map(|container| format!("  container {container}")));
    match process.command_line.as_ref().filter(|command| !command.as_bytes().is_empty()) {
        Some(command) => format!("{line}  {command}"),
        None => line,
    }
}

fn describe_hook(hook: &Hook) -> String {
    let effect = if hook.redirects { "redirects" } else { "observes" };
    format!("{} {effect} {} through {} ({})", hook.owner, hook.site, hook.mechanism, hook.handler)
}

fn allow_line(finding: &Finding) -> String {
    let line = |identity| {
        format!(
            "\n    if it is yours, add this line to an --allow file: {} {identity}",
            finding.check
        )
    };
    finding.allow_as().map(line).unwrap_or_default()
}
