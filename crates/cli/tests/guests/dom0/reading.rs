//! The commands give on Xen what they give on QEMU.

use exoscope_lab::ModuleTable;
use exoscope_lab::ProcessTable::{PidTable, TaskList};
use serde_json::{Value, json};

use super::Stage;
use super::support::{LIGHT, Watching, run};
use crate::oracle::{assert_modules, assert_tasks};
use crate::support::Result;

/// The guest never makes this call, and this vector never fires.
pub const SWAPOFF: u64 = 168;
const BOUND_RANGE: u64 = 5;

pub fn guests_are_discovered(stages: &[Stage<'_>]) -> Result {
    let dom0 = stages[0].dom0;
    // An HVM guest's QEMU is no second guest.
    let rows = run(dom0, "vms --json").clean_rows();
    assert_eq!(rows.len(), stages.len(), "{rows:?}");
    for (row, Stage { domain, .. }) in rows.iter().zip(stages) {
        let uuid = domain.run("cat /sys/hypervisor/uuid")?;
        let fields = ["name", "target", "hypervisor", "id", "uuid", "readable", "kernel"];
        let (name, id, release) = (domain.name(), domain.id(), domain.run("uname -r")?);
        assert_eq!(
            json!(fields.map(|field| &row[field])),
            json!([name, format!("xen:{id}"), "xen", id.to_string(), uuid, true, release])
        );
        assert!(row["memory_bytes"].as_u64().unwrap().abs_diff(256 << 20) < 1 << 20, "{row}");
        for target in [name.into(), format!("xen:{id}"), uuid.to_uppercase()] {
            let info = run(dom0, &format!("info --json {target}")).clean_rows().remove(0);
            assert_eq!((&info["vm"], &info["uuid"]), (&row["name"], &row["uuid"]));
            let guest_type = domain.run("cat /sys/hypervisor/guest_type")?;
            assert!(
                info["source"].as_str().unwrap().ends_with(&format!(" {guest_type}")),
                "{info}"
            );
        }
    }
    let doctor = run(dom0, "doctor --json").clean_rows();
    assert_eq!((doctor.len(), &doctor[0]["subject"]), (1 + stages.len(), &json!("xen")));
    assert!(doctor.iter().all(|row| row["ok"] == true), "{doctor:?}");
    Ok(())
}

pub fn listings_equal_the_guests_own(Stage { dom0, domain, target, .. }: &mut Stage<'_>) -> Result {
    let threads = || Ok(run(dom0, &format!("ps --threads --json {target}")).clean_rows());
    assert_tasks(domain, true, threads)?;
    assert_modules(domain, &run(dom0, &format!("modules --json {target}")).clean_rows())?;
    // A command line is read through the process's own page tables.
    let tree = run(dom0, &format!("ps --tree {target}"));
    assert!(tree.stdout.contains("workload idle 3 a-very-long-process-name two words"), "{tree:?}");
    assert_eq!(run(dom0, &format!("check --json {LIGHT} {target}")).clean_rows(), [Value::Null; 0]);
    Ok(())
}

pub fn marks_are_found_and_cleared(Stage { dom0, domain, target, .. }: &mut Stage<'_>) -> Result {
    let memory = domain.memory()?;
    memory.prepare_marks(&["__x64_sys_getpid"])?;
    let mut watching = Watching::attached(dom0, target)?;
    let pid = domain.start_idle("victim")?;
    watching.sync(domain)?;
    let elsewhere = memory.symbol("__x64_sys_getpid")?;
    let edits = [
        memory.hide_process(pid, &[TaskList, PidTable])?,
        memory.hide_module("nls_utf8", &[ModuleTable::List])?,
        memory.redirect_syscall(SWAPOFF, elsewhere)?,
        memory.redirect_interrupt(BOUND_RANGE, elsewhere)?,
    ];
    domain.run(&format!("[ ! -e /proc/{pid} ]"))?;

    let cold = run(dom0, &format!("check --json {LIGHT} {target}"));
    assert_eq!((cold.status, cold.stderr.as_str()), (Some(1), ""), "{cold:?}");
    let cold = cold.rows();
    let subject = |row: &Value| json!([row["check"], row["name"], row["call"], row["vector"]]);
    let mut subjects: Vec<Value> = cold.iter().map(subject).collect();
    subjects.sort_by_key(Value::to_string);
    assert_eq!(
        subjects,
        [
            json!(["hidden-module", "nls_utf8", null, null]),
            json!(["hidden-process", "victim", null, null]),
            json!(["idt", null, null, BOUND_RANGE]),
            json!(["syscall-table", null, "swapoff", null]),
        ]
    );
    let assert_all = |watching: &mut Watching<'_>, kind| -> Result {
        for _ in &cold {
            let record = watching.next(kind)?;
            assert!(cold.iter().any(|row| row["id"] == record["id"]), "{record}");
        }
        Ok(())
    };
    assert_all(&mut watching, "finding")?;
    edits.into_iter().try_for_each(|edit| memory.undo(edit))?;
    assert_all(&mut watching, "cleared")?;
    watching.stop()?;
    assert_eq!(watching.of_kind("finding").len(), cold.len());
    Ok(())
}
