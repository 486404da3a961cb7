//! What QEMU writes. The guest stands still meanwhile, so each image must equal its RAM file.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use exoscope_lab::{Guest, Kernel, Machine, QemuBuild};
use exoscope_linux::Search;
use exoscope_memory::PhysAddr;
use serde_json::json;

use super::{assert_cuts_are_told, assert_named_and_clean, host};
use crate::oracle::{assert_modules, assert_tasks, populate};
use crate::support::{Result, eventually, run};
use crate::terminal::Terminal;

const MIB: u64 = 1 << 20;
const HOLE: u64 = 256 * MIB;
const STREAM: &str = "QEMU migration stream";

fn boot(machine: Machine) -> Result<Guest> {
    let guest = Machine { machine_type: "q35,max-ram-below-4g=256M", ..machine }.boot()?;
    populate(&guest).map(|()| guest)
}

/// `make` leaves the guest stopped.
fn assert_read(
    guest: &Guest,
    source: &str,
    make: impl FnOnce() -> Result<PathBuf>,
) -> Result<PathBuf> {
    let mut image = PathBuf::new();
    assert_tasks(guest, true, || {
        image = make()?;
        assert_equals_ram(guest, &image)?;
        guest.qmp("cont", json!({}))?;
        Ok(run("ps --threads --json", &image).clean_rows())
    })?;
    assert_modules(guest, &run("modules --json", &image).clean_rows())?;
    assert_eq!(assert_named_and_clean(&image, source)["found_by"], "registers");
    Ok(image)
}

/// The first mebibyte has devices in it.
fn assert_equals_ram(guest: &Guest, image: &Path) -> Result {
    let opened = exoscope_sources::open(image.as_ref())?;
    let kernel = exoscope_linux::attach(&opened.source, Search::Quick)?;
    let (ram, [mut theirs, mut ours]) =
        (File::open(guest.ram_file())?, [(); 2].map(|()| vec![0; MIB as usize]));
    for offset in (MIB..ram.metadata()?.len()).step_by(MIB as usize) {
        let address = if offset < HOLE { offset } else { offset - HOLE + (4 << 30) };
        ram.read_exact_at(&mut theirs, offset)?;
        kernel.memory(&opened.source).read(PhysAddr(address), &mut ours)?;
        assert!(ours == theirs, "{} differs at {address:#x}", image.display());
    }
    Ok(())
}

fn dump(guest: &Guest, format: &str) -> Result<PathBuf> {
    guest.qmp("stop", json!({}))?;
    guest.dump_as(format)
}

#[test]
fn a_kdump_and_a_migration_equal_the_guests_ram() -> Result {
    let guest = boot(Machine::new(Kernel::V6_12))?;
    let kdump = assert_read(&guest, "kdump (zlib), flattened", || dump(&guest, "kdump-zlib"))?;
    assert_cuts_are_told(&kdump)?;
    let stream = assert_read(&guest, STREAM, || guest.migrate(&[], |_| Ok(())))?;
    assert_progress_shows(&stream)?;
    assert_cuts_are_told(&stream)
}

/// The bar is on the terminal while the stream is unpacked, and is gone by the end.
fn assert_progress_shows(stream: &Path) -> Result {
    let (packed, shown) = (stream.with_extension("zst"), stream.with_extension("shown"));
    host(r#"zstd -1 <"$1" >"$2""#, &[stream, &packed]);
    let terminal = Terminal::recorded(&format!("info '{}'", packed.display()), &shown)?;
    let screen = terminal.wait_for(&["QEMU migration stream, zstd", "ended 0"])?;
    assert!(!screen.contains("Reading"), "{screen}");
    let total = format!("of {:.2} MiB", packed.metadata()?.len() as f64 / MIB as f64);
    eventually("the bar", || {
        let text = String::from_utf8_lossy(&fs::read(&shown)?).into_owned();
        Ok((text.contains("Reading") && text.contains(&total)).then_some(()))
    })
}

#[test]
#[ignore = "slow"]
fn the_newest_qemu_writes_a_seekable_kdump_and_mapped_ram() -> Result {
    let guest = boot(Machine { build: QemuBuild::Newest, ..Machine::new(Kernel::V6_1) })?;
    assert_cuts_are_told(&assert_read(&guest, "kdump (zlib)", || dump(&guest, "kdump-raw-zlib"))?)?;
    assert_read(&guest, STREAM, || guest.migrate(&[], |_| Ok(())))?;
    assert_cuts_are_told(&assert_read(&guest, STREAM, || {
        guest.migrate(&["mapped-ram"], |_| Ok(()))
    })?)
}

/// The guest works, and may not be stopped for long, until some rounds have gone by.
#[test]
#[ignore = "slow"]
fn a_migration_of_many_rounds_has_each_pages_last_change() -> Result {
    let guest = boot(Machine { build: QemuBuild::Newest, ..Machine::new(Kernel::V6_12) })?;
    let limit = |ms: u64, mib: u64| {
        let limits = json!({"downtime-limit": ms, "max-bandwidth": mib * MIB});
        guest.qmp("migrate-set-parameters", limits).map(drop)
    };
    guest.run("while :; do read line </proc/meminfo; echo $line >/tmp/busy; done & sleep 1")?;
    let (mut changes, mut image) = (0, PathBuf::new());
    // On a busy host the guest may write too little, and the migration end at once.
    for _ in 0..10 {
        limit(1, 32)?;
        image = assert_read(&guest, STREAM, || {
            guest.migrate(&["xbzrle"], |round| {
                let state = guest.qmp("query-migrate", json!({}))?;
                changes = changes.max(state["xbzrle-cache"]["pages"].as_u64().unwrap_or(0));
                match (round, changes) {
                    (..2, _) => Ok(()),
                    (_, ..100) => limit(1, 1),
                    _ => limit(10_000, 32),
                }
            })
        })?;
        if changes > 0 {
            break;
        }
    }
    assert!(changes > 0, "QEMU sent no changes");
    for (packer, name) in [
        ("gzip -1", "gzip"),
        ("pzstd -1", "zstd"),
        ("lz4", "lz4"),
        ("xz -0", "xz"),
        ("bzip2 -1", "bzip2"),
    ] {
        let packed = guest.folder().join(name);
        host(&format!(r#"{packer} <"$1" >"$2""#), &[&image, &packed]);
        assert_named_and_clean(&packed, &format!("{STREAM}, {name}"));
        assert_eq!(
            run("ps --json", &packed).clean_rows().len(),
            run("ps --json", &image).rows().len()
        );
        assert_cuts_are_told(&packed)?;
    }
    Ok(())
}

#[test]
#[ignore = "slow"]
fn a_snapshot_is_read_in_its_qcow2_disk() -> Result {
    let folder = tempfile::tempdir()?;
    let disk = folder.path().join("disk");
    host(r#"qemu-img create -f qcow2 "$1" 3G"#, &[&disk]);
    let drive = format!("if=none,format=qcow2,file={}", disk.display());
    let guest = boot(Machine {
        qemu_arguments: vec!["-drive".into(), drive],
        ..Machine::new(Kernel::V6_12)
    })?;
    let save = |name: &str| {
        guest.qmp("stop", json!({}))?;
        assert_eq!(guest.hmp(&format!("savevm {name}"))?, "");
        Ok(disk.clone())
    };
    assert_read(&guest, &format!("{STREAM}, a snapshot in a qcow2 disk"), || save("first"))?;
    guest.start_idle("later")?;
    save("second")?;
    let listing = run("ps", &disk);
    assert!(
        listing.stdout.contains("later") && listing.stderr.contains("\"second\""),
        "{listing:?}"
    );
    Ok(())
}

/// Proxmox keeps a snapshot's RAM on a volume, which is larger than the stream and was used before.
#[test]
#[ignore = "slow"]
fn a_snapshot_is_read_on_a_block_device() -> Result {
    let guest = boot(Machine::new(Kernel::V6_12))?;
    let stream = assert_read(&guest, STREAM, || guest.migrate(&[], |_| Ok(())))?;
    let expected = run("ps", &stream).stdout;
    host(r#"head -c 1M /dev/urandom >>"$1"; truncate -s 512M "$1""#, &[&stream]);
    let drive = format!("if=virtio,format=raw,readonly=on,file={}", stream.display());
    let reader = super::inside::with_exoscope(Machine {
        mib: 768,
        qemu_arguments: vec!["-drive".into(), drive],
        ..Machine::new(Kernel::V6_12)
    })?;
    assert_eq!(reader.run("exoscope ps /dev/vda")?.lines().count(), expected.lines().count());
    assert_modules(&guest, &super::inside::rows(&reader, "modules --json /dev/vda")?)
}
