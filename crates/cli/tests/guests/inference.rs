//! Each kernel's BTF is spoilt in its memory, and what is then inferred is compared with it.

use exoscope_lab::{Guest, Kernel, Machine, ModuleTable, ProcessTable};
use serde_json::{Value, json};

use crate::architectures::table_checks;
use crate::oracle::{assert_modules, assert_tasks, populate};
use crate::support::{Outcome, Result, eventually, on_each_kernel, run};

on_each_kernel!(what_is_inferred_equals_the_btf,
    quick: linux_7 V7;
    slow: linux_5_10 V5_10, linux_6_1 V6_1, linux_6_12 V6_12, linux_6_12_rt V6_12_RT,
        arm64_6_12 ARM64_6_12, arm64_16k ARM64_16K, arm64_64k ARM64_64K);

pub fn withhold_btf(guest: &Guest) -> Result {
    let memory = guest.memory()?;
    memory.write_bytes(memory.symbol("__start_BTF")?, &[0; 8]).map(drop)
}

#[track_caller]
fn rows(outcome: &Outcome) -> Vec<Value> {
    let mut warnings = outcome.warnings();
    // The kernel with pages of 64 KiB has none. Of the others, the test asks for it by name.
    warnings.retain(|warning| !warning.contains("the module address tree is left out"));
    assert!(matches!(warnings[..], [one] if one.contains("BTF is not used")), "{warnings:?}");
    outcome.rows()
}

fn what_is_inferred_equals_the_btf(kernel: Kernel) -> Result {
    let guest = Machine::new(kernel).boot()?;
    populate(&guest)?;
    withhold_btf(&guest)?;
    assert_tasks(&guest, true, || Ok(rows(&run("ps --threads --json", guest.name()))))?;
    assert_modules(&guest, &rows(&run("modules --json", guest.name())))?;

    let (info, memory) = (run("info --json", guest.name()).rows().remove(0), guest.memory()?);
    assert_eq!(info["types_from"], "inference");
    let mut compared = 0;
    for origin in info["origins"].as_array().unwrap() {
        if let [structure, member] =
            origin["fact"].as_str().unwrap().split('.').collect::<Vec<_>>()[..]
        {
            // This one is an address.
            if structure == "timekeeper" {
                continue;
            }
            let offset = memory.offset(structure, member);
            let offset =
                offset.or_else(|_| anyhow::Ok(guest.kernel()?.bit(structure, member)? / 8))?;
            assert_eq!(origin["value"], format!("{offset:#x}"), "{origin}");
            compared += 1;
        }
    }
    assert!(compared > 35, "{info}");
    assert_eq!(info["origins"].to_string().contains("mod_tree_root"), kernel != Kernel::ARM64_64K);

    let check =
        || run(&format!("check --json --only {}", table_checks(kernel.architecture)), guest.name());
    assert_eq!(rows(&check()), [Value::Null; 0]);
    memory.prepare_marks(&[])?;
    let pid = guest.start_idle("victim")?;
    memory.hide_process(pid, &[ProcessTable::TaskList])?;
    memory.hide_module("dummy", &[ModuleTable::List])?;
    let found = Vec::from_iter(rows(&check()).iter().map(|row| json!([row["check"], row["name"]])));
    assert_eq!(found, [json!(["hidden-process", "victim"]), json!(["hidden-module", "dummy"])]);

    // Any user can do this.
    let odd = r"(printf '\303\251' >/proc/self/comm; read -r _ </tmp/never) &";
    guest.run(&format!("mkfifo /tmp/never; for _ in $(seq 50); do {odd} done"))?;
    let tasks = eventually("fifty odd names", || {
        let tasks = run("ps --json", guest.name()).rows();
        Ok((tasks.iter().filter(|task| task["name"] == "é").count() == 50).then_some(tasks))
    })?;
    survives_seeded_damage(&guest, &tasks)
}

/// The answer may be partial or an error, but never a crash.
fn survives_seeded_damage(guest: &Guest, tasks: &[Value]) -> Result {
    let (memory, mut random) = (guest.memory()?, fastrand::Rng::with_seed(1));
    let address =
        |task: &Value| u64::from_str_radix(&task["address"].as_str().unwrap()[2..], 16).unwrap();
    let places = Vec::from_iter(
        [memory.symbol("init_task")?].into_iter().chain(tasks[..7].iter().map(address)),
    );
    let first_member = memory.offset("task_struct", "tasks")?;
    guest.qmp("stop", json!({}))?;
    for _ in 0..12 {
        let word = |_| {
            let mut place =
                || places[random.usize(..places.len())] + first_member + 8 * random.u64(..128);
            let (at, other) = (place(), place());
            (at, [0, other, u64::MAX, random.u64(..)][random.usize(..4)])
        };
        memory.write(&Vec::from_iter((0..8).map(word)))?;
        let outcome = run("ps --json", guest.name());
        assert!(
            matches!(outcome.status, Some(0 | 2)) && !outcome.stderr.contains("panicked"),
            "{outcome:?}"
        );
    }
    Ok(())
}

/// Root can do the first two with `sysctl`.
#[test]
#[ignore = "slow"]
fn what_spoils_the_search_for_data_is_never_called_clean() -> Result {
    let guest = Machine { debug_info: true, ..Machine::new(Kernel::BARE) }.boot()?;
    populate(&guest)?;
    let status =
        || run("check --only helper-path,hidden-module,syscall-table", guest.name()).status;
    guest.run("hostname '#1'")?;
    assert_eq!(status(), Some(0));
    assert_eq!(run("info --json", guest.name()).rows()[0]["kernel"], guest.run("uname -r")?);
    guest.run("printf /x >/proc/sys/kernel/modprobe")?;
    assert_eq!(status(), Some(2));
    guest.run("printf /sbin/modprobe >/proc/sys/kernel/modprobe")?;

    let memory = guest.memory()?;
    let (table, modules) = (memory.symbol("sys_call_table")?, memory.symbol("modules")?);
    guest.qmp("stop", json!({}))?;
    let copy = (0..64).map(|slot| Ok((table + 0x8000 + 8 * slot, memory.read(table + 8 * slot)?)));
    let decoy = memory.write(&copy.collect::<Result<Vec<_>>>()?)?;
    assert_eq!(status(), Some(2));
    memory.undo(decoy)?;
    assert_eq!(status(), Some(0));
    memory.write(&[(memory.read(modules)? + 8, 0)])?;
    assert_ne!(status(), Some(0));
    Ok(())
}
