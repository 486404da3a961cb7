//! The array benchmark, and SPML's reverse mapping.

use anyhow::Result;
use exoscope_lab::xen::{Dom0, Processor};

use crate::rig::{METHODS, Rig, numbers};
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
    let passes = if rig.processor == Processor::Intel { 1 } else { 3 };
    let (mut mapping_ratio, mut slowdown_ratio) = (0.0, 0.0_f64);
    for case @ &(mib, every) in &cases {
        eprintln!("array: {}", name(case));
        let run = |method: &str| -> Result<[f64; 2]> {
            let passes = if mib / every < 100 { 3 } else { passes };
            let times = numbers(&served.guest, &format!("array {method} {mib} {every} {passes}"))?;
            Ok(times.map(|time| time as f64 / nanoseconds / (mib * 256).div_ceil(every) as f64))
        };
        tracked.add("untracked", run("none")?[0]);
        let mut soft_dirty = 0.0;
        for (row, method) in METHODS {
            let [pass, collection] = run(method)?;
            tracked.add(row, pass);
            tracker.add(row, collection);
            match method {
                "soft-dirty" => soft_dirty = pass,
                "spml" if every == 1 => slowdown_ratio = slowdown_ratio.max(pass / soft_dirty),
                _ => {}
            }
        }
        let [mapping, pagemap] = run("reverse")?;
        reverse.add("SPML", mapping);
        reverse.add("pagemap", pagemap);
        if *case == (LARGEST, 1) {
            mapping_ratio = mapping / pagemap;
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
        text += &format!(
            "The tracked array under SPML, over soft-dirty, at the worst size: {}\n",
            verdict(slowdown_ratio, 1.0)
        );
    }
    Ok(text)
}
