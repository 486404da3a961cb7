//! Mappings do the guest no harm, and do not lie.

use serde_json::Value;

use super::Stage;
use super::reading::SWAPOFF;
use super::support::{Watching, run};
use crate::oracle::assert_tasks;
use crate::support::{Result, eventually};

const MIB: u64 = 1 << 20;
/// Attaching maps more than this. A busy host cannot show that, as the leases end before it looks.
const WHILE_ATTACHING: u64 = 4 * MIB;
/// What a `struct page` takes in each lab kernel.
const PAGE_STRUCT: u64 = 64;

pub fn a_minute_of_forks_sees_no_pause(stages: &[Stage<'_>]) -> Result {
    let dom0 = stages[0].dom0;
    let ids: Vec<u32> = stages.iter().map(|stage| stage.domain.id()).collect();
    // Attaching does pause, which shows that a trace would tell.
    let trace = dom0.trace()?;
    let mut watching = Watching::start(dom0, "")?;
    for _ in stages {
        watching.next("attached")?;
    }
    let pauses = trace.pauses()?;
    assert!(ids.iter().all(|id| pauses.contains(id)), "{pauses:?}");
    let mapped = |watching: &Watching<'_>| -> Result<u64> {
        let mappings = watching.mappings()?;
        assert!(mappings.iter().all(|(rights, _)| rights == "r--s"), "{mappings:?}");
        Ok(mappings.iter().map(|(_, size)| size).sum::<u64>() / stages.len() as u64)
    };
    let at_first = mapped(&watching)?;
    assert!((1..128 * MIB).contains(&at_first), "{at_first}");

    let trace = dom0.trace()?;
    let (_minute, end) = dom0.spawn("sleep 60")?;
    for Stage { domain, .. } in stages {
        // Pages that the watcher has mapped become page tables, over and over.
        domain.run("workload storm & sleep 4; kill $!; workload brief 20 0 >/dev/null")?;
        for _ in 0..3 {
            // It lives until it is seen, however long a sweep takes on a busy host.
            let pid = domain.start_idle("passing")?;
            let is_it = |row: &Value| row["pid"] == pid && row["vm"] == domain.name();
            watching.next_where("process-start", is_it)?;
            domain.run(&kill_all("passing", pid))?;
            watching.next_where("process-exit", is_it)?;
        }
    }
    // For the rest of it the guests idle, and their clocks stand still for seconds.
    end.until(|line| line == "@@exit 0")?;
    let pauses = trace.pauses()?;
    assert!(!ids.iter().any(|id| pauses.contains(id)), "{pauses:?}");
    // Leases end up to half a minute after the forks do, which may have taken the whole minute.
    eventually("what is no longer read is unmapped", || {
        Ok((mapped(&watching)? < WHILE_ATTACHING).then_some(()))
    })?;
    watching.job.signal("TERM")?;
    for _ in stages {
        watching.next("detached")?;
    }
    assert_eq!(watching.story().len(), 2 * stages.len(), "{:?}", watching.story());
    Ok(())
}

pub fn a_balloon_is_neither_held_up_nor_misread(stage: &mut Stage<'_>) -> Result {
    let Stage { dom0, domain, target, .. } = stage;
    let mut watching = Watching::attached(dom0, target)?;
    // These leave the watcher with mappings of pages that are free.
    let pid: u32 = domain.run("workload idle 40 doomed")?.parse()?;
    watching.next_where("process-start", |row| row["pid"] == pid)?;
    domain.run(&kill_all("doomed", pid))?;
    watching.next_where("process-exit", |row| row["pid"] == pid)?;
    let size = || -> Result<u64> {
        let listing = domain.xl("list")?;
        Ok(listing.lines().last().unwrap().split_whitespace().nth(2).unwrap().parse()?)
    };
    // An HVM guest's firmware keeps a part.
    let lacking = 256 - size()?;
    let resize = |mib: u64| -> Result {
        domain.xl(&format!("mem-set {mib}"))?;
        // Each question takes a while, so this fails only after minutes.
        let has_arrived = (0..300).any(|_| size().unwrap() == mib - lacking);
        assert!(has_arrived, "it stays at {} MiB", size()?);
        Ok(())
    };
    resize(176)?;

    // A page that was given back is absent.
    let memory = domain.memory()?;
    memory.look_up(&["init_task", "ballooned_pages", "vmemmap_base", "page_offset_base"])?;
    let variable = |name| memory.read(memory.symbol(name)?);
    let frame = (variable("ballooned_pages")? - variable("vmemmap_base")?) / PAGE_STRUCT;
    let victim = domain.start_idle("victim")?;
    watching.sync(domain)?;
    let credentials = memory.task(victim)? + memory.offset("task_struct", "real_cred")?;
    let edit = memory.write(&[(credentials, variable("page_offset_base")? + frame * 4096)])?;
    let rows = run(dom0, &format!("ps --json {target}")).clean_rows();
    memory.undo(edit)?;
    assert!(rows.iter().any(|row| row["pid"] == victim));
    assert!(rows.iter().all(|row| row["uid"].is_null() == (row["pid"] == victim)), "{rows:?}");

    resize(256)?;
    let last: u32 = domain.run("workload idle 40 reborn")?.parse()?;
    watching.next_where("process-start", |row| row["pid"] == last)?;
    let reborn =
        watching.of_kind("process-start").into_iter().filter(|row| row["name"] == "reborn");
    assert!(reborn.count() >= 40);
    domain.run(&kill_all("reborn", last))?;
    watching.next_where("process-exit", |row| row["pid"] == last)?;
    assert_tasks(domain, false, || Ok(run(dom0, &format!("ps --json {target}")).clean_rows()))?;
    watching.stop()?;
    assert_eq!(watching.story(), ["attached", "detached"]);
    Ok(())
}

/// The guest's process 1 reaps only while it waits for a command.
fn kill_all(name: &str, last: u32) -> String {
    format!("killall {name}; while [ -e /proc/{last} ]; do /bin/usleep 100000; done")
}

/// The watcher sleeps through the swap, and the domain's size gives it no hint.
pub fn a_page_that_is_swapped_unseen_is_found_again(stage: &mut Stage<'_>) -> Result {
    let Stage { dom0, domain, target, .. } = stage;
    let memory = domain.memory()?;
    memory.look_up(&["sys_call_table", "__x64_sys_getpid"])?;
    memory.add_spare_page()?;
    let mut watching = Watching::attached(dom0, target)?;
    watching.sync(domain)?;
    watching.job.signal("STOP")?;
    domain.xl("pause")?;
    memory.move_page(memory.symbol("sys_call_table")? + SWAPOFF * 8)?;
    domain.xl("unpause")?;
    let edit = memory.redirect_syscall(SWAPOFF, memory.symbol("__x64_sys_getpid")?)?;
    watching.job.signal("CONT")?;
    assert_eq!(watching.next("finding")?["call"], "swapoff");
    memory.undo(edit)
}
