//! Raw results of each version of their format, as a release wrote them.

use std::fs;

use serde_json::json;

use super::{number, row};
use crate::support::{Outcome, Result, run};

/// Some modes and workloads of three rounds on the lab's Xen, which were interrupted once.
const VERSION_1: &str = include_str!("version-1.jsonl");

fn redraw(text: &str) -> Result<Outcome> {
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("raw.jsonl"), text)?;
    Ok(run("overhead --json --redraw", folder.path()))
}

#[test]
fn version_1_is_read_whole() -> Result {
    let rows = redraw(VERSION_1)?.rows();
    let records = Vec::from_iter(
        VERSION_1.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap()),
    );
    let product = |mode: &str| {
        let runs = records.iter().filter(|run| {
            run["kind"] == "run" && run["mode"] == mode && run["workload"] == "compress"
        });
        runs.map(|run| number(run, "value")).product::<f64>()
    };
    let slowdown = row(&rows, json!({"mode": "flush", "workload": "average", "pairs": 3}));
    let expected = 100.0 * (product("flush") / product("none")).cbrt() - 100.0;
    assert!((number(slowdown, "slowdown_percent") - expected).abs() < 1e-6, "{slowdown}");
    row(
        &rows,
        json!({"mode": "cache", "after_reboot": "stale", "short_lived_seen_percent": 100.0}),
    );
    row(
        &rows,
        json!({"kind": "change", "mode": "flush", "condition": "both", "measure": "hypercall.mmu_update"}),
    );

    let alone = row(&rows, json!({"kind": "trace", "mode": "flush", "condition": "monitor"}));
    assert_eq!(number(alone, "mapping_hypercalls_per_list").round(), 292.0);
    row(&rows, json!({"kind": "study", "complete": true}));

    let saved_again = format!("\u{feff}{}", VERSION_1.replace('\n', "\r\n\r\n"));
    assert_eq!(redraw(&saved_again)?.rows(), rows);
    let torn = redraw(&format!(r#"{VERSION_1}{{"kind":"run","blo"#))?;
    assert!(torn.rows() == rows && torn.stderr.contains("is cut off"), "{torn:?}");
    Ok(())
}

#[test]
fn what_is_no_study_is_an_error_with_its_line() -> Result {
    redraw("")?.assert_error("line 1: it is empty");
    redraw("mode,slowdown\n")?.assert_error("line 1: this is not how a study starts");
    redraw(&VERSION_1.replacen(r#""version":1"#, r#""version":2"#, 1))?.assert_error("version 2");
    redraw(&VERSION_1.replacen(r#"{"kind":"#, "{", 1))?.assert_error("line 2: it is no result");
    redraw(VERSION_1.lines().next().unwrap())?.assert_error("no pair of runs");
    Ok(())
}
