//! The array benchmark, and SPML's reverse mapping.

use std::collections::HashMap;

use anyhow::Result;
use exoscope_lab::xen::{Dom0, Processor};

use crate::rig::{Rig, parse};
use crate::table::{Table, verdict};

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
    let (mut slowdown, mut worst_slowdown) =
        (Table::new("Array, what EPML adds", cases.iter().map(name)), 0.0_f64);
    let mut collections = HashMap::new();
    let (mut mapping_ratio, mut dense_ratio, mut sparse_ratio) = (0.0, 0.0_f64, 0.0_f64);
    let rows: Vec<_> = [("untracked", "none")].into_iter().chain(rig.methods()).collect();
    for cases in cases.chunk_by(|a, b| a.0 == b.0) {
        let mib = cases[0].0;
        eprintln!("array: {mib} MB");
        // A count repeats, but for a timer's tick that may fall into a short pass.
        let passes = |method| match method {
            // One tick is a percent of these.
            "none" | "epml" => 12,
            _ if rig.processor == Processor::Intel && mib >= 100 => 1,
            _ => 3,
        };
        // SPML comes last, since the next touch of any memory pays for its log.
        let runs: Vec<_> = rows
            .iter()
            .flat_map(|&row| cases.iter().map(move |&(_, every)| (row, every)))
            .collect();
        let words: Vec<_> = runs
            .iter()
            .map(|((_, method), every)| format!("{method} {every} {}", passes(*method)))
            .collect();
        let output = served.guest.run(&format!("array {mib} {}", words.join(" ")))?;
        let (mut untracked, mut soft_dirty) = (HashMap::new(), HashMap::new());
        for (((row, method), every), line) in runs.into_iter().zip(output.lines()) {
            let written = (mib * 256).div_ceil(every) as f64;
            let [pass, collection, mapping, pagemap] =
                parse(line)?.map(|time| time as f64 / nanoseconds / written);
            tracked.add(row, pass);
            if method != "none" {
                tracker.add(row, collection);
            }
            if method == "none" {
                untracked.insert(every, pass);
            } else if method == "epml" {
                let percent = 100.0 * (pass / untracked[&every] - 1.0);
                slowdown.add("% for the program", percent);
                slowdown
                    .add("% with the collection", percent + 100.0 * collection / untracked[&every]);
                collections.insert((mib, every), collection * written);
                slowdown.add("instructions to collect", collection * written);
                worst_slowdown = worst_slowdown.max(percent);
            } else if method == "soft-dirty" {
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
    if rig.has_epml {
        text += &format!(
            "{slowdown}% that EPML slows the array, at worst: {}\n\
             To collect one page in 10,000 of 1 GB, in % of the cost for all: {}\n\
             The paper's formula charges the program only for switches, of which there are none here, and the\n\
             tracker only for a copy of each entry. It gave 0.6% for both together.\n",
            verdict(worst_slowdown, 1.0),
            verdict(100.0 * collections[&(LARGEST, SPARSE[1])] / collections[&(LARGEST, 1)], 2.0)
        );
    }
    Ok(text)
}
