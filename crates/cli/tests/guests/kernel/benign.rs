//! What administrators and the kernel itself do, which is no finding.

use exoscope_lab::{Guest, Kernel, Machine, Ram};
use serde_json::{Value, json};

use super::hooks::{REMOVE_PATCH, has_fprobes, wait_for};
use super::{boot, watch};
use crate::support::{Result, Watching, has, on_each_kernel, run};

const TRACING: &str = "cd /sys/kernel/tracing";
/// Probes within functions are breakpoints, which the kernel then turns into jumps where it can.
const PROBES_ON: &str = "echo p:at_entry vfs_statfs >kprobe_events && echo r:at_exit vfs_fsync >>kprobe_events && \
    for offset in 5 6 7 8 9 10 11 12 13 14; do echo p:at_$offset do_truncate+$offset >>kprobe_events; done 2>/dev/null; \
    echo 1 >events/kprobes/enable";
const PROBES_OFF: &str = "echo 0 >events/kprobes/enable && echo >kprobe_events";
const PROGRAMS_ON: &str = "programs=$(/fixtures/bpf kprobe vfs_mknod && /fixtures/bpf fentry vfs_rmdir && \
    /fixtures/bpf event syscalls/sys_enter_getdents64 && /fixtures/bpf raw sched_process_exec && /fixtures/bpf seccomp all)";

/// Each leaves the guest as it was.
const CHURN: [&str; 8] = [
    "echo 0 >/sys/devices/system/cpu/cpu1/online && echo 1 >/sys/devices/system/cpu/cpu1/online",
    "for turn in 1 2 3; do rmmod dummy nls_cp850 && insmod /modules/nls_cp850.ko && insmod /modules/dummy.ko; done",
    "for value in 1 0 1 0; do echo $value >/proc/sys/kernel/sched_schedstats; done",
    "echo 3 >/proc/sys/vm/drop_caches && echo 1 >/proc/sys/vm/compact_memory",
    "unshare -mnpiufUr --mount-proc sh -c 'ip link set lo up; usleep 300000'",
    "insmod /fixtures/lab_hooks.ko && rmmod lab_hooks",
    "echo '|/bin/true %p' >/proc/sys/kernel/core_pattern && { sh -c 'kill -SEGV $$'; true; } 2>/dev/null",
    "su lab -c 'unshare -Ur usleep 300000' && su lab -c '/setuid/busybox su root -c \"usleep 300000\"'",
];

fn work(guest: &Guest, watching: &mut Watching, functions: &str) -> Result {
    guest.run("mkdir -p /etc /setuid && printf 'root::0:0::/:/bin/sh\\nlab::1000:1000::/:/bin/sh\\n' >/etc/passwd")?;
    guest.run("cp /bin/busybox /setuid && chmod 4755 /setuid/busybox")?;
    assert_eq!(guest.run("stat -c %u /proc/$(workload ambient)")?, "0");
    for line in [
        TRACING,
        &format!("echo '{functions}' >set_ftrace_filter && echo function >current_tracer"),
        PROBES_ON,
        "echo 1 >events/sched/sched_process_fork/enable && echo 1 >events/module/enable",
        PROGRAMS_ON,
        "insmod /fixtures/lab_patch.ko",
    ] {
        guest.run(line)?;
    }
    let mut hooks = vec![
        json!({"mechanism": "ftrace", "owner": "kernel"}),
        json!({"mechanism": "kprobe", "site": "vfs_statfs", "owner": "kernel"}),
        json!({"mechanism": "kprobe", "site": "vfs_fsync"}),
        json!({"mechanism": "tracepoint", "site": "sched_process_fork", "owner": "kernel"}),
        json!({"mechanism": "bpf", "site": "vfs_mknod", "handler": "lab_program"}),
        json!({"mechanism": "bpf", "site": "vfs_rmdir", "handler": "lab_program"}),
        json!({"mechanism": "bpf", "site": "sys_enter_getdents64", "handler": "lab_program"}),
        json!({"mechanism": "bpf", "site": "sched_process_exec", "handler": "lab_program"}),
        json!({"mechanism": "livepatch", "site": "__x64_sys_vhangup", "owner": "module lab_patch", "redirects": true}),
    ];
    if has_fprobes(guest.kernel()?)? {
        guest.run("programs=\"$programs $(/fixtures/bpf multi vfs_symlink)\"")?;
        hooks.push(json!({"mechanism": "bpf", "site": "vfs_symlink", "handler": "lab_program"}));
    }
    wait_for(watching, "hook-attach", &hooks)?;
    let listed = run("hooks --json", guest.name()).clean_rows();
    assert!(hooks.iter().all(|fields| listed.iter().any(|row| has(row, fields))), "{listed:#?}");
    assert_matches_its_file(guest)?;

    CHURN.iter().try_for_each(|line| guest.run(line).map(drop))?;
    for line in [
        "echo function_graph >current_tracer",
        "kill $programs",
        PROBES_OFF,
        "echo 0 >events/enable && echo nop >current_tracer",
        REMOVE_PATCH,
    ] {
        guest.run(line)?;
    }
    wait_for(watching, "hook-detach", &hooks)
}

fn assert_matches_its_file(guest: &Guest) -> Result {
    let words = format!("check --json --kernel {}", guest.kernel()?.vmlinuz.display());
    assert_eq!(run(&words, guest.name()).clean_rows(), [Value::Null; 0]);
    Ok(())
}

fn assert_silent(mut watching: Watching) -> Result {
    watching.stop()?;
    assert_eq!(watching.of_kind("finding"), [&Value::Null; 0]);
    Ok(())
}

on_each_kernel!(tracing_patching_and_hotplug_are_no_finding,
    quick: linux_7 V7;
    slow: linux_5_10 V5_10, linux_6_1 V6_1, linux_6_12 V6_12, linux_6_12_rt V6_12_RT);

/// The second CPU starts late, so that the kernel puts its lock prefixes back while it is watched.
fn tracing_patching_and_hotplug_are_no_finding(kernel: Kernel) -> Result {
    let mut machine =
        Machine { cpus: 2, isolation: true, kernel_arguments: "maxcpus=1", ..Machine::new(kernel) };
    if kernel == Kernel::V6_1 {
        (machine.ram, machine.qemu_arguments) =
            (Ram::Private, ["-cpu", "qemu64"].map(String::from).into());
    }
    let guest = boot(machine)?;
    assert_eq!(guest.run("grep -c smep /proc/cpuinfo; true")? == "0", kernel == Kernel::V6_1);
    let mut watching = watch(&guest, &[])?;
    guest.run("echo 1 >/sys/devices/system/cpu/cpu1/online")?;
    work(&guest, &mut watching, "vfs_* dummy_*")?;
    assert_silent(watching)
}

on_each_kernel!(
    #[ignore = "slow"]
    every_function_traced_in_a_storm_is_no_finding
);

fn every_function_traced_in_a_storm_is_no_finding(kernel: Kernel) -> Result {
    let guest = boot(Machine { cpus: 2, mib: 512, ..Machine::new(kernel) })?;
    let mut watching = watch(&guest, &[])?;
    work(&guest, &mut watching, "*")?;
    guest.run("echo 'vfs_*' >set_ftrace_filter; workload storm & true")?;
    for _ in 0..5 {
        for line in [PROBES_ON, PROGRAMS_ON, "echo function >current_tracer"]
            .iter()
            .chain(&CHURN)
            .chain(&["kill $programs", PROBES_OFF, "echo nop >current_tracer"])
        {
            guest.run(line)?;
        }
        assert_eq!(run("check --json", guest.name()).clean_rows(), [Value::Null; 0]);
    }
    assert_silent(watching)
}

/// Each has the boot rewrite calls and returns in another way, or make thunks among the modules.
fn mitigations_are_no_finding(
    kernel: Kernel,
    cpu: &str,
    arguments: &'static str,
    sign: &str,
) -> Result {
    let qemu_arguments = ["-cpu", cpu].map(String::from).into();
    let guest = boot(Machine {
        isolation: true,
        kernel_arguments: arguments,
        qemu_arguments,
        ..Machine::new(kernel)
    })?;
    let states = guest.run("cat /sys/devices/system/cpu/vulnerabilities/*")?;
    assert!(states.contains(sign), "{states}");
    guest.run(&format!("{TRACING} && {PROBES_ON} && {PROGRAMS_ON} && echo 'vfs_*' >set_ftrace_filter && echo function >current_tracer"))?;
    assert_matches_its_file(&guest)
}

#[test]
fn the_kernels_own_thunks_are_no_finding() -> Result {
    mitigations_are_no_finding(
        Kernel::V6_12,
        "Skylake-Server",
        "indirect_target_selection=force spectre_v2=retpoline",
        "Aligned branch/return thunks",
    )
}

#[test]
#[ignore = "slow"]
fn no_other_mitigation_is_a_finding() -> Result {
    for kernel in [Kernel::V6_1, Kernel::V7] {
        mitigations_are_no_finding(
            kernel,
            "Skylake-Server",
            "indirect_target_selection=force spectre_v2=retpoline",
            "Aligned branch/return thunks",
        )?;
    }
    for kernel in [Kernel::V6_12, Kernel::V7] {
        mitigations_are_no_finding(
            kernel,
            "Skylake-Server",
            "retbleed=stuff spectre_v2=retpoline",
            "Stuffing",
        )?;
    }
    for kernel in Kernel::ALL {
        mitigations_are_no_finding(
            kernel,
            "EPYC",
            "retbleed=unret spectre_v2=retpoline,lfence",
            "untrained return thunk",
        )?;
    }
    Ok(())
}
