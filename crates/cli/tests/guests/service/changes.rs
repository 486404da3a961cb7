//! All that can happen to a guest's machine while it is watched.

use std::cell::RefCell;
use std::process::Command;

use exoscope_lab::{Guest, Kernel, LOAD_DRIVERS, Machine, ProcessTable, Ram, Shell};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use super::{Served, eventually, named};
use crate::host::alone;
use crate::support::{Result, perform, run};

/// Plugs memory in, and has the guest keep new tasks there.
pub fn follow_into_new_memory(
    served: &mut Served,
    guest: &Shell,
    plug: impl Fn() -> Result,
) -> Result {
    served.forget();
    let total = || guest.run("grep MemTotal /proc/meminfo");
    let before = total()?;
    guest.run("echo online_kernel >/sys/devices/system/memory/auto_online_blocks")?;
    plug()?;
    eventually("more memory", || Ok((total()? != before).then_some(())))?;
    // The kernel takes from its highest zone first, and that is all new.
    guest.run("workload idle 60 above")?;
    served.follow(guest, "last")?;
    let starts =
        served.of_kind("process-start").into_iter().filter(|record| record["name"] == "above");
    assert!(starts.count() >= 60);
    let base = guest.run("awk '/System RAM/ { last = $1 } END { print last }' /proc/iomem")?;
    assert!(base.starts_with("1") && base.find('-') == Some(9), "the new memory is at {base}");
    assert!(
        served.seen.iter().all(|record| record["kind"].as_str().unwrap().starts_with("process-")
            || record["kind"] == "warning"),
        "{:?}",
        served.seen
    );
    Ok(())
}

/// Shows that the checks see this very guest, and that they found nothing before.
fn catches(served: &mut Served, guest: &Guest) -> Result {
    let pid = served.follow(guest, "hidden")?;
    served.follow(guest, "spacer")?;
    assert_eq!(
        served.of_kind("finding").len() + served.of_kind("uncovered").len(),
        0,
        "{:#?}",
        served.seen
    );
    let memory = guest.memory()?;
    let mark = memory.hide_process(pid, &[ProcessTable::TaskList])?;
    let finding = served.expect(json!({"kind": "finding", "pid": pid}))?;
    memory.undo(mark)?;
    served.expect(json!({"kind": "cleared", "id": finding["id"]}))?;
    served.forget();
    Ok(())
}

fn follows_every_change(ram: Ram) -> Result {
    let served = RefCell::new(Served::start("budget = '50%'")?);
    let (kernel, disk) = (Kernel::V6_12, served.borrow().path("disk"));
    assert!(
        Command::new("qemu-img")
            .args(["create", "-qf", "qcow2"])
            .arg(&disk)
            .arg("1M")
            .status()?
            .success()
    );
    let arguments = format!(
        "-device virtio-balloon-pci -m slots=2,maxmem=2G -drive if=none,file={}",
        disk.display()
    );
    let machine = named(
        "web",
        Machine {
            ram,
            files: vec![kernel.drivers()?, kernel.files()?.vmlinuz],
            qemu_arguments: arguments.split(' ').map(Into::into).collect(),
            ..Machine::new(kernel)
        },
    );
    let guest = machine.boot()?;
    let after = |kinds: &[&str], change: &dyn Fn() -> Result| {
        change()?;
        let served = &mut served.borrow_mut();
        kinds.iter().try_for_each(|kind| served.next(kind).map(drop))?;
        catches(served, &guest)
    };
    perform(&[
        ("start", &|| after(&["attached"], &|| Ok(()))),
        ("pause", &|| {
            guest.qmp("stop", json!({}))?;
            served.borrow_mut().next("paused")?;
            after(&["resumed"], &|| guest.qmp("cont", json!({})).map(drop))
        }),
        ("balloon", &|| {
            guest.run(LOAD_DRIVERS)?;
            for mib in [200_u64, 384] {
                guest.qmp("balloon", json!({"value": mib << 20}))?;
                eventually("the balloon", || {
                    Ok((guest.qmp("query-balloon", json!({}))?["actual"] == mib << 20)
                        .then_some(()))
                })?;
                after(&[], &|| Ok(()))?;
            }
            Ok(())
        }),
        ("snapshot", &|| {
            assert_eq!(guest.hmp("savevm then")?, "");
            after(&[], &|| Ok(()))?;
            after(&["rebooted", "attached"], &|| guest.hmp("loadvm then").map(drop))
        }),
        ("reboot", &|| after(&["rebooted", "attached"], &|| guest.reboot())),
        ("kexec", &|| after(&["rebooted", "attached"], &|| guest.kexec())),
        ("a stuck worker", &|| {
            let worker = Pid::from_raw(served.borrow().workers()?[0].pid).unwrap();
            after(&[], &|| Ok(()))?;
            kill_process(worker, Signal::STOP)?;
            let served = &mut served.borrow_mut();
            assert!(served.next("uncovered")?["reason"].as_str().unwrap().contains("stuck"));
            served.next("attached")?;
            served.forget();
            Ok(())
        }),
    ])?;

    let served = &mut served.borrow_mut();
    let place = format!("unix:{}", served.path("migration").display());
    let mut heir = machine.clone();
    heir.qemu_arguments.extend(["-incoming".into(), place.clone()]);
    let heir = heir.start()?;
    heir.events()?;
    guest.qmp("migrate", json!({"uri": place}))?;
    eventually("the migration", || {
        Ok((guest.qmp("query-migrate", json!({}))?["status"] == "completed").then_some(()))
    })?;
    drop(guest);
    served.expect(json!({"kind": "detached"}))?;
    served.expect(json!({"kind": "attached"}))?;
    catches(served, &heir)?;

    // A kernel that can no longer be found must not be lost when its memory is opened anew.
    let memory = heir.memory()?;
    let tokens = memory.symbol("kallsyms_token_index")?;
    let damage =
        memory.write(&Vec::from_iter((0..64).map(|word| (tokens + 8 * word, u64::MAX))))?;
    let finding = served.expect(json!({"kind": "finding", "check": "kernel-rodata"}))?;
    follow_into_new_memory(served, &heir, || {
        let kind = if ram == Ram::Private { "memory-backend-ram" } else { "memory-backend-memfd" };
        heir.qmp("object-add", json!({"qom-type": kind, "id": "more", "size": 256 << 20}))?;
        heir.qmp("device_add", json!({"driver": "pc-dimm", "memdev": "more"})).map(drop)
    })?;
    run("ps", "web").assert_error("no readable kallsyms");
    memory.undo(damage)?;
    served.expect(json!({"kind": "cleared", "id": finding["id"]}))?;
    catches(served, &heir)
}

#[test]
#[ignore = "slow"]
fn every_change_is_followed_in_private_ram() -> Result {
    alone(|| follows_every_change(Ram::Private))
}

#[test]
#[ignore = "slow"]
fn every_change_is_followed_in_shared_ram() -> Result {
    alone(|| follows_every_change(Ram::Memfd))
}
