//! Breakpoints through the GDB stub of stock QEMU.

use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::thread;

use exoscope_lab::{Guest, Kernel, Machine, Monitor, QemuBuild, Ram};
use serde_json::json;

use super::refusals::refuse;
use super::{calls, hiding, refusals, survival};
use crate::bed::{Bed, Place};
use crate::support::{Result, on_each_kernel, perform, qmp};

const METHODS: [&str; 2] = ["--method skip", "--method repair"];

fn machine(kernel: Kernel) -> Machine {
    Machine { cpus: 2, isolation: true, ..Machine::new(kernel) }
}

/// Its hits cost a fraction of QEMU 7.2's, which translates all code afresh after each.
fn on_newest_qemu() -> Machine {
    Machine { build: QemuBuild::Newest, ..machine(Kernel::V6_1) }
}

fn bed(guest: &Guest) -> Bed<'_> {
    Bed { guest, host: Place::Qemu(guest), target: qmp(guest) }
}

#[test]
fn calls_are_seen_once_and_no_end_leaves_a_trap() -> Result {
    let guest = machine(Kernel::V6_12).boot()?;
    let bed = &bed(&guest);
    perform(&[
        ("arguments", &|| calls::arguments_are_decoded(bed)),
        ("once by skip", &|| calls::each_is_seen_once(bed, "skip", "", 100)),
        ("exact", &|| calls::brief_lives_are_all_reported(bed, 5)),
        ("process", &|| {
            hiding::a_process_reads_patches_and_debugs_its_code(bed, "--method repair", true)
        }),
        ("refusals", &|| refusals::bad_sites_and_a_second_tracer(bed)),
        ("ends", &|| survival::every_end_leaves_no_trap(bed, &METHODS, 1)),
    ])
}

on_each_kernel!(
    #[ignore = "slow"]
    calls_are_traced
);

fn calls_are_traced(kernel: Kernel) -> Result {
    perform_all(&machine(kernel))
}

#[test]
#[ignore = "slow"]
fn calls_are_traced_on_the_newest_qemu() -> Result {
    perform_all(&on_newest_qemu())
}

fn perform_all(machine: &Machine) -> Result {
    let guest = machine.boot()?;
    let bed = &bed(&guest);
    perform(&[
        ("arguments", &|| calls::arguments_are_decoded(bed)),
        ("table", &|| calls::a_table_is_safe_for_a_terminal(bed)),
        ("functions", &|| calls::functions_have_their_types_and_filters_hold(bed)),
        ("once by skip", &|| calls::each_is_seen_once(bed, "skip", "", 200)),
        ("once by repair", &|| calls::each_is_seen_once(bed, "repair", "--results", 50)),
        ("exact", &|| calls::brief_lives_are_all_reported(bed, 20)),
        ("module", &|| calls::a_modules_function_is_traced_until_it_goes(bed)),
        ("process", &|| hiding::a_process_reads_patches_and_debugs_its_code(bed, "", true)),
        ("patches", &|| hiding::the_kernel_patches_itself(bed, "")),
        ("refusals", &|| refusals::bad_sites_and_a_second_tracer(bed)),
        ("library", &|| {
            survival::the_library_removes_a_hook_on_drop_and_on_a_panic(bed, &["skip", "repair"], 2)
        }),
        ("ends", &|| survival::every_end_leaves_no_trap(bed, &METHODS, 2)),
        ("two kills", &|| survival::the_next_start_removes_what_two_kills_leave(bed, "")),
        ("pause", &|| a_pause_of_anothers_is_kept(bed, &guest)),
    ])
}

#[test]
#[ignore = "slow"]
fn ten_thousand_calls_are_each_seen_once() -> Result {
    let guest = on_newest_qemu().boot()?;
    let bed = &bed(&guest);
    ["skip", "repair"]
        .into_iter()
        .try_for_each(|method| calls::each_is_seen_once(bed, method, "", 10_000))
}

#[test]
#[ignore = "slow"]
fn a_hundred_ends_of_each_kind_leave_no_trap() -> Result {
    let guest = machine(Kernel::V6_1).boot()?;
    let bed = &bed(&guest);
    survival::every_end_leaves_no_trap(bed, &METHODS, 100)?;
    survival::the_library_removes_a_hook_on_drop_and_on_a_panic(bed, &["skip", "repair"], 100)
}

#[test]
#[ignore = "slow"]
fn a_slow_reader_does_not_stall_the_guest() -> Result {
    calls::a_slow_reader_loses_calls_and_is_told(&bed(&on_newest_qemu().boot()?))
}

/// What KVM can leave: an `int3` that is in the record, and that QEMU does not know.
fn an_int3_in_the_record_is_no_finding_and_is_removed(bed: &Bed<'_>, guest: &Guest) -> Result {
    let (memory, at) = (guest.memory()?, bed.symbol("__x64_sys_swapoff")?);
    let original = memory.read_unaligned(at)? as u8;
    let physical = guest.hmp(&format!("gva2gpa {at:#x}"))?;
    let physical = u64::from_str_radix(physical.trim_start_matches("gpa: 0x"), 16)?;
    memory.write_bytes(at, &[0xcc; 5])?;
    let edit = memory.write_bytes(at + 1, &[0x1f, 0x44, 0, 0])?;
    let lock = bed.shell("ls $EXOSCOPE_RUN_DIR/*.lock")?;
    let record = json!({"version": 1, "patches": {physical.to_string(): original}});
    std::fs::write(lock.replace(".lock", ".json"), record.to_string())?;
    let check =
        || bed.run("exoscope --json check $GUEST --only kernel-text").map(|outcome| outcome.status);
    assert_eq!(check()?, Some(0));
    memory.undo(edit)?;
    assert_eq!(check()?, Some(1));
    memory.write_bytes(at + 1, &[0x1f, 0x44, 0, 0])?;
    assert_eq!(bed.run("exoscope trace $GUEST --clean-up")?.status, Some(0));
    assert_eq!((memory.read_unaligned(at)? as u8, check()?), (original, Some(0)));
    Ok(())
}

fn a_pause_of_anothers_is_kept(bed: &Bed<'_>, guest: &Guest) -> Result {
    let status = || guest.qmp("query-status", json!({})).map(|status| status["status"].clone());
    let mut trace = bed.attach("trace --syscall getpriority")?;
    // Another user has another folder of records.
    let other = format!("env EXOSCOPE_RUN_DIR={}/other", guest.folder().display());
    bed.run(&format!("{other} exoscope trace $GUEST --syscall sync"))?
        .assert_error("another exoscope");
    guest.run("calls count 2")?;
    for _ in 0..2 {
        guest.qmp("stop", json!({}))?;
        trace.next("paused")?;
        assert_eq!(status()?, "paused");
        guest.qmp("cont", json!({}))?;
        guest.run("calls count 2")?;
        trace.next("resumed")?;
    }
    guest.qmp("stop", json!({}))?;
    trace.stop()?;
    assert_eq!((status()?, trace.of_kind("call").len()), (json!("paused"), 6));
    guest.qmp("cont", json!({}))?;
    guest.run("calls count 8")?;
    guest.qmp("stop", json!({}))?;
    assert_eq!(bed.run("exoscope trace $GUEST --syscall sync --duration 0")?.status, Some(0));
    assert_eq!(status()?, "paused");
    guest.qmp("cont", json!({}))?;
    guest.run("calls count 2").map(drop)
}

/// Passes a connection on, but refuses a fifth hardware breakpoint as KVM does.
fn with_four_registers(listener: &UnixListener, stub: &Path) -> Result {
    let (mut client, mut stub) = (listener.accept()?.0, UnixStream::connect(stub)?);
    let (mut replies, mut to_client) = (stub.try_clone()?, client.try_clone()?);
    thread::spawn(move || std::io::copy(&mut replies, &mut to_client));
    let (mut bytes, mut used) = ([0; 4096], 0);
    loop {
        let len = client.read(&mut bytes)?;
        match String::from_utf8_lossy(&bytes[..len]) {
            _ if len == 0 => return Ok(stub.shutdown(std::net::Shutdown::Both)?),
            text if text.contains("$Z1") && used == 4 => client.write_all(b"+$E22#a9")?,
            text => {
                used += text.matches("$Z1").count();
                stub.write_all(&bytes[..len])?;
            }
        }
    }
}

/// As under libvirt: no monitor, private RAM, and a stub on the command line.
#[test]
#[ignore = "slow"]
fn a_stub_of_the_users_own_is_found_and_shared() -> Result {
    let folder = tempfile::tempdir()?;
    let socket = folder.path().join("gdb");
    let qemu_arguments =
        vec!["-gdb".into(), format!("unix:{},server=on,wait=off", socket.display())];
    let machine = Machine { cpus: 2, qemu_arguments, ..Machine::new(Kernel::V6_1) };
    let guest = Machine { monitor: Monitor::None, ram: Ram::Private, ..machine }.boot()?;
    let bed = &Bed { target: guest.name().into(), ..bed(&guest) };
    calls::arguments_are_decoded(bed)?;
    calls::each_is_seen_once(bed, "skip", &format!("--gdb {}", socket.display()), 100)?;
    survival::every_end_leaves_no_trap(bed, &METHODS, 6)?;
    survival::the_next_start_removes_what_two_kills_leave(bed, "")?;
    an_int3_in_the_record_is_no_finding_and_is_removed(bed, &guest)?;
    refuse(bed, "--syscall sync --method emulation", &["needs Xen"])?;
    refuse(bed, "--syscall sync --gdb /no/such", &["cannot connect to the Unix socket /no/such"])?;

    // QEMU accepts our abandoned connection once the debugger has left.
    let mut debugger = UnixStream::connect(&socket)?;
    refuse(bed, "--syscall sync", &["a debugger holds it"])?;
    debugger.write_all(b"$D;1#b0")?;
    drop(debugger);
    guest.run("calls count 4")?;
    calls::each_is_seen_once(bed, "skip", "", 10)?;

    let limited = folder.path().join("limited");
    let listener = UnixListener::bind(&limited)?;
    thread::spawn(move || while with_four_registers(&listener, &socket).is_ok() {});
    let options = format!("--gdb {} --syscall chdir mkdir getpriority", limited.display());
    refuse(bed, &format!("{options} --hiding hardware"), &["no hardware breakpoint is left"])?;
    let mut trace = bed.attach(&format!("trace {options}"))?;
    assert_eq!(trace.records[0]["hiding"], "off");
    trace.lines.until(|line| line.contains("the guest can read its breakpoints"))?;
    guest.run("calls count 4")?;
    trace.stop()?;
    assert_eq!(trace.of_kind("call").len(), 4);
    Ok(())
}

#[test]
#[ignore = "slow"]
fn reboots_are_followed_and_a_migration_ends_the_trace() -> Result {
    let mut guest = machine(Kernel::V6_1).boot()?;
    {
        let bed = &bed(&guest);
        let mut trace = bed.attach("trace --syscall getpriority")?;
        for restart in [Guest::reboot, Guest::reset] {
            restart(&guest)?;
            trace.next("rebooted")?;
            trace.next("attached")?;
            guest.run("calls count 4")?;
        }
        let file = guest.folder().join("migrated");
        guest.qmp("migrate-set-parameters", json!({"max-bandwidth": 1 << 20}))?;
        guest.qmp("migrate", json!({"uri": format!("exec:cat >{}", file.display())}))?;
        guest.run("sleep 1; calls count 4")?;
        assert_eq!((trace.wait()?, trace.of_kind("call").len()), (2, 8));
        assert!(trace.warnings.concat().contains("it is being migrated"), "{:?}", trace.warnings);
        refuse(bed, "--syscall sync", &["it is being migrated"])?;
        guest.qmp("migrate_cancel", json!({}))?;
        guest.run("sleep 1; calls count 4")?;

        // With no hit, the first that we hear is the last stop. The guest must stay stopped here.
        let mut trace = bed.attach("trace --syscall getpriority")?;
        guest.qmp("migrate-set-parameters", json!({"max-bandwidth": 1 << 30}))?;
        guest.qmp("migrate", json!({"uri": "exec:cat >/dev/null"}))?;
        assert_eq!(trace.wait()?, 2);
        assert_eq!(guest.qmp("query-status", json!({}))?["status"], "postmigrate");
        guest.qmp("cont", json!({}))?;
        guest.run("calls count 4")?;

        let mut trace = bed.attach("trace --syscall getpriority")?;
        bed.shell(&format!("kill {}", guest.pid()))?;
        assert_eq!(
            (trace.next("detached")?["reason"].clone(), trace.wait()?),
            (json!("QEMU has exited"), 0)
        );
    }
    guest.kill()
}
