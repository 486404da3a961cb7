//! Hooks that do nothing, with owners that are listed, hidden or unknown.

use anyhow::Context;
use exoscope_lab::{KernelFiles, ModuleTable, Shell, Words};
use serde_json::{Value, json};

use super::stage::{Mark, Stage};
use crate::support::{Records, Result, has};

/// Debian builds them in from Linux 6.12.
pub fn has_fprobes(kernel: &KernelFiles) -> Result<bool> {
    let release = kernel.release()?;
    Ok(!["5.10.", "6.1."].iter().any(|old| release.starts_with(old)))
}

/// The mechanism, site and handler of each hook of `lab_hooks`.
fn of_module(stage: &Stage<'_, impl Words>) -> Result<Vec<[&'static str; 3]>> {
    let mut hooks = vec![
        ["ftrace", "__x64_sys_sysfs", "on_entry"],
        ["kprobe", "__x64_sys_ustat", "on_probe"],
        ["kprobe", "__x64_sys_mincore", "on_return"],
        ["tracepoint", "suspend_resume", "on_suspend"],
    ];
    if has_fprobes(stage.memory.kernel())? {
        hooks.push(["ftrace", "__x64_sys_acct", "on_fprobe"]);
    }
    Ok(hooks)
}

/// Waits until there has been a record of this kind with each of these sets of fields.
pub fn wait_for(records: &mut Records, kind: &str, wanted: &[Value]) -> Result {
    for fields in wanted {
        if !records.of_kind(kind).iter().any(|record| has(record, fields)) {
            let outcome = records.next_where(kind, |record| has(record, fields));
            outcome.with_context(|| format!("no {fields} among {:?}", records.of_kind(kind)))?;
        }
    }
    Ok(())
}

pub fn hide_owner(stage: &Stage<'_, impl Words>) -> Result<Vec<Mark>> {
    let edit = stage.memory.hide_module("lab_hooks", &[ModuleTable::List])?;
    let mut marks = vec![Mark::new(edit, json!({"check": "hidden-module", "name": "lab_hooks"}))];
    marks.extend(of_module(stage)?.into_iter().map(|[mechanism, site, handler]| {
        Mark::seen(json!({"check": "tracing-hook", "severity": "critical", "mechanism": mechanism, "site": site, "handler": handler, "owner": "module lab_hooks"}))
    }));
    let subjects = [
        "an IPv4 netfilter hook",
        "a device's netfilter hook",
        "keyboard_notifier_list",
        "a binary format",
    ];
    marks.extend(
        subjects
            .map(|subject| Mark::seen(json!({"check": "function-pointer", "subject": subject}))),
    );
    Ok(marks)
}

pub fn hidden_and_unknown_owners_are_found(stage: &mut Stage<'_, impl Words>) -> Result {
    stage.guest.run("insmod /fixtures/lab_hooks.ko")?;
    let program = stage.guest.run("/fixtures/bpf raw rtc_set_time")?;
    let mut hooks = of_module(stage)?.into_iter().map(|[mechanism, site, handler]| json!({"mechanism": mechanism, "site": site, "handler": handler, "owner": "module lab_hooks", "redirects": false})).collect::<Vec<_>>();
    hooks.push(json!({"mechanism": "bpf", "site": "rtc_set_time", "handler": "lab_program"}));
    wait_for(stage.records, "hook-attach", &hooks)?;

    stage.memory.look_up(&["lab_entry_hook", "prog_idr"])?;
    let mut marks = hide_owner(stage)?;
    marks.push(Mark::new(
        stage.memory.write(&[(table_of_programs(stage)?, 0)])?,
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

fn table_of_programs(stage: &Stage<'_, impl Words>) -> Result<u64> {
    Ok(stage.member("prog_idr", "idr", "idr_rt")? + stage.memory.offset("xarray", "xa_head")?)
}

/// Debian's kernels let no program override a result, so this sets only the flag that one would have.
fn mark_as_overriding(stage: &Stage<'_, impl Words>, site: &str) -> Result<Mark> {
    let memory = &stage.memory;
    let attached = stage.records.of_kind("hook-attach");
    let owner = attached.iter().find(|hook| hook["site"] == site).unwrap()["owner"].as_str();
    let id: u64 = owner.unwrap().split(' ').nth(2).unwrap().parse()?;
    assert!(id < 64, "the table has more than one node");
    let node = memory.read(table_of_programs(stage)?)? & !3;
    let program = memory.read(node + memory.offset("xa_node", "slots")? + 8 * id)?;
    let flag = 1 << memory.kernel().bit("bpf_prog", "kprobe_override")?;
    Ok(Mark::new(
        memory.write(&[(program, memory.read(program)? | flag)])?,
        json!({"check": "tracing-hook", "severity": "high", "mechanism": "bpf", "site": site}),
    ))
}

fn redirection(mechanism: &str, site: &str) -> Mark {
    Mark::seen(
        json!({"check": "tracing-hook", "severity": "high", "mechanism": mechanism, "site": site}),
    )
}

/// With the pids that hold them.
pub fn redirecting_programs(guest: &Shell) -> Result<(String, Vec<Mark>)> {
    let pids = guest.run("echo $(/fixtures/bpf writer syscalls/sys_exit_getdents; /fixtures/bpf tail syscalls/sys_enter_getdents; /fixtures/bpf fmod security_settime64)")?;
    let sites = ["sys_exit_getdents", "sys_enter_getdents", "security_settime64"];
    Ok((pids, sites.map(|site| redirection("bpf", site)).into()))
}

/// The guest's programs all use `getdents64`.
pub fn redirections_are_found(stage: &mut Stage<'_, impl Words>) -> Result {
    let prober = stage.guest.run("/fixtures/bpf kprobe __x64_sys_getsid")?;
    wait_for(
        stage.records,
        "hook-attach",
        &[json!({"site": "__x64_sys_getsid", "redirects": false})],
    )?;
    let overriding = mark_as_overriding(stage, "__x64_sys_getsid")?;
    stage.guest.run("insmod /fixtures/lab_hooks.ko function=__x64_sys_getdents redirects=1")?;
    stage.guest.run("insmod /fixtures/lab_patch.ko function=__x64_sys_tkill")?;
    let (writer, mut marks) = redirecting_programs(stage.guest)?;
    marks.extend([
        redirection("ftrace", "__x64_sys_getdents"),
        redirection("livepatch", "__x64_sys_tkill"),
        overriding,
    ]);
    stage.expect_until(
        marks,
        &format!("rmmod lab_hooks && kill {prober} {writer} && {REMOVE_PATCH}"),
    )
}

pub const REMOVE_PATCH: &str = "(cd /sys/kernel/livepatch/lab_patch; \
    until [ $(cat transition) = 0 ]; do echo 1 >force; done; echo 0 >enabled; \
    while [ -e enabled ]; do echo 1 >force; usleep 20000; done; true) 2>/dev/null";
