//! The VM exits that tracking causes, and what it adds to a switch between processes.

use anyhow::{Result, ensure};
use exoscope_lab::ooh::Switches;
use exoscope_lab::xen::{Dom0, Processor};

use crate::rig::Rig;
use crate::table::{Table, verdict};

/// What the paper's formula counts for a switch away and back: the module's VMREAD and four VMWRITEs.
const FORMULA: u32 = 5;

pub fn measure(rig: &Rig, dom0: &Dom0) -> Result<String> {
    ensure!(rig.processor == Processor::Intel, "only Bochs counts exits");
    eprintln!("exits");
    let served = rig.guest(dom0, "exits", 256)?;
    let mut table = Table::new(
        "VM exits in 2 s, with 20 collections of 256 pages and 1,000 switches away and back",
        ["by the clock", "hypercalls", "others", "instructions for a switch"],
    );
    let mut run = |row: &str, method: &str| -> Result<(f64, f64)> {
        let Switches { nanoseconds, unrelated, hypercalls, others } =
            Switches::measure(dom0, &served.guest, method)?;
        let switch = nanoseconds as f64 / rig.fine_unit().1;
        for figure in [unrelated as f64, hypercalls as f64, others as f64, switch] {
            table.add(row, figure);
        }
        Ok(((hypercalls + others) as f64, switch))
    };
    if rig.has_epml {
        served.guest.run("rmmod epml")?;
    }
    let (_, untracked) = run("untracked", "none")?;
    if rig.has_epml {
        // The logs are small, so that each is full four times between two collections.
        served.guest.run("insmod /fixtures/epml.ko log_entries=128")?;
        run("untracked, with epml.ko", "none")?;
    }
    let mut verdicts = String::new();
    for (row, method) in rig.methods() {
        let (exits, switch) = run(row, method)?;
        if method == "epml" {
            verdicts = format!(
                "Hypercalls and exits that EPML causes: {}\n\
                 Instructions that it adds to a switch away and back: {:.0}, where the paper's formula has {FORMULA}\n",
                verdict(exits, 0.0),
                switch - untracked
            );
        }
    }
    Ok(format!("{table}{verdicts}"))
}
