use std::fs::File;
use std::process::{Command, Stdio};

use exoscope_lab::{Kernel, Lines, Machine, Monitor, Ram};
use rustix::process::Signal;
use serde_json::json;

use crate::support::{PROGRAM, Result, Watching, qmp};

#[test]
fn processes_and_modules_are_reported_as_they_come_and_go() -> Result {
    let guest = Machine { ram: Ram::Private, ..Machine::new(Kernel::V6_12) }.boot()?;
    let mut watching = Watching::attached(qmp(&guest))?;
    assert_eq!(watching.seen[0]["kernel"], guest.run("uname -r")?);

    // Brief processes are promised only once the first sweep is over.
    watching.sync(&guest)?;
    let pids = guest.run("workload brief 20 100")?;
    watching.sync(&guest)?;
    for pid in pids.lines().map(|pid| pid.parse::<u32>().unwrap()) {
        let records: Vec<_> = watching.seen.iter().filter(|record| record["pid"] == pid).collect();
        let told: Vec<_> = records
            .iter()
            .map(|record| json!([record["kind"], record["name"], record["cmdline"]]))
            .collect();
        assert_eq!(
            told,
            ["process-start", "process-exit"].map(|kind| json!([
                kind,
                "brief",
                "workload brief 20 100"
            ]))
        );
    }

    let pid: u32 =
        guest.run("mkfifo /go; sh -c 'read x </go; exec sleep 77' & echo $!")?.parse()?;
    watching
        .next_where("process-start", |record| record["pid"] == pid && record["name"] == "sh")?;
    guest.run("echo >/go")?;
    let exec = watching.next_where("process-start", |record| record["pid"] == pid)?;
    assert_eq!(
        json!([exec["name"], exec["cmdline"], exec["exec"]]),
        json!(["sleep", "sleep 77", true])
    );

    guest.run("insmod /modules/dummy.ko")?;
    assert_eq!(watching.next("module-load")?["name"], "dummy");
    guest.run("rmmod dummy")?;
    assert_eq!(watching.next("module-unload")?["name"], "dummy");
    watching.stop()?;
    assert!(!guest.events()?.contains(&"STOP".into()));
    Ok(())
}

#[test]
fn a_pid_that_is_reused_between_two_sweeps_is_a_new_process() -> Result {
    let guest = Machine::new(Kernel::V6_12).boot()?;
    let mut watching = Watching::attached(guest.name())?;
    watching.sync(&guest)?;
    let pids = guest.run("workload reuse 10 100")?;
    let pid: u32 = pids.lines().next().unwrap().parse()?;
    let uses = pids.lines().filter(|other| *other == pid.to_string()).count();
    assert!(uses > 1, "{pids}");
    watching.sync(&guest)?;
    let kinds: Vec<_> = watching
        .seen
        .iter()
        .filter(|record| record["pid"] == pid && record["name"] == "brief")
        .map(|record| &record["kind"])
        .collect();
    assert_eq!(kinds, ["process-start", "process-exit"].repeat(uses));
    Ok(())
}

#[test]
fn a_guest_is_followed_from_before_its_boot_through_a_pause_to_its_end() -> Result {
    let mut guest =
        Machine { qemu_arguments: vec!["-S".into()], ..Machine::new(Kernel::V6_12) }.start()?;
    let mut watches = [
        Watching::start(&[], qmp(&guest))?,
        Watching::start(&["--boot-timeout", "5m"], guest.ram_file())?,
    ];
    watches[0].next("paused")?;
    for watching in &watches {
        watching.stderr.until(|line| line.contains("waiting for the guest to boot"))?;
    }
    guest.qmp("cont", json!({}))?;
    guest.wait_for_shell()?;
    for watching in &mut watches {
        watching.next("attached")?;
        watching.sync(&guest)?;
    }

    guest.qmp("stop", json!({}))?;
    for (watching, reason) in watches.iter_mut().zip(["hypervisor", "clock"]) {
        assert!(watching.next("paused")?["reason"].as_str().unwrap().contains(reason));
    }
    guest.qmp("cont", json!({}))?;
    watches.iter_mut().try_for_each(|watching| watching.next("resumed").map(drop))?;

    guest.kill()?;
    for watching in &mut watches {
        assert_eq!(watching.next("detached")?["reason"], "QEMU has exited");
        assert_eq!(watching.end()?, (Some(0), Vec::new()));
        assert_eq!([watching.of_kind("attached").len(), watching.of_kind("finding").len()], [1, 0]);
    }
    Ok(())
}

#[test]
fn qemu_dying_in_the_middle_of_a_read_ends_in_detached() -> Result {
    let mut guest =
        Machine { ram: Ram::Private, monitor: Monitor::None, ..Machine::new(Kernel::V6_12) }
            .boot()?;
    let mut handle = exoscope::Guest::open(guest.name())?;
    let mut watching = Watching::start(&["--interval", "0"], guest.name())?;
    watching.next("attached")?;
    guest.kill()?;
    assert_eq!(watching.end()?, (Some(0), Vec::new()));
    assert_eq!(watching.seen.last().unwrap()["reason"], "QEMU has exited");
    assert_eq!([watching.of_kind("rebooted").len(), watching.of_kind("finding").len()], [0, 0]);
    assert_eq!(handle.processes().unwrap_err().kind(), exoscope::ErrorKind::Gone);
    Ok(())
}

#[test]
fn a_file_that_shrinks_or_a_pipe_that_closes_ends_the_watch_without_a_signal() -> Result {
    let guest = Machine::new(Kernel::V6_12).boot()?;
    let mut piped = Command::new(PROGRAM)
        .args(["watch", guest.name()])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    drop(piped.stdout.take());
    assert_eq!(Lines::new(piped.stderr.take().unwrap()).rest()?, [""; 0]);
    assert_eq!(piped.wait()?.code(), Some(0));

    let mut terminated = Watching::attached(guest.name())?;
    terminated.signal(Signal::TERM)?;
    assert_eq!(terminated.end()?.0, Some(0));

    let image = guest.dump_raw(384)?;
    let mut watching = Watching::start(&["--interval", "0"], &image)?;
    watching.next("attached")?;
    File::options().write(true).open(&image)?.set_len(4096)?;
    assert_eq!(watching.end()?, (Some(0), Vec::new()));
    assert_eq!(watching.seen.len(), 2, "{:?}", watching.seen);
    assert!(watching.seen[1]["reason"].as_str().unwrap().contains("shrank"));
    Ok(())
}
