//! Applications under CRIU and under Boehm's collector. Each must give the same checksum in every row.

use anyhow::{Result, ensure};
use exoscope_lab::xen::Dom0;

use crate::rig::{Rig, numbers};
use crate::sizes::Application;
use crate::table::{Table, excess, verdict};

/// What the paper's formula gave for EPML, in percent.
const PAPER_CRIU_MEAN: f64 = 3.0;
const PAPER_CRIU_WORST: f64 = 14.0;
const PAPER_BOEHM_WORST: f64 = 24.0;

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
    let mut epml = Vec::new();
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
        let patched = rig.methods().map(|(row, method)| (row, "criu", method));
        for (row, criu, method) in [("CRIU", "criu-unpatched", "")].into_iter().chain(patched) {
            let [checksum, work, whole, frozen, dump, write, pages] = run(criu, method)?;
            ensure!(checksum == expected, "{name} gave another result under {row}");
            let times = [whole, frozen, dump, write].map(milliseconds);
            let figures = times.into_iter().chain([pages as f64, excess(work, untracked)]);
            if method == "epml" {
                epml.push([excess(work, untracked), excess(work + frozen, untracked)]);
            }
            tables.iter_mut().zip(figures).for_each(|(table, figure)| table.add(row, figure));
        }
    }
    let mut text = tables.map(|table| table.to_string()).concat();
    if rig.has_epml {
        for (index, when) in ["between checkpoints", "with its time frozen, as the paper counts"]
            .into_iter()
            .enumerate()
        {
            let (mean, worst) = mean_and_worst(&epml, index);
            text += &format!(
                "% that a program is slowed under EPML, {when}: on average {}, at worst {}\n",
                verdict(mean, PAPER_CRIU_MEAN),
                verdict(worst, PAPER_CRIU_WORST)
            );
        }
    }
    Ok(text)
}

fn mean_and_worst(rows: &[[f64; 2]], index: usize) -> (f64, f64) {
    let column = || rows.iter().map(|row| row[index]);
    (column().sum::<f64>() / rows.len() as f64, column().fold(f64::MIN, f64::max))
}

/// The rows Boehm are the collector by itself: with full collections, and with its own write barrier.
/// The rows of libooh allocate by a direct call, so the baseline is the better of both ways.
pub fn collections(rig: &Rig, dom0: &Dom0) -> Result<String> {
    let served = rig.guest(dom0, "boehm", rig.sizes.application_guest_mib())?;
    let mut tables = tables(
        rig,
        [
            "Boehm: ms in the collector",
            "Boehm, of that: ms to get the pages from libooh",
            "Boehm: ms for the whole program",
            "Boehm: collections",
        ],
    );
    let mut epml = Vec::new();
    let own =
        [("Boehm, full", "full", ""), ("Boehm, full, direct", "direct", ""), ("Boehm", "own", "")];
    for Application { name, program, arguments } in rig.sizes.applications() {
        eprintln!("boehm: {name}");
        let (mut expected, mut untracked) = (None, u64::MAX);
        for (row, mode, method) in
            own.into_iter().chain(rig.methods().map(|(row, method)| (row, "ooh", method)))
        {
            let command = format!("COLLECTOR={mode} OOH_METHOD={method} {program}-gc {arguments}");
            let [checksum, whole, collector, tracker, count] = numbers(&served.guest, &command)?;
            if matches!(mode, "full" | "direct") {
                untracked = untracked.min(whole);
            }
            ensure!(
                checksum == *expected.get_or_insert(checksum),
                "{name} gave another result under {row}"
            );
            if method == "epml" {
                epml.push([excess(whole, whole - tracker), excess(whole, untracked)]);
            }
            let figures =
                [milliseconds(collector), milliseconds(tracker), milliseconds(whole), count as f64];
            tables.iter_mut().zip(figures).for_each(|(table, figure)| table.add(row, figure));
        }
    }
    let mut text = tables.map(|table| table.to_string()).concat();
    if rig.has_epml {
        let baselines =
            ["by the time in libooh alone", "against full collections, as the paper counts"];
        for (index, baseline) in baselines.into_iter().enumerate() {
            let worst = verdict(mean_and_worst(&epml, index).1, PAPER_BOEHM_WORST);
            text +=
                &format!("% that a program is slowed under EPML, {baseline}: at worst {worst}\n");
        }
    }
    Ok(text)
}
