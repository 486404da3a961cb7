//! Applications under CRIU and under Boehm's collector. Each must give the same checksum in every row.

use anyhow::{Result, ensure};
use exoscope_lab::xen::Dom0;

use crate::rig::{METHODS, Rig, numbers};
use crate::sizes::Application;
use crate::table::Table;

pub fn milliseconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e6
}

fn tables<const N: usize>(rig: &Rig, titles: [&str; N]) -> [Table; N] {
    titles.map(|title| {
        Table::new(title, rig.sizes.applications().map(|application| application.name))
    })
}

/// The row CRIU is the program as Debian has it, on soft-dirty bits.
pub fn checkpoints(rig: &Rig, dom0: &Dom0) -> Result<String> {
    let served = rig.guest(dom0, "criu", rig.sizes.application_guest_mib())?;
    let mut tables = tables(
        rig,
        [
            "CRIU, two incremental checkpoints: ms in all",
            "CRIU, of that: ms frozen",
            "CRIU, of that: ms in the memory dump, which finds the pages",
            "CRIU, of that: ms in the memory write",
            "CRIU: pages written",
            "CRIU: % that the program is slowed between checkpoints",
        ],
    );
    // A guest's first checkpoints take longer.
    served.guest.run("for round in 1 2; do checkpoints criu trees gcbench 100 4 4; done")?;
    for Application { name, program, arguments } in rig.sizes.applications() {
        eprintln!("criu: {name}");
        let run = |criu: &str, method: &str| {
            numbers::<7>(
                &served.guest,
                &format!("OOH_METHOD={method} checkpoints {criu} {program} {arguments}"),
            )
        };
        let [expected, untracked, ..] = run("none", "")?;
        let patched = METHODS.map(|(row, method)| (row, "criu", method));
        for (row, criu, method) in [("CRIU", "criu-unpatched", "")].into_iter().chain(patched) {
            let [checksum, work, whole, frozen, dump, write, pages] = run(criu, method)?;
            ensure!(checksum == expected, "{name} gave another result under {row}");
            let times = [whole, frozen, dump, write].map(milliseconds);
            let figures = times
                .into_iter()
                .chain([pages as f64, 100.0 * (work as f64 / untracked as f64 - 1.0)]);
            tables.iter_mut().zip(figures).for_each(|(table, figure)| table.add(row, figure));
        }
    }
    Ok(tables.map(|table| table.to_string()).concat())
}

/// The rows Boehm are the collector by itself: with full collections, and with its own write barrier.
pub fn collections(rig: &Rig, dom0: &Dom0) -> Result<String> {
    let served = rig.guest(dom0, "boehm", rig.sizes.application_guest_mib())?;
    let mut tables = tables(
        rig,
        ["Boehm: ms in the collector", "Boehm: ms for the whole program", "Boehm: collections"],
    );
    let own = [("Boehm, full", "full", ""), ("Boehm", "own", "")];
    for Application { name, program, arguments } in rig.sizes.applications() {
        eprintln!("boehm: {name}");
        let mut expected = None;
        for (row, collector, method) in
            own.into_iter().chain(METHODS.map(|(row, method)| (row, "ooh", method)))
        {
            let command =
                format!("COLLECTOR={collector} OOH_METHOD={method} {program}-gc {arguments}");
            let [checksum, whole, collector, count] = numbers(&served.guest, &command)?;
            ensure!(
                checksum == *expected.get_or_insert(checksum),
                "{name} gave another result under {row}"
            );
            let figures = [milliseconds(collector), milliseconds(whole), count as f64];
            tables.iter_mut().zip(figures).for_each(|(table, figure)| table.add(row, figure));
        }
    }
    Ok(tables.map(|table| table.to_string()).concat())
}
