use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use exoscope_lab::{Guest, Kernel, Machine, Monitor, ProcessTable, Ram};
use rustix::process::Signal;
use serde_json::json;

use crate::oracle::assert_tasks;
use crate::support::{Result, Watching, on_each_kernel, qmp, run};

/// Two orderly reboots, and between them a reset of which the kernel knows nothing.
fn follow_three_reboots(guest: &Guest, targets: &[String]) -> Result {
    let mut watches = targets.iter().map(Watching::attached).collect::<Result<Vec<_>>>()?;
    let mut handles = targets.iter().map(exoscope::Guest::open).collect::<Result<Vec<_>, _>>()?;
    for (number, restart) in [Guest::reboot, Guest::reset, Guest::reboot].into_iter().enumerate() {
        restart(guest)?;
        for watching in &mut watches {
            watching.next("rebooted")?;
            watching.next("attached")?;
            watching.sync(guest)?;
        }
        let name = format!("boot-{number}");
        guest.start_idle(&name)?;
        for (target, handle) in targets.iter().zip(&mut handles) {
            assert_tasks(guest, false, || Ok(run("ps --json", target).clean_rows()))?;
            assert!(handle.process_names()?.rows.iter().any(|process| process.name() == *name));
        }
    }
    for watching in &mut watches {
        watching.stop()?;
        let counts = ["attached", "rebooted", "finding"].map(|kind| watching.of_kind(kind).len());
        assert_eq!(counts, [4, 3, 0]);
    }
    Ok(())
}

fn are_followed_live_and_from_the_ram_file(kernel: Kernel) -> Result {
    let guest = Machine { mib: 1024, ..Machine::new(kernel) }.boot()?;
    follow_three_reboots(&guest, &[qmp(&guest), guest.ram_file().display().to_string()])
}

on_each_kernel!(
    #[ignore = "slow"]
    are_followed_live_and_from_the_ram_file
);

#[test]
fn three_are_followed_live_and_from_the_ram_file() -> Result {
    are_followed_live_and_from_the_ram_file(Kernel::V6_12)
}

#[test]
#[ignore = "slow"]
fn three_are_followed_with_no_monitor_when_each_kernel_lands_on_the_last() -> Result {
    let guest = Machine {
        ram: Ram::Private,
        monitor: Monitor::None,
        kernel_arguments: "nokaslr",
        ..Machine::new(Kernel::V7)
    }
    .boot()?;
    follow_three_reboots(&guest, &[guest.name().to_owned()])
}

#[test]
fn one_that_the_watcher_slept_through_is_noticed_and_clears_its_findings() -> Result {
    let guest = Machine { kernel_arguments: "nokaslr", ..Machine::new(Kernel::V6_12) }.boot()?;
    let mut watching = Watching::attached(guest.ram_file())?;
    guest.memory()?.hide_process(guest.start_idle("victim")?, &[ProcessTable::PidTable])?;
    let finding = watching.next("finding")?;
    watching.signal(Signal::STOP)?;
    guest.reset()?;
    watching.signal(Signal::CONT)?;
    watching.next("rebooted")?;
    assert_eq!(watching.next("cleared")?["id"], finding["id"]);
    watching.next("attached")?;
    watching.sync(&guest)
}

#[test]
fn a_kernel_that_the_next_boot_overwrites_gives_no_finding() -> Result {
    let guest = Machine { monitor: Monitor::None, ..Machine::new(Kernel::V6_12) }.boot()?;
    // What the next boot does to the last one's IDT, on a machine that stands in its firmware.
    let memory = guest.memory()?;
    let idt = memory.physical(memory.symbol("idt_table")?)?;
    // With a task on its CPU, the dead kernel looks hung while the next one is unpacked.
    guest.run("(while :; do :; done) & true")?;
    guest.qmp("stop", json!({}))?;
    guest.qmp("system_reset", json!({}))?;
    memory.write_physical(idt, &[0xff; 4096])?;
    for target in [guest.name().into(), guest.ram_file()] {
        let check = run("check --json", target);
        check.assert_error("may not be clean");
        assert!(check.stdout.is_empty() && check.stderr.contains("256 unconfirmed"), "{check:?}");
    }
    assert!(run("ps", guest.name()).stderr.contains("clock stands still"));

    let mut watching = Watching::attached(guest.name())?;
    guest.qmp("cont", json!({}))?;
    let name = guest.name().to_owned();
    let booted = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !booted.load(Ordering::Relaxed) {
                let check = run("check", &name);
                assert_ne!(check.status, Some(1), "{check:?}");
            }
        });
        let outcome = guest.wait_for_shell();
        booted.store(true, Ordering::Relaxed);
        outcome
    })?;
    watching.next("rebooted")?;
    watching.next("attached")?;
    let findings = watching.of_kind("finding");
    assert!(findings.is_empty(), "{findings:?}");
    Ok(())
}
