use std::ffi::OsStr;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use exoscope_lab::{Guest, Kernel, Machine, Monitor, Ram};
use serde_json::json;

use crate::oracle::{assert_modules, assert_tasks, populate};
use crate::support::{Result, qmp, run};

fn machine(machine_type: &'static str, mib: u64, ram: Ram, monitor: Monitor) -> Machine {
    Machine { machine_type, mib, ram, monitor, ..Machine::new(Kernel::V6_12) }
}

/// Boots a guest, and makes sure that its tasks lie where a wrong layout would lose them.
fn boot_above_the_hole(machine: &Machine) -> Result<Guest> {
    let guest = machine.boot()?;
    populate(&guest)?;
    let memory = guest.memory()?;
    assert!(memory.physical(memory.task(guest.start_idle("high")?)?)? >= 1 << 32);
    drop(memory);
    Ok(guest)
}

#[track_caller]
fn assert_reads(guest: &Guest, target: impl AsRef<OsStr>, source: &str) -> Result {
    let target = target.as_ref();
    assert_tasks(guest, false, || Ok(run("ps --json", target).clean_rows()))?;
    assert_modules(guest, &run("modules --json", target).clean_rows())?;
    let info = run("info --json", target).clean_rows().remove(0);
    assert!(info["source"].as_str().unwrap().ends_with(source), "{info}");
    Ok(())
}

#[test]
fn pc_with_private_ram_is_read_whether_or_not_its_socket_is_free() -> Result {
    let guest = boot_above_the_hole(&machine("pc", 4608, Ram::Private, Monitor::Free))?;
    assert_reads(&guest, qmp(&guest), "private RAM, with QMP")?;
    let _other_client = UnixStream::connect(guest.qmp_socket())?;
    assert_reads(&guest, guest.name(), "private RAM, without QMP")?;
    run("ps", qmp(&guest)).assert_error("another client");
    assert!(!guest.events()?.contains(&"STOP".into()));
    Ok(())
}

#[test]
fn q35_with_a_ram_file_is_read_from_the_process_and_from_the_file() -> Result {
    let guest = boot_above_the_hole(&machine("q35", 4096, Ram::File, Monitor::None))?;
    assert_reads(&guest, guest.name(), "shared RAM, without QMP")?;
    assert_reads(&guest, guest.ram_file(), "raw memory")
}

#[test]
fn a_hole_that_was_moved_is_found_in_every_kind_of_image() -> Result {
    let guest = boot_above_the_hole(&Machine {
        // No room is left for the kernel below the hole.
        kernel_arguments: "memmap=4K$56M,4K$108M,4K$160M,4K$212M",
        ..machine("pc,max-ram-below-4g=256M", 768, Ram::File, Monitor::None)
    })?;
    assert_reads(&guest, guest.name(), "shared RAM, without QMP")?;
    assert_reads(&guest, guest.ram_file(), "raw memory")?;
    assert_tasks(&guest, false, || Ok(run("ps --json", guest.dump_elf()?).clean_rows()))?;

    // A raw image has the hole in it. QEMU would write out all its zeros.
    assert_tasks(&guest, false, || {
        let script = r#"dd if="$1" of="$2" bs=1M count=256 && dd if="$1" of="$2" bs=1M skip=256 seek=4096 conv=sparse"#;
        Ok(run("ps --json", copy_ram(&guest, script)?).clean_rows())
    })?;

    // Under a wrong layout, any bytes may stand where the table that maps the kernel should.
    let memory = guest.memory()?;
    let table = memory.physical(memory.symbol("level3_kernel_pgt")?)?;
    drop(memory);
    let above_hole = table.checked_sub(1 << 32).expect("the kernel lies above the hole");
    assert_tasks(&guest, false, || {
        let image = copy_ram(&guest, r#"cp "$1" "$2" && truncate --size 1536M "$2""#)?;
        let file = std::fs::File::options().write(true).open(&image)?;
        // The counts of a `struct page`, which read as one page of 1 GiB.
        file.write_all_at(&0xffff_ffff_u64.to_le_bytes(), (896 << 20) + above_hole + 510 * 8)?;
        // An entry that leads to a table of 512 pages of 2 MiB.
        let pages = (0..512_u64).flat_map(|page| (page << 21 | 0x83).to_le_bytes());
        file.write_all_at(&Vec::from_iter(pages), (768 << 20) + above_hole + 4096)?;
        file.write_all_at(&((table + 4096) | 3).to_le_bytes(), (768 << 20) + above_hole + 510 * 8)?;
        Ok(run("ps --json", image).clean_rows())
    })
}

/// Runs a script that copies the RAM file, `$1`, to `$2`, while the guest stands still.
fn copy_ram(guest: &Guest, script: &str) -> Result<PathBuf> {
    let image = guest.folder().join("copy");
    guest.qmp("stop", json!({}))?;
    let copy = std::process::Command::new("sh")
        .args(["-c", script, "sh"])
        .args([&guest.ram_file(), &image])
        .output()?;
    assert!(copy.status.success());
    guest.qmp("cont", json!({}))?;
    Ok(image)
}

#[test]
fn a_raw_image_from_qemu_is_read() -> Result {
    let guest = Machine::new(Kernel::V6_12).boot()?;
    populate(&guest)?;
    assert_tasks(&guest, true, || Ok(run("ps --json --threads", guest.dump_raw(384)?).clean_rows()))
}

fn several_blocks(ram: Ram, monitor: Monitor, source: &str) -> Result {
    let guest = Machine {
        nodes: vec![256; 3],
        dimms: vec![128, 256],
        kernel_arguments: "memhp_default_state=online_kernel",
        ..machine("q35,max-ram-below-4g=384M", 768, ram, monitor)
    }
    .boot()?;
    populate(&guest)?;
    assert_reads(&guest, guest.name(), source)?;

    // The product's idea of each block must be QEMU's.
    let opened = exoscope_sources::open(guest.name().as_ref())?;
    let kernel = exoscope_linux::attach(&opened.source, exoscope_linux::Search::Quick)?;
    guest.qmp("stop", json!({}))?;
    for mib in [255, 383, 4096 + 127, 4096 + 383, 5120 + 127, 5120 + 383_u64] {
        let mut read = [0; 8];
        guest.memory()?.write_physical(mib << 20, &mib.to_le_bytes())?;
        kernel.memory(&opened.source).read(exoscope_memory::PhysAddr(mib << 20), &mut read)?;
        assert_eq!(u64::from_le_bytes(read), mib);
    }
    Ok(())
}

#[test]
fn numa_nodes_and_dimms_are_placed_by_qemu() -> Result {
    several_blocks(Ram::Memfd, Monitor::Free, "shared RAM, with QMP")
}

#[test]
fn numa_nodes_and_dimms_are_placed_with_no_monitor() -> Result {
    several_blocks(Ram::Private, Monitor::None, "private RAM, without QMP")
}

#[test]
fn reading_backs_no_ram_that_the_guest_never_touched() -> Result {
    let guest = machine("q35", 1024, Ram::Memfd, Monitor::Free).boot()?;
    let memory = guest.memory()?;
    let task = memory.task(guest.start_idle("wild")?)?;
    let direct_map = task - memory.physical(task)?;
    guest.qmp("stop", json!({}))?;
    let is_ram = |path: &PathBuf| {
        path.read_link().is_ok_and(|link| link.to_string_lossy().contains("memfd"))
    };
    let ram = std::fs::read_dir(format!("/proc/{}/fd", guest.pid()))?
        .map(|entry| entry.unwrap().path())
        .find(is_ram)
        .unwrap();
    let hole = rustix::fs::seek(std::fs::File::open(&ram)?, rustix::fs::SeekFrom::Hole(512 << 20))?;
    memory.write(&[(task + memory.offset("task_struct", "mm")?, direct_map + hole)])?;

    let blocks = ram.metadata()?.blocks();
    for words in ["ps --threads", "check", "info", "watch --interval 0 --duration 200ms"] {
        assert_eq!(run(words, guest.name()).status, Some(0));
    }
    assert_eq!(ram.metadata()?.blocks(), blocks);
    Ok(())
}
