//! What a walk meets when the guest changes a list under it, held still so that it always happens.

use exoscope::{Event, Watch, WatchOptions};
use exoscope_lab::{Guest, Kernel, KernelMemory, Machine, ProcessTable};

use crate::support::{Result, run};

#[test]
fn no_process_is_invented() -> Result {
    let guest = Machine::new(Kernel::V6_12).boot()?;
    let memory = guest.memory()?;
    memory.look_up(&["init_task", "init_pid_ns", "__log_buf"])?;
    let pid = guest.start_idle("childless")?;
    let children =
        |pid| -> Result<u64> { Ok(memory.task(pid)? + memory.offset("task_struct", "children")?) };
    a_list_that_is_spliced_onto_another(&guest, &memory, children(pid)?, children(1)?)?;
    a_parent_whose_memory_is_reused(&guest, &memory, children(pid)?, pid)
}

/// A parent that exits hands its children to the reaper, so their list leads to the reaper's head.
fn a_list_that_is_spliced_onto_another(
    guest: &Guest,
    memory: &KernelMemory<'_>,
    head: u64,
    reapers_head: u64,
) -> Result {
    let edit = memory.write(&[(head, reapers_head), (reapers_head + 8, head)])?;
    let (listing, check) = (run("ps --json", guest.name()), run("check --json", guest.name()));
    memory.undo(edit)?;
    assert_eq!(listing.rows()[0]["pid"], 1, "{listing:?}");
    assert!(!listing.stderr.contains("is missing from"), "{listing:?}");
    assert!(check.stderr.contains("the child lists cannot be read to the end"), "{check:?}");
    assert_eq!((check.status, check.stdout.as_str()), (Some(2), ""));
    Ok(())
}

/// For one look, a sound list of something else lies where the parent's children did.
fn a_parent_whose_memory_is_reused(
    guest: &Guest,
    memory: &KernelMemory<'_>,
    head: u64,
    pid: u32,
) -> Result {
    let mut options = WatchOptions::default();
    options.interval = std::time::Duration::ZERO;
    let mut watch = Watch::open(guest.name(), &options)?;
    while !watch.sweep()?.iter().any(|event| matches!(event, Event::Attached { .. })) {}
    // The end of the log is unused.
    let node = memory.symbol("__log_buf")? + 0x1_d000;
    let edit = memory.write(&[(node, head), (node + 8, head), (head, node), (head + 8, node)])?;
    watch.sweep()?;
    memory.undo(edit)?;
    watch.sweep()?;

    // An invented process would be confirmed no later than this one.
    memory.hide_process(pid, &[ProcessTable::PidTable])?;
    let summary = |event| match event {
        Event::Finding(finding) => Some(finding.summary),
        _ => None,
    };
    for _ in 0..1_000_000 {
        let found: Vec<String> = watch.sweep()?.into_iter().filter_map(summary).collect();
        if !found.is_empty() {
            assert_eq!(found, [format!("process {pid} (childless) is hidden from the pid table")]);
            return Ok(());
        }
    }
    anyhow::bail!("the hidden process was never found")
}
