use exoscope_lab::{Guest, Kernel, Machine, Monitor, ProcessTable, Ram};
use rustix::process::Signal;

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
