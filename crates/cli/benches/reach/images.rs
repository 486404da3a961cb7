//! A cold `ps` on images that are compressed, or have no index.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use exoscope_lab::{Guest, Kernel, Machine};
use serde_json::json;

use crate::PROGRAM;
use crate::measure::{fill, note, race, report, run_quietly};

const MIB: u64 = 1 << 20;

/// A stopped guest of 500 processes, all of whose untouched RAM has been filled with a program's bytes.
fn full_guest(mib: u64) -> Result<Guest> {
    let guest = Machine { mib, ..Machine::new(Kernel::V6_12) }.boot()?;
    fill(&guest, 500)?;
    guest.qmp("stop", json!({}))?;
    let ram = File::options().read(true).write(true).open(guest.ram_file())?;
    let (filler, mut piece) = (fs::read(PROGRAM)?, vec![0; MIB as usize]);
    let mut parts = filler.chunks_exact(MIB as usize).cycle();
    for offset in (0..mib * MIB).step_by(MIB as usize) {
        let data = rustix::fs::seek(&ram, rustix::fs::SeekFrom::Data(offset)).unwrap_or(u64::MAX);
        if data >= offset + MIB {
            piece.copy_from_slice(parts.next().unwrap_or_default());
            ram.write_all_at(&piece, offset)?;
        }
    }
    Ok(guest)
}

fn ps(image: &Path) {
    run_quietly(Command::new(PROGRAM).arg("ps").arg(image));
}

/// In MiB, of a `ps` that lists the whole guest.
fn peak(image: &Path) -> Result<f64> {
    let output = Command::new("time").args(["-f", "%M", PROGRAM, "ps"]).arg(image).output()?;
    ensure!(String::from_utf8(output.stdout)?.lines().count() > 490, "the image is misread");
    Ok(String::from_utf8(output.stderr)?.trim().parse::<f64>()? / 1024.0)
}

pub fn run() -> Result<()> {
    let mut guest = full_guest(4096)?;
    let dump = guest.dump_as("kdump-zlib")?;
    guest.kill()?;
    let [ours, cat] =
        race(5, 1, [&mut || ps(&dump), &mut || run_quietly(Command::new("cat").arg(&dump))]);
    let (mib, size) = (peak(&dump)?, dump.metadata()?.len() / MIB);
    report(
        &format!("ps of 500 on 4 GiB as a kdump of {size} MiB"),
        &format!(
            "{:.0} ms, {mib:.0} MiB; cat {:.0} ms, ratio {:.2}",
            ours * 1e3,
            cat * 1e3,
            ours / cat
        ),
        "under 1 s and 128 MiB",
        ours < 1.0 && mib < 128.0,
    );
    drop(guest);

    let guest = full_guest(1024)?;
    guest.qmp("migrate-set-parameters", json!({"max-bandwidth": 1_u64 << 40}))?;
    let stream = guest.migrate(&[], |_| Ok(()))?;
    for (tool, words) in [("cat", &[][..]), ("gzip", &["-dc"]), ("zstd", &["-dcq"])] {
        let image = guest.folder().join(tool);
        let mut pack = Command::new(tool);
        pack.args((tool != "cat").then_some("-1")).stdin(File::open(&stream)?);
        ensure!(pack.stdout(File::create(&image)?).status()?.success(), "{tool} failed");
        let unpack = &mut || run_quietly(Command::new(tool).args(words).arg(&image));
        let [ours, theirs] = race(3, 1, [&mut || ps(&image), unpack]);
        report(
            &format!("ps on a migration of 1 GiB, against {tool}"),
            &format!("{ours:.2} s, {tool} {theirs:.2} s, ratio {:.2}", ours / theirs),
            "under 1.25",
            ours < 1.25 * theirs,
        );
        note("  its memory", &format!("{:.0} MiB", peak(&image)?));
    }
    Ok(())
}
