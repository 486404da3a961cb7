//! A guard on stock QEMU, with a virtual disk.

use std::fs;

use exoscope_lab::{Guest, Kernel, Machine, QemuBuild, Ram, make_ext4};
use serde_json::json;
use tempfile::TempDir;

use super::{REFUSED, cache, engines, uses};
use crate::bed::{Bed, Place};
use crate::support::{Result, on_each_kernel, perform, qmp};

const DISK: &str = "/dev/vda";

fn boot(machine: Machine) -> Result<(Guest, TempDir)> {
    let folder = tempfile::tempdir()?;
    let image = folder.path().join("disk");
    make_ext4(&image, 16)?;
    let drive = format!("if=virtio,id=disk,format=raw,file={}", image.display());
    let files = vec![machine.kernel.unwrap().drivers()?];
    let guest = Machine { cpus: 2, files, qemu_arguments: vec!["-drive".into(), drive], ..machine }
        .boot()?;
    bed(&guest).furnish(DISK)?;
    Ok((guest, folder))
}

fn bed(guest: &Guest) -> Bed<'_> {
    Bed { guest, host: Place::Qemu(guest), target: qmp(guest) }
}

/// QEMU 7.2 translates all code afresh after each hit, which would make these scenes take minutes.
fn on_newest_qemu(kernel: Kernel) -> Machine {
    Machine { build: QemuBuild::Newest, ..Machine::new(kernel) }
}

on_each_kernel!(files_are_guarded, quick: linux_6_12 V6_12; slow: linux_5_10 V5_10, linux_6_1 V6_1, linux_6_12_rt V6_12_RT, linux_7 V7);

fn files_are_guarded(kernel: Kernel) -> Result {
    perform_all(on_newest_qemu(kernel))
}

/// With QEMU 7.2, interrupts also come at the worst places on a held thread's way back.
#[test]
#[ignore = "slow"]
fn files_are_guarded_on_the_installed_qemu_with_private_ram() -> Result {
    perform_all(Machine { ram: Ram::Private, isolation: true, ..Machine::new(Kernel::V6_1) })
}

/// Linux 5.10 lets nobody pin a file's page.
const NO_PINS: Kernel = Kernel::V5_10;

fn perform_all(machine: Machine) -> Result {
    let has_pins = machine.kernel != Some(NO_PINS);
    let (guest, _disk) = boot(machine)?;
    let bed = &bed(&guest);
    if has_pins {
        perform(&[("stale pin", &|| cache::nor_does_a_write_to_a_pinned_page(bed))])?;
    }
    perform(&[
        ("code", &|| uses::marked_code_is_refused_and_clean_code_runs(bed)),
        ("report", &|| uses::without_deny_it_only_reports(bed)),
        ("opens", &|| uses::every_way_to_open_meets_the_true_content(bed, "")),
        ("qcow2", &|| go_on_in_qcow2(&guest)),
        ("paused opens", &|| uses::every_way_to_open_meets_the_true_content(bed, "--hold guest")),
        ("cold code", &|| uses::cold_code_is_read_under_the_lock_of_a_mapping(bed)),
        ("overlay", &|| uses::an_overlay_shows_the_layer_that_counts(bed)),
        ("encrypted", &|| uses::an_encrypted_disk_is_read_like_any_other(bed)),
        ("fat", &|| uses::another_file_system_is_asked_to_read_ahead(bed)),
        ("filters", &|| uses::filters_spare_opens_but_no_code(bed)),
        ("crowd", &|| uses::two_hundred_threads_get_their_own_verdicts(bed)),
        ("stale code", &|| cache::no_change_leaves_a_stale_verdict(bed, "", "map")),
        ("stale opens", &|| cache::no_change_leaves_a_stale_verdict(bed, "--every-open", "open")),
        ("stale disk", &|| cache::nor_does_a_change_to_its_disk(bed, DISK)),
        ("one hit", &|| cache::a_known_file_costs_one_hit_and_known_content_no_scan(bed)),
        ("kill", &|| uses::the_guest_outlives_a_kill_with_a_thread_held(bed, "", 2)),
        ("paused kill", &|| uses::the_guest_outlives_a_kill_with_a_thread_held(bed, "pause", 1)),
        ("reload", &|| engines::rules_reload_without_detaching(bed)),
        ("bad engines", &|| engines::bad_engines_are_refused_before_any_hook(bed, &guest)),
        ("clamd", &|| engines::clamd_judges_and_its_failures_follow_the_setting(bed)),
        ("kernel", &|| bed.ensure_quiet_kernel()),
        ("bad disk", &|| engines::a_disk_that_fails_follows_the_setting(bed, &guest)),
    ])
}

fn go_on_in_qcow2(guest: &Guest) -> Result {
    let overlay = guest.folder().join("disk.qcow2");
    let order = json!({"device": "disk", "snapshot-file": overlay, "format": "qcow2"});
    guest.qmp("blockdev-snapshot-sync", order).map(drop)
}

/// With private RAM, none of the guest's pages count as the guard's.
#[test]
#[ignore = "slow"]
fn memory_is_bounded_whatever_the_sizes_of_files() -> Result {
    let (guest, _disk) = boot(Machine { ram: Ram::Private, ..on_newest_qemu(Kernel::V6_1) })?;
    let bed = &bed(&guest);
    bed.guest.run(
        "mkdir /mem/big; for n in $(seq 0 23); do truncate -s $((n < 4 ? 1000 : 15))M /mem/big/$n; echo $n $MARKER >>/mem/big/$n; done",
    )?;
    let mut guard = bed.guard("--deny --every-open --size-limit 2G --timeout 10m")?;
    assert_eq!(bed.guest.run("uses crowd 24 open /mem/big")?, "x".repeat(24));
    let status = fs::read_to_string(format!("/proc/{}/status", guard.pid))?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    let kib: u64 = peak.trim().trim_end_matches(" kB").parse()?;
    println!("at most {} MiB", kib >> 10);
    assert!(kib < 256 << 10);
    guard.finish().map(drop)
}

#[test]
#[ignore = "slow"]
fn guests_share_verdicts_and_a_reboot_is_followed() -> Result {
    let guests = [boot(on_newest_qemu(Kernel::V6_1))?, boot(on_newest_qemu(Kernel::V6_12))?];
    let [first, second] = &guests.each_ref().map(|(guest, _)| bed(guest));
    let mut guard = first.guard(&format!("--deny {}", second.target))?;
    guard.next("attached")?;
    let refuse = |bed: &Bed<'_>| {
        bed.guest.run(&format!("echo {} >/marked", super::MARKER)).unwrap();
        bed.expect(REFUSED, "map", "/marked");
    };
    refuse(first);
    refuse(second);
    guests[0].0.reboot()?;
    guard.next("attached")?;
    refuse(first);
    guard.stop()?;
    let scans = |guest: &Guest| {
        let totals =
            guard.of_kind("totals").into_iter().find(|totals| totals["vm"] == guest.name());
        totals.unwrap()["scans"].as_u64().unwrap()
    };
    assert!(scans(&guests[0].0) >= 2 && scans(&guests[1].0) == 0, "{:?}", guard.records);
    Ok(())
}
