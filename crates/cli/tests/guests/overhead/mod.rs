//! `exoscope overhead` on real guests.

mod lab;
mod running;
mod stored;

use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::support::{PROGRAM, has};

/// `exoscope overhead TARGET --json --out FOLDER`, with these words and then these whole arguments.
fn overhead(target: &str, folder: &Path, words: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(PROGRAM);
    command
        .args(["overhead", target, "--json", "--lead-in", "0", "--out"])
        .arg(folder)
        .args(words.split(' '))
        .args(arguments);
    command
}

#[track_caller]
fn row(rows: &[Value], fields: Value) -> &Value {
    rows.iter().find(|row| has(row, &fields)).unwrap_or_else(|| panic!("no {fields} in {rows:#?}"))
}

#[track_caller]
fn number(row: &Value, field: &str) -> f64 {
    row[field].as_f64().unwrap_or_else(|| panic!("no {field} in {row}"))
}

fn raw(folder: &Path, kind: &str) -> Vec<Value> {
    let text = std::fs::read_to_string(folder.join("raw.jsonl")).unwrap_or_default();
    let records = text.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    records.filter(|record| record["kind"] == kind).collect()
}
