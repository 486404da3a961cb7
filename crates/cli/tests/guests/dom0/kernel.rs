//! The checks of the kernel give on Xen what they give on QEMU.

use exoscope_lab::xen::GuestType;
use exoscope_lab::{MODULES, ModuleTable};
use serde_json::{Value, json};

use super::Stage;
use super::support::{Watching, run};
use crate::kernel::{code, data, hooks, machine, prepare, privileges, stage};
use crate::support::Result;

const SPIN: u64 = 1;

pub fn every_check_finds_nothing(Stage { dom0, target, .. }: &mut Stage<'_>) -> Result {
    assert_eq!(run(dom0, &format!("check --json {target}")).clean_rows(), [Value::Null; 0]);
    Ok(())
}

pub fn the_kernel_matches_its_file(Stage { dom0, target, config, .. }: &mut Stage<'_>) -> Result {
    let words = format!("check --json --kernel /boot/{}/vmlinux {target}", config.kernel.name);
    assert_eq!(run(dom0, &words).clean_rows(), [Value::Null; 0]);
    Ok(())
}

pub fn marks_are_found_with_no_pause(
    Stage { dom0, domain, target, config }: &mut Stage<'_>,
) -> Result {
    prepare(domain)?;
    domain.run("insmod /fixtures/lab_stall.ko")?;
    let check = |words: &str| run(dom0, &format!("check --json{words} {target}"));
    let file = format!("/boot/{}/vmlinux", config.kernel.name);
    let mut watching = Watching::with_every_check(dom0, target)?;
    watching.next("attached")?;
    let mut stage = stage::Stage::new(domain, domain.memory()?, &mut watching, &check, &file)?;
    let marks = [code::marks(&stage)?, data::marks(&stage)?, privileges::marks(&stage)?];
    stage.expect(marks.into_iter().flatten().collect())?;
    // The edit empties the whole tree, so no other module may be left.
    domain.run(&format!("rmmod {}", MODULES.join(" ")))?;
    let tables = [ModuleTable::List, ModuleTable::Sysfs, ModuleTable::AddressTree];
    let edit = stage.memory.hide_module("lab_stall", &tables)?;
    stage.expect(vec![stage::Mark::new(
        edit,
        json!({"check": "hidden-module", "name": "lab_stall"}),
    )])?;
    hooks::hidden_and_unknown_owners_are_found(&mut stage)?;
    hooks::redirections_are_found(&mut stage)?;
    // Only Xen may write a PV guest's page tables.
    if config.guest_type != GuestType::Pv {
        machine::pages_are_found(&mut stage)?;
    }

    let mode = stage.memory.symbol("lab_stall_mode")?;
    let edit = stage.memory.write(&[(mode, SPIN)])?;
    let hang = stage.records.next("finding")?;
    stage.memory.undo(edit)?;
    assert_eq!(
        (&hang["check"], &stage.records.next("cleared")?["id"]),
        (&"guest-hang".into(), &hang["id"])
    );
    domain.run("rmmod lab_stall")?;

    let trace = dom0.trace()?;
    domain.run("echo /tmp/absent >/proc/sys/kernel/modprobe")?;
    stage.records.next("finding")?;
    domain.run("echo /sbin/modprobe >/proc/sys/kernel/modprobe")?;
    stage.records.next("cleared")?;
    assert!(!trace.pauses()?.contains(&domain.id()));
    stage.assert_clean();
    watching.stop()
}

/// A PV guest cannot write its control registers.
pub fn registers_are_checked_on_request(
    Stage { dom0, domain, target, .. }: &mut Stage<'_>,
) -> Result {
    let check = |_: &str| run(dom0, &format!("check --json --only cpu-state {target}"));
    let mut unasked = Watching::attached(dom0, &format!("--only cpu-state {target}"))?;
    let mut asked = Watching::attached(dom0, &format!("--only cpu-state --registers {target}"))?;
    machine::registers_are_found(
        &mut stage::Stage::new(domain, domain.memory()?, &mut asked, &check, "")?,
        true,
    )?;
    asked.stop()?;
    unasked.stop()?;
    assert_eq!(unasked.of_kind("finding").len(), 0);
    Ok(())
}
