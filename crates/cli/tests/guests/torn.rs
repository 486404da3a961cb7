//! What a walk meets when the guest changes a list under it, held still so that it always happens.

use std::cell::Cell;
use std::ops::Range;

use exoscope::{Event, Watch, WatchOptions};
use exoscope_lab::ProcessTable::{PidTable, TaskList};
use exoscope_lab::{Guest, Kernel, KernelMemory, Machine};
use exoscope_linux::{Damage, Search, attach};
use exoscope_memory::{
    Access, Chunk, MappedMemory, PhysAddr, PhysicalMemory, ReadError, ReadPlan, SourceLost,
};

use crate::support::{Result, run};

/// The end of the log is unused.
const SPARE_LOG: u64 = 0x1_d000;

#[test]
fn no_process_is_invented() -> Result {
    let guest = Machine::new(Kernel::V6_12).boot()?;
    let memory = guest.memory()?;
    memory.prepare_marks(&["__log_buf"])?;
    let pid = guest.start_idle("childless")?;
    let children =
        |pid| -> Result<u64> { Ok(memory.task(pid)? + memory.offset("task_struct", "children")?) };
    a_list_that_is_spliced_onto_another(&guest, &memory, children(pid)?, children(1)?)?;
    a_walk_that_strays_into_a_ring(&guest, &memory, children(pid)?)?;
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
    assert_eq!(Vec::from_iter(check.rows().iter().map(|row| row["severity"].clone())), ["medium"]);
    Ok(())
}

/// The splice comes after the walk has left its head, so each link that it meets is matched.
fn a_walk_that_strays_into_a_ring(guest: &Guest, memory: &KernelMemory<'_>, head: u64) -> Result {
    let first = memory.symbol("__log_buf")? + SPARE_LOG;
    let [second, last] = [first + 16, first + 32];
    let links = [(first, second, last), (second, last, first), (last, first, second)];
    let ring = links.into_iter().flat_map(|(at, next, previous)| [(at, next), (at + 8, previous)]);
    let edit = memory.write(&Vec::from_iter(ring.chain([(head, first)])))?;

    let mut source = exoscope_sources::open(guest.name().as_ref())?.source;
    let kernel = attach(&source, Search::Quick)?;
    let late = |ram| Box::new(LateWrite { ram, new: last, old: Cell::new(Some(head)) }) as _;
    source.layouts = source.layouts.into_iter().map(late).collect();
    let census =
        kernel.look(&source, &mut ReadPlan::default(), |look| look.tasks()?.census())??;
    memory.undo(edit)?;
    assert!(matches!(census.damage[..], [(_, Damage::Ring(_))]), "{:?}", census.damage);
    Ok(())
}

/// A guest's RAM, in which the first word that is read as `new` still holds `old`.
struct LateWrite {
    ram: Box<dyn PhysicalMemory>,
    new: u64,
    old: Cell<Option<u64>>,
}

impl PhysicalMemory for LateWrite {
    fn ranges(&self) -> Vec<Range<PhysAddr>> {
        self.ram.ranges()
    }

    fn populated(&self, within: Range<PhysAddr>) -> Vec<Range<PhysAddr>> {
        self.ram.populated(within)
    }

    fn read(&self, at: PhysAddr, into: &mut [u8]) -> Result<(), ReadError> {
        self.ram.read(at, into)?;
        if *into == self.new.to_le_bytes()
            && let Some(old) = self.old.take()
        {
            into.copy_from_slice(&old.to_le_bytes());
        }
        Ok(())
    }

    fn access(&self) -> Access<'_> {
        Access::Mapped(self)
    }

    fn health(&self) -> Result<(), SourceLost> {
        self.ram.health()
    }
}

impl MappedMemory for LateWrite {
    fn chunk(&self, _: PhysAddr) -> Option<Chunk<'_>> {
        None
    }
}

/// For one look, a sound list of something else lies where the parent's children did. The task list
/// is torn too, so that the watcher turns to the other tables for new processes.
fn a_parent_whose_memory_is_reused(
    guest: &Guest,
    memory: &KernelMemory<'_>,
    head: u64,
    pid: u32,
) -> Result {
    let node = memory.symbol("__log_buf")? + SPARE_LOG;
    let link_back = memory.task(pid)? + memory.offset("task_struct", "tasks")? + 8;
    let mut watch = attached(guest)?;
    let mut events = Vec::new();
    let reuse = [(node, head), (node + 8, head), (head, node), (head + 8, node)];
    for words in [&[&reuse[..], &[(link_back, node)]].concat(), &reuse[..]] {
        let edit = memory.write(words)?;
        events.extend(watch.sweep()?);
        memory.undo(edit)?;
        events.extend(watch.sweep()?);
    }
    let is_invented =
        |event: &Event| matches!(event, Event::ProcessStart { process, .. } if process.pid == 0);
    assert!(!events.iter().any(is_invented), "{events:?}");

    // An invented process would be confirmed no later than this one.
    memory.hide_process(pid, &[PidTable])?;
    let found = next_findings(&mut watch)?;
    assert_eq!(found, [format!("process {pid} (childless) is hidden from the pid table")]);
    Ok(())
}

#[test]
fn no_hidden_process_is_taken_for_a_torn_look() -> Result {
    let guest = Machine::new(Kernel::V6_12).boot()?;
    let memory = guest.memory()?;
    let pid = guest.start_idle("victim")?;
    guest.start_idle("neighbour")?;
    let last = guest.start_idle("last")?;
    let sibling = memory.offset("task_struct", "sibling")?;
    let (node, link_back) = (memory.task(pid)? + sibling, memory.task(last)? + sibling + 8);
    let execs = memory.task(pid)? + memory.offset("task_struct", "self_exec_id")?;
    let mut watch = attached(&guest)?;
    watch.sweep()?;

    // Its only record is a child list that breaks further on.
    memory.hide_process(pid, &[TaskList, PidTable])?;
    let edit = memory.write(&[(link_back, link_back)])?;
    let check = run("check --json", guest.name());
    memory.undo(edit)?;
    assert!(check.stderr.contains("the child lists cannot be read to the end"), "{check:?}");
    assert_eq!(
        Vec::from_iter(check.rows().iter().filter_map(|row| row["pid"].as_u64())),
        [u64::from(pid)]
    );

    // A new program does not make it a stranger that one look could have invented.
    memory.write(&[(execs, memory.read(execs)? + 1)])?;
    watch.sweep()?;
    memory.write(&memory.unlink(node)?)?;
    let tables = "the task list, the pid table and the child lists";
    let found = next_findings(&mut watch)?;
    assert_eq!(found, [format!("process {pid} (victim) is hidden from {tables}")]);
    Ok(())
}

/// A watch that looks at everything in each sweep.
fn attached(guest: &Guest) -> Result<Watch> {
    let mut options = WatchOptions::default();
    options.interval = std::time::Duration::ZERO;
    let mut watch = Watch::open(guest.name(), &options)?;
    while !watch.sweep()?.iter().any(|event| matches!(event, Event::Attached { .. })) {}
    Ok(watch)
}

/// The summaries from the next sweep that has findings.
fn next_findings(watch: &mut Watch) -> Result<Vec<String>> {
    let summary = |event| match event {
        Event::Finding(finding) => Some(finding.summary),
        _ => None,
    };
    for _ in 0..1_000_000 {
        let found: Vec<String> = watch.sweep()?.into_iter().filter_map(summary).collect();
        if !found.is_empty() {
            return Ok(found);
        }
    }
    anyhow::bail!("the hidden process was never found")
}
