//! Guests that hang or panic, and those that only rest.

use exoscope_lab::{Kernel, Machine, Monitor};
use serde_json::{Value, json};

use super::{boot, watch};
use crate::support::{Result, Watching, has, on_each_kernel, run};

const SPIN: u64 = 1;
const HALT: u64 = 2;

fn assert_only(rows: &[Value], fields: &Value) {
    assert!(rows.len() == 1 && has(&rows[0], fields), "{rows:#?}");
}

#[test]
fn a_hang_and_a_panic_are_found_but_no_pause() -> Result {
    a_hang_and_a_panic_are_found(Kernel::V6_12)
}

on_each_kernel!(
    #[ignore = "slow"]
    a_hang_and_a_panic_are_found
);

fn a_hang_and_a_panic_are_found(kernel: Kernel) -> Result {
    let guest = boot(Machine { cpus: 2, ..Machine::new(kernel) })?;
    guest.run("insmod /fixtures/lab_stall.ko; while :; do :; done & true")?;
    let (memory, mut watching) = (guest.memory()?, watch(&guest, &[])?);
    let check = || run("check --json --only guest-hang,guest-panic", guest.name());
    let mode = memory.symbol("lab_stall_mode")?;

    guest.qmp("stop", json!({}))?;
    watching.next("paused")?;
    assert_eq!(check().clean_rows(), [Value::Null; 0]);
    guest.qmp("cont", json!({}))?;
    watching.next("resumed")?;
    guest.run("kill $!")?;
    assert_eq!(watching.of_kind("finding"), [&Value::Null; 0]);

    let edit = memory.write(&[(mode, SPIN)])?;
    let hang = watching.next("finding")?;
    assert!(hang["evidence"].as_str().unwrap().contains("a vCPU has run for"), "{hang}");
    assert_only(&check().rows(), &json!({"check": "guest-hang", "id": hang["id"]}));
    memory.undo(edit)?;
    assert_eq!(watching.next("cleared")?["id"], hang["id"]);

    memory.write(&[(mode, HALT)])?;
    let hang = watching.next("finding")?;
    assert!(
        hang["check"] == "guest-hang" && hang["evidence"].as_str().unwrap().contains("halted"),
        "{hang}"
    );

    guest.reset()?;
    watching.next("attached")?;
    guest.send("echo c >/proc/sysrq-trigger")?;
    let panic = json!({"check": "guest-panic", "message": "sysrq triggered crash"});
    assert_only(&[watching.next("finding")?], &panic);
    assert_only(&check().rows(), &panic);
    assert_only(&run("check --json", guest.dump_elf()?).rows(), &panic);
    watching.stop()?;
    assert_eq!(watching.of_kind("finding").len(), 3);
    Ok(())
}

#[test]
#[ignore = "slow"]
fn with_no_monitor_only_a_watcher_tells_a_hang_from_a_reset() -> Result {
    let guest = boot(Machine { monitor: Monitor::None, ..Machine::new(Kernel::V6_12) })?;
    guest.run("insmod /fixtures/lab_stall.ko; while :; do :; done & true")?;
    let (memory, mut watching) = (guest.memory()?, Watching::attached(guest.name())?);
    watching.sync(&guest)?;
    let edit = memory.write(&[(memory.symbol("lab_stall_mode")?, SPIN)])?;
    assert_eq!(watching.next("finding")?["check"], "guest-hang");
    let check = run("check --only guest-hang", guest.name());
    check.assert_error("may not be clean");
    assert!(check.stderr.contains("a hang cannot be told from a reboot"), "{check:?}");
    memory.undo(edit)?;
    watching.next("cleared")?;

    guest.reset()?;
    watching.next("attached")?;
    watching.stop()?;
    assert_eq!(watching.of_kind("finding").len(), 1);
    Ok(())
}
