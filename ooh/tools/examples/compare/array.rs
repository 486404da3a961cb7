//! The array benchmark, and SPML's reverse mapping.

use std::collections::HashMap;

use anyhow::Result;
use exoscope_lab::xen::{Dom0, Processor};

use crate::rig::{METHODS, Rig, parse};
use crate::table::Table;

const GUEST_MIB: u64 = 1200;
const LARGEST: u64 = 1024;
/// The last columns write only so few of the pages.
const SPARSE: [u64; 2] = [100, 10_000];

pub fn measure(rig: &Rig, dom0: &Dom0) -> Result<String> {
    let served = rig.guest(dom0, "array", GUEST_MIB)?;
    let dense = rig.sizes.array_mib().iter().map(|&mib| (mib, 1));
    let cases: Vec<_> = dense.chain(SPARSE.map(|every| (LARGEST, every))).collect();
    let name = |&(mib, every): &(u64, u64)| match (mib, every) {
        (LARGEST, 1) => "1 GB".into(),
        (_, 1) => format!("{mib} MB"),
        _ => format!("1 GB, 1/{every}"),
    };
    let (unit, nanoseconds) = rig.fine_unit();
    let table = |title: &str| {
        Table::new(format!("{title}: {unit} for each written page"), cases.iter().map(name))
    };
    let (mut tracked, mut tracker) =
        (table("Array, the tracked program"), table("Array, the tracker"));
    let mut reverse = table("SPML's reverse mapping, beside one read of the pagemap");
    let (mut mapping_ratio, mut dense_ratio, mut sparse_ratio) = (0.0, 0.0_f64, 0.0_f64);
    let rows: Vec<_> = [("untracked", "none")].into_iter().chain(METHODS).collect();
    for cases in cases.chunk_by(|a, b| a.0 == b.0) {
        let mib = cases[0].0;
        eprintln!("array: {mib} MB");
        // A count repeats, but for a timer's tick that may fall into a short pass.
        let passes = if rig.processor == Processor::Intel && mib >= 100 { 1 } else { 3 };
        // SPML comes last, since the next touch of any memory pays for its log.
        let runs: Vec<_> = rows
            .iter()
            .flat_map(|&row| cases.iter().map(move |&(_, every)| (row, every)))
            .collect();
        let words: Vec<_> =
            runs.iter().map(|((_, method), every)| format!("{method} {every}")).collect();
        let output = served.guest.run(&format!("array {mib} {passes} {}", words.join(" ")))?;
        let mut soft_dirty = HashMap::new();
        for (((row, method), every), line) in runs.into_iter().zip(output.lines()) {
            let written = (mib * 256).div_ceil(every) as f64;
            let [pass, collection, mapping, pagemap] =
                parse(line)?.map(|time| time as f64 / nanoseconds / written);
            tracked.add(row, pass);
            if method != "none" {
                tracker.add(row, collection);
            }
            if method == "soft-dirty" {
                soft_dirty.insert(every, pass);
            } else if method == "spml" {
                reverse.add("SPML", mapping);
                reverse.add("pagemap", pagemap);
                let worst = if every == 1 { &mut dense_ratio } else { &mut sparse_ratio };
                *worst = worst.max(pass / soft_dirty[&every]);
                if (mib, every) == (LARGEST, 1) {
                    mapping_ratio = mapping / pagemap;
                }
            }
        }
    }
    let verdict = |ratio: f64, most: f64| {
        format!(
            "{ratio:.2} (target: at most {most}, {})",
            if ratio <= most { "met" } else { "MISSED" }
        )
    };
    let mut text = format!(
        "{tracked}{tracker}{reverse}\nReverse mapping of 1 GB, in reads of its pagemap: {}\n",
        verdict(mapping_ratio, 2.0)
    );
    if rig.processor == Processor::Intel {
        for (pages, ratio) in [("all", dense_ratio), ("few", sparse_ratio)] {
            text += &format!(
                "The tracked array under SPML over soft-dirty, at worst, with {pages} pages written: {}\n",
                verdict(ratio, 1.0)
            );
        }
    }
    Ok(text)
}
