//! Hooks that do nothing, with owners that are listed, hidden or unknown.

use exoscope_lab::{ModuleTable, Words};
use serde_json::{Value, json};

use super::stage::{Mark, Stage};
use crate::support::{Records, Result, has};

const OF_MODULE: [(&str, &str, &str); 4] = [
    ("ftrace", "__x64_sys_sysfs", "on_entry"),
    ("kprobe", "__x64_sys_ustat", "on_probe"),
    ("kprobe", "__x64_sys_mincore", "on_return"),
    ("tracepoint", "suspend_resume", "on_suspend"),
];

/// Waits until there has been a record of this kind with each of these sets of fields.
pub fn wait_for(records: &mut Records, kind: &str, wanted: &[Value]) -> Result {
    for fields in wanted {
        if !records.of_kind(kind).iter().any(|record| has(record, fields)) {
            records.next_where(kind, |record| has(record, fields))?;
        }
    }
    Ok(())
}

pub fn hide_owner(stage: &Stage<'_, impl Words>) -> Result<Vec<Mark>> {
    let edit = stage.memory.hide_module("lab_hooks", &[ModuleTable::List])?;
    let mut marks = vec![Mark::new(edit, json!({"check": "hidden-module", "name": "lab_hooks"}))];
    marks.extend(OF_MODULE.map(|(mechanism, site, handler)| {
        Mark::seen(json!({"check": "tracing-hook", "severity": "critical", "mechanism": mechanism, "site": site, "handler": handler, "owner": "module lab_hooks"}))
    }));
    let subjects = ["an IPv4 netfilter hook", "keyboard_notifier_list", "a binary format"];
    marks.extend(
        subjects
            .map(|subject| Mark::seen(json!({"check": "function-pointer", "subject": subject}))),
    );
    Ok(marks)
}

pub fn hidden_and_unknown_owners_are_found(stage: &mut Stage<'_, impl Words>) -> Result {
    stage.guest.run("insmod /fixtures/lab_hooks.ko")?;
    let program = stage.guest.run("/fixtures/bpf raw rtc_set_time")?;
    let mut hooks = OF_MODULE.map(|(mechanism, site, handler)| json!({"mechanism": mechanism, "site": site, "handler": handler, "owner": "module lab_hooks", "redirects": false})).to_vec();
    hooks.push(json!({"mechanism": "bpf", "site": "rtc_set_time", "handler": "lab_program"}));
    wait_for(stage.records, "hook-attach", &hooks)?;

    stage.memory.look_up(&["lab_entry_hook", "prog_idr"])?;
    let mut marks = hide_owner(stage)?;
    let programs =
        stage.member("prog_idr", "idr", "idr_rt")? + stage.memory.offset("xarray", "xa_head")?;
    marks.push(Mark::new(
        stage.memory.write(&[(programs, 0)])?,
        json!({"check": "tracing-hook", "mechanism": "bpf", "handler": "lab_program"}),
    ));
    stage.expect(marks)?;

    let edit = stage
        .memory
        .write(&[(stage.member("lab_entry_hook", "ftrace_ops", "func")?, 0xffff_ffff_fee0_0000)])?;
    stage.expect(vec![Mark::new(
        edit,
        json!({"check": "tracing-hook", "site": "__x64_sys_sysfs", "owner": "unknown"}),
    )])?;
    stage.guest.run(&format!("rmmod lab_hooks && kill {program}"))?;
    wait_for(stage.records, "hook-detach", &hooks)
}

/// The guest's programs all use `getdents64`.
pub fn redirections_are_found(stage: &mut Stage<'_, impl Words>) -> Result {
    stage.guest.run("insmod /fixtures/lab_hooks.ko function=__x64_sys_getdents redirects=1")?;
    stage.guest.run("insmod /fixtures/lab_patch.ko function=__x64_sys_tkill")?;
    let writer = stage.guest.run("echo $(/fixtures/bpf writer syscalls/sys_exit_getdents; /fixtures/bpf fmod security_settime64)")?;
    let marks = [("ftrace", "__x64_sys_getdents"), ("livepatch", "__x64_sys_tkill"), ("bpf", "sys_exit_getdents"), ("bpf", "security_settime64")]
        .map(|(mechanism, site)| Mark::seen(json!({"check": "tracing-hook", "severity": "high", "mechanism": mechanism, "site": site})));
    stage.expect_until(marks.into(), &format!("rmmod lab_hooks && kill {writer} && {REMOVE_PATCH}"))
}

pub const REMOVE_PATCH: &str = "(cd /sys/kernel/livepatch/lab_patch; \
    until [ $(cat transition) = 0 ]; do echo 1 >force; done; echo 0 >enabled; \
    while [ -e enabled ]; do echo 1 >force; usleep 20000; done; true) 2>/dev/null";
