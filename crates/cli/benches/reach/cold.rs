//! A whole run of `exoscope ps` on a raw image, against reading that image once.

use std::process::Command;

use anyhow::Result;
use exoscope_lab::{Kernel, Machine};

use crate::PROGRAM;
use crate::measure::{fill, race, report, run_quietly};

pub fn run() -> Result<()> {
    for kernel in [Kernel::V6_1, Kernel::V6_12, Kernel::V7] {
        let mut guest = Machine { mib: 1024, ..Machine::new(kernel) }.boot()?;
        fill(&guest, 500)?;
        let image = guest.dump_raw(1024)?;
        guest.kill()?;
        std::fs::File::open(&image)?.sync_all()?;
        let mut ps = || run_quietly(Command::new(PROGRAM).arg("ps").arg(&image));
        let [ours, cat] =
            race(21, 1, [&mut ps, &mut || run_quietly(Command::new("cat").arg(&image))]);
        let figures =
            format!("{:.1} ms, cat {:.1} ms, ratio {:.2}", ours * 1e3, cat * 1e3, ours / cat);
        report(
            &format!("ps of 500 on a 1 GiB image, Linux {}", kernel.name),
            &figures,
            "under 0.25",
            ours < cat / 4.0,
        );
    }
    Ok(())
}
