use std::collections::{HashMap, HashSet};

use exoscope::Process;
use serde_json::json;

use crate::args::Ps;
use crate::failure::{Failure, Status};
use crate::output::table::Column::{Left, Right};
use crate::output::units::{self, known};
use crate::output::{Format, json, table};

/// A guest can make a chain of any length, and the output must not grow with its square.
const DEEPEST_INDENT: usize = 32;

pub fn run(args: &Ps, format: Format) -> Result<Status, Failure> {
    super::on_guest(&args.target, |guest| {
        let listing = if args.threads { guest.threads()? } else { guest.processes()? };
        let rows = if args.tree {
            as_tree(&listing.rows)
        } else {
            listing.rows.iter().map(|row| (0, row)).collect()
        };
        if format == Format::Json {
            let depth = |depth| if args.tree { json!({"depth": depth}) } else { json!({}) };
            json::print(
                rows.iter()
                    .map(|&(level, process)| json::merge(json::process(process), depth(level))),
            )?;
        } else {
            let mut columns = vec![
                Right("PID"),
                Right("PPID"),
                Right("UID"),
                Left("S"),
                Left("STARTED"),
                Right("RSS"),
                Left("NAME"),
                Left("COMMAND"),
            ];
            let has_containers = listing.rows.iter().any(|row| row.container.is_some());
            columns.splice(6..6, has_containers.then_some(Left("CONTAINER")));
            columns.splice(1..1, args.threads.then_some(Right("TID")));
            table::print(
                &columns,
                &rows
                    .iter()
                    .map(|&(depth, process)| cells(process, depth, args.threads, has_containers))
                    .collect::<Vec<_>>(),
            )?;
        }
        Ok(super::warn_of_gaps(&listing.warnings))
    })
}

fn cells(process: &Process, depth: usize, with_tid: bool, with_container: bool) -> Vec<String> {
    let mut cells = vec![
        process.pid.to_string(),
        known(process.ppid),
        known(process.uid),
        process.state.letter().into(),
        units::to_the_second(process.start_time),
        known(process.resident_bytes.map(units::bytes)),
        format!("{}{}", "  ".repeat(depth.min(DEEPEST_INDENT)), process.name),
        if process.kernel_thread {
            "[kernel]".into()
        } else {
            known(process.command_line.as_ref())
        },
    ];
    cells.splice(6..6, with_container.then(|| container(process)));
    cells.splice(1..1, with_tid.then(|| process.tid.to_string()));
    cells
}

/// A long id is cut as its runtime cuts it.
fn container(process: &Process) -> String {
    let name = process.container.as_ref().map_or("-".into(), ToString::to_string);
    let is_id = name.len() == 64 && name.bytes().all(|byte| byte.is_ascii_hexdigit());
    if is_id { name[..12].into() } else { name }
}

/// Each row with its depth, under its parent. Forged parents may form a loop, and lose no row.
fn as_tree(rows: &[Process]) -> Vec<(usize, &Process)> {
    let pids: HashSet<u32> = rows.iter().map(|row| row.pid).collect();
    // A thread goes under its process.
    let parent = |row: &Process| {
        if row.tid == row.pid { row.ppid.filter(|ppid| pids.contains(ppid)) } else { Some(row.pid) }
    };
    let mut children: HashMap<Option<u32>, Vec<usize>> = HashMap::new();
    for (index, row) in rows.iter().enumerate() {
        children.entry(parent(row)).or_default().push(index);
    }
    let roots = children.remove(&None).unwrap_or_default();
    let mut pending: Vec<(usize, usize)> =
        roots.into_iter().chain(0..rows.len()).rev().map(|index| (0, index)).collect();
    let mut is_placed = vec![false; rows.len()];
    let mut tree = Vec::with_capacity(rows.len());
    while let Some((depth, index)) = pending.pop() {
        if !std::mem::replace(&mut is_placed[index], true) {
            tree.push((depth, &rows[index]));
            let below = children.remove(&Some(rows[index].tid)).unwrap_or_default();
            pending.extend(below.into_iter().rev().map(|child| (depth + 1, child)));
        }
    }
    tree
}
