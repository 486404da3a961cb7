//! JSON Lines. Scripts depend on these fields: add to them, and never rename or remove one.

use std::io;
use std::time::SystemTime;

use exoscope::{Fact, Finding, GuestText, Hook, Module, Process};
use serde_json::{Value, json};

use super::units;

/// A listing may have a million rows, which need not all be formatted at once.
const BATCH: usize = 1024;

pub fn print(rows: impl IntoIterator<Item = Value>) -> io::Result<()> {
    let mut lines = rows.into_iter().map(|row| line(&row)).peekable();
    while lines.peek().is_some() {
        super::print(&lines.by_ref().take(BATCH).collect::<String>())?;
    }
    Ok(())
}

pub fn line(row: &Value) -> String {
    exoscope_service::json_line(row) + "\n"
}

/// Adds the members of `more` to the object `base`.
pub fn merge(mut base: Value, more: Value) -> Value {
    if let (Value::Object(base), Value::Object(more)) = (&mut base, more) {
        base.extend(more);
    }
    base
}

pub fn text(text: &GuestText) -> Value {
    text.to_string_lossy().into()
}

pub fn address(address: u64) -> Value {
    format!("{address:#x}").into()
}

pub fn time(time: SystemTime) -> Value {
    units::timestamp(time).map(|time| format!("{time:.3}")).into()
}

pub fn process(process: &Process) -> Value {
    json!({
        "pid": process.pid,
        "ppid": process.ppid,
        "uid": process.uid,
        "name": text(&process.name),
        "tid": process.tid,
        "euid": process.euid,
        "gid": process.gid,
        "state": process.state.letter(),
        "kernel_thread": process.kernel_thread,
        "threads": process.threads,
        "start_time": process.start_time.map(time),
        "start_seconds": process.started_after.as_secs_f64(),
        "rss_bytes": process.resident_bytes,
        "virtual_bytes": process.virtual_bytes,
        "cmdline": process.command_line.as_ref().map(text),
        "address": address(process.address),
        "container": process.container.as_ref().map(text),
        "container_pid": process.container_pid,
    })
}

pub fn module(module: &Module) -> Value {
    json!({
        "name": text(&module.name),
        "size": module.size,
        "state": module.state.to_string(),
        "base": address(module.base),
        "address": address(module.address),
    })
}

pub fn hook(hook: &Hook) -> Value {
    json!({
        "mechanism": hook.mechanism.to_string(),
        "site": text(&hook.site),
        "owner": text(&hook.owner),
        "handler": text(&hook.handler),
        "redirects": hook.redirects,
        "identity": text(&hook.identity),
    })
}

pub fn finding(finding: &Finding) -> Value {
    let mut row = json!({
        "id": finding.id,
        "check": finding.check.to_string(),
        "severity": finding.severity.to_string(),
        "summary": finding.summary,
        "technique": finding.technique,
        "evidence": finding.evidence,
    });
    for (name, fact) in &finding.facts {
        row[name] = match fact {
            Fact::Number(number) => json!(number),
            Fact::Address(at) => address(*at),
            Fact::Text(words) => text(words),
            _ => Value::Null,
        };
    }
    row
}
