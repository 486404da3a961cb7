use exoscope_lab::ProcessTable::{ChildList, PidTable, TaskList};
use exoscope_lab::{Edit, Guest, Kernel, KernelMemory, Machine, ModuleTable, Ram};
use serde_json::{Value, json};

use crate::oracle::populate;
use crate::support::{Result, Watching, on_each_kernel, run};

/// The guest never makes this call, and this vector never fires.
const SWAPOFF: u64 = 168;
const BOUND_RANGE: u64 = 5;

on_each_kernel!(each_mark_is_found_and_cleared,
    quick: linux_6_1 V6_1;
    slow: linux_5_10 V5_10, linux_6_12 V6_12, linux_6_12_rt V6_12_RT, linux_7 V7);

struct Scene<'a> {
    guest: &'a Guest,
    memory: KernelMemory<'a>,
    watching: Watching,
}

fn each_mark_is_found_and_cleared(kernel: Kernel) -> Result {
    let ram = if kernel == Kernel::V6_1 { Ram::Private } else { Ram::File };
    let guest = Machine { ram, ..Machine::new(kernel) }.boot()?;
    populate(&guest)?;
    let memory = guest.memory()?;
    memory.prepare_marks(&[
        "irq_entries_start",
        "__x64_sys_getpid",
        "__x64_sys_swapoff",
        "__x64_sys_ni_syscall",
        "asm_exc_overflow",
    ])?;
    let mut scene = Scene { guest: &guest, memory, watching: crate::kernel::watch(&guest, &[])? };
    scene.hidden_processes()?;
    scene.hidden_modules()?;
    scene.redirected_system_calls()?;
    scene.redirected_interrupts()?;

    assert_eq!(run("check", guest.name()).status, Some(0));
    scene.watching.stop()?;
    let count = |kind| scene.watching.of_kind(kind).len();
    assert_eq!([count("finding"), count("cleared"), count("module-unload")], [16, 16, 4]);
    assert!(!guest.events()?.contains(&"STOP".into()));
    Ok(())
}

impl Scene<'_> {
    /// Expects one finding with these fields, from the watch and from a cold check, and undoes it.
    #[track_caller]
    fn expect(&mut self, edit: Edit, fields: Value) -> Result {
        let cold = run(
            "check --json --only hidden-process,hidden-module,syscall-table,idt",
            self.guest.name(),
        );
        assert_eq!(
            (cold.status, cold.rows().len(), cold.stderr.as_str()),
            (Some(1), 1, ""),
            "{fields} {cold:?}"
        );
        let cold = cold.rows().remove(0);
        assert_eq!(self.expect_from_watch(edit, &fields)?["id"], cold["id"]);
        assert_has(&cold, &fields);
        Ok(())
    }

    fn expect_from_watch(&mut self, edit: Edit, fields: &Value) -> Result<Value> {
        let finding = self.watching.next("finding")?;
        assert_has(&finding, fields);
        assert_has(
            &finding,
            &json!({"vm": self.guest.name(), "severity": "critical", "technique": "T1014"}),
        );
        self.memory.undo(edit)?;
        assert_eq!(self.watching.next("cleared")?["id"], finding["id"]);
        Ok(finding)
    }

    fn hidden_processes(&mut self) -> Result {
        // The lab undoes an edit word by word, so the victim's neighbours must not change.
        let pid = self.guest.start_idle("victim")?;
        self.watching.sync(self.guest)?;
        let address = format!("{:#x}", self.memory.task(pid)?);
        let fields = |missing| json!({"check": "hidden-process", "pid": pid, "name": "victim", "address": address, "missing_from": missing});
        for (tables, missing) in [
            (&[TaskList][..], "the task list"),
            (&[ChildList], "the child lists"),
            (&[PidTable], "the pid table"),
            (&[TaskList, PidTable], "the task list and the pid table"),
        ] {
            let edit = self.memory.hide_process(pid, tables)?;
            let in_guests_ps = self.guest.tasks()?.iter().any(|task| task.name == "victim");
            assert_eq!(in_guests_ps, !tables.contains(&PidTable));
            let ours = run("ps --json", self.guest.name());
            assert!(ours.rows().iter().any(|row| row["pid"] == pid));
            assert!(ours.stderr.contains(&format!("process {pid} is missing")), "{ours:?}");
            self.expect(edit, fields(missing))?;
        }
        // Only a watcher that saw it before knows of a process that is in no table.
        let edit = self.memory.hide_process(pid, &[TaskList, PidTable, ChildList])?;
        self.expect_from_watch(edit, &fields("the task list, the pid table and the child lists"))?;
        assert!(self.watching.of_kind("process-exit").iter().all(|record| record["pid"] != pid));
        Ok(())
    }

    fn hidden_modules(&mut self) -> Result {
        let fields = |missing| json!({"check": "hidden-module", "name": "nls_utf8", "missing_from": missing});
        let edit = self.memory.hide_module("nls_utf8", &[ModuleTable::List])?;
        assert!(!self.guest.run("cat /proc/modules")?.contains("nls_utf8"));
        assert!(run("modules", self.guest.name()).stdout.contains("nls_utf8"));
        self.expect(edit, fields("the module list"))?;
        self.expect(self.memory.hide_module("nls_utf8", &[ModuleTable::Sysfs])?, fields("sysfs"))?;
        let edit = self.memory.hide_module("nls_utf8", &[ModuleTable::List, ModuleTable::Sysfs])?;
        self.expect(edit, fields("the module list and sysfs"))?;

        // One that is in no table is found by its memory.
        self.guest.run("rmmod dummy nls_cp850 nls_cp852")?;
        let edit = self.memory.hide_module(
            "nls_utf8",
            &[ModuleTable::List, ModuleTable::Sysfs, ModuleTable::AddressTree],
        )?;
        self.expect(edit, fields("the module list, sysfs and the module address tree"))?;

        // `/proc/modules` leaves out a module whose state is MODULE_STATE_UNFORMED.
        let state = self.memory.module("nls_utf8")? + self.memory.offset("module", "state")?;
        let edit = self.memory.write(&[(state, self.memory.read(state)? | 3)])?;
        assert!(!self.guest.run("cat /proc/modules")?.contains("nls_utf8"));
        self.expect(edit, fields("the module list"))
    }

    fn redirected_system_calls(&mut self) -> Result {
        let module = u64::from_str_radix(&self.guest.modules()?[0].address[2..], 16)?;
        for (target, name) in [
            (self.memory.symbol("__x64_sys_getpid")?, "__x64_sys_getpid"),
            (self.memory.symbol("__x64_sys_swapoff")? + 5, "__x64_sys_swapoff+0x5"),
            (module + 16, "module nls_utf8+0x10"),
        ] {
            let fields = json!({
                "check": "syscall-table", "number": SWAPOFF, "call": "swapoff", "expected": "__x64_sys_swapoff",
                "target": format!("{target:#x}"), "target_name": name,
            });
            self.expect(self.memory.redirect_syscall(SWAPOFF, target)?, fields)?;
        }
        Ok(())
    }

    fn redirected_interrupts(&mut self) -> Result {
        let first_stub = self.memory.symbol("irq_entries_start")?;
        for (vector, target, name) in [
            (BOUND_RANGE, self.memory.symbol("asm_exc_overflow")?, "asm_exc_overflow"),
            (
                BOUND_RANGE,
                0xffff_ffff_fee0_0000,
                "memory that neither the kernel nor a module owns",
            ),
            (0xa0, first_stub + 16, "irq_entries_start+0x10"),
        ] {
            let fields = json!({"check": "idt", "vector": vector, "target": format!("{target:#x}"), "target_name": name});
            self.expect(self.memory.redirect_interrupt(vector, target)?, fields)?;
        }
        Ok(())
    }
}

#[track_caller]
fn assert_has(record: &Value, fields: &Value) {
    for (name, value) in fields.as_object().unwrap() {
        assert_eq!(&record[name], value, "{name} of {record}");
    }
}

#[test]
fn an_image_that_was_tampered_with_before_is_found_out() -> Result {
    let guest = Machine::new(Kernel::V6_12).boot()?;
    populate(&guest)?;
    let memory = guest.memory()?;
    memory.prepare_marks(&["__x64_sys_ni_syscall"])?;
    memory.hide_process(guest.start_idle("victim")?, &[PidTable, ChildList])?;
    memory.hide_module("dummy", &[ModuleTable::List])?;
    memory.redirect_syscall(SWAPOFF, memory.symbol("__x64_sys_ni_syscall")?)?;
    memory.redirect_interrupt(BOUND_RANGE, 0)?;
    let image = guest.dump_elf()?;

    let table = run("check", &image);
    assert_eq!(table.status, Some(1));
    for check in ["hidden-process", "hidden-module", "syscall-table", "idt"] {
        assert_eq!(table.stdout.matches(&format!("{check} (critical)")).count(), 1, "{table:?}");
    }
    for finding in run("check --json", &image).rows() {
        assert_has(&finding, &json!({"kind": "finding", "vm": image}));
        assert!(finding["time"].as_str().unwrap().parse::<jiff::Timestamp>().is_ok());
        assert!(
            finding
                .as_object()
                .unwrap()
                .values()
                .all(|value| value.is_string() || value.is_number())
        );
    }
    let mut watching = Watching::attached(&image)?;
    (0..4).try_for_each(|_| watching.next("finding").map(drop))?;
    watching.stop()
}
