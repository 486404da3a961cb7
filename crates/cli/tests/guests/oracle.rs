//! Compares a listing with the guest's `/proc`.

use std::collections::BTreeMap;

use exoscope_lab::{MODULES, ProcTask, Shell};
use serde_json::{Value, json};

use crate::support::Result;

/// Gives a guest modules, and processes of every sort.
pub fn populate(guest: &Shell) -> Result {
    for module in MODULES {
        guest.run(&format!("insmod /modules/{module}.ko"))?;
    }
    guest
        .run("workload family; kill -STOP $(workload idle 3 a-very-long-process-name two words)")?;
    Ok(())
}

/// The guest is asked before and after `list`, since its kernel starts and ends workers unasked.
pub fn assert_tasks(
    guest: &Shell,
    with_threads: bool,
    list: impl FnOnce() -> Result<Vec<Value>>,
) -> Result {
    let ask = || -> Result<BTreeMap<u64, ProcTask>> {
        let tasks = guest.tasks()?.into_iter().filter(|task| with_threads || task.tid == task.pid);
        Ok(tasks.map(|task| (task.tid, task)).collect())
    };
    let (before, rows, after) = (ask()?, list()?, ask()?);
    let ours: BTreeMap<u64, &Value> =
        rows.iter().map(|row| (row["tid"].as_u64().unwrap(), row)).collect();
    assert_eq!(ours.len(), rows.len(), "a row is repeated");
    assert!(before.len() > 30, "the oracle saw only {before:?}");
    for (tid, row) in &ours {
        assert!(before.contains_key(tid) || after.contains_key(tid), "invented: {row}");
    }
    let mut same_states = 0;
    for (tid, task) in before.iter().filter(|(tid, _)| after.contains_key(tid)) {
        let row = ours.get(tid).unwrap_or_else(|| panic!("missed: {task:?}"));
        let expected = json!([
            task.pid,
            task.ppid,
            task.uid,
            task.euid,
            task.gid,
            task.threads,
            task.start_ticks
        ]);
        let start_ticks =
            (row["start_seconds"].as_f64().unwrap() * 1e9).round() as u64 / 10_000_000;
        let found = json!([
            row["pid"],
            row["ppid"],
            row["uid"],
            row["euid"],
            row["gid"],
            row["threads"],
            start_ticks
        ]);
        assert_eq!(found, expected, "{task:?}");
        assert_eq!(lasting(row["name"].as_str().unwrap()), lasting(&task.name));
        assert_eq!(row["kernel_thread"], task.pid == 2 || task.ppid == 2, "{task:?}");
        same_states += usize::from(row["state"] == task.state && row["name"] == task.name);
        // Process 1 and its `cat` give the answers, so they change by being asked.
        if row["kernel_thread"] == false && task.pid != 1 && task.name != "cat" {
            let expected = json!([task.state, task.virtual_bytes, task.resident_bytes]);
            assert_eq!(
                json!([row["state"], row["virtual_bytes"], row["rss_bytes"]]),
                expected,
                "{task:?}"
            );
        }
    }
    assert!(
        same_states * 5 >= ours.len() * 4,
        "only {same_states} of {} rows agree in full",
        ours.len()
    );
    Ok(())
}

pub fn assert_modules(guest: &Shell, rows: &[Value]) -> Result {
    let expected: Vec<Value> = guest
        .modules()?
        .iter()
        .map(|module| json!([module.name, module.size, module.address]))
        .collect();
    assert_eq!(expected.len(), MODULES.len());
    assert_eq!(
        rows.iter().map(|row| json!([row["name"], row["size"], row["base"]])).collect::<Vec<_>>(),
        expected
    );
    Ok(())
}

/// A worker's name ends in whatever it last worked on.
fn lasting(name: &str) -> &str {
    let is_worker = name.starts_with("kworker/") && !name.starts_with("kworker/R-");
    if is_worker { name.split(['-', '+']).next().unwrap() } else { name }
}
