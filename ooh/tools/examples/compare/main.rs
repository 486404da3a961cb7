//! Compares the ways to track dirty pages, on Xen. `make ooh` runs it.
//!
//! Its first argument is the command `exoscope-ooh`, and `make epml` adds `epml`. The variables `ON`,
//! `SIZES` and `ONLY` are described in `docs/dirty-pages-performance.md`.

mod applications;
mod array;
mod crowd;
mod exits;
mod rig;
mod sizes;
mod table;

use std::process::ExitCode;
use std::{env, thread};

use anyhow::{Context, Result, bail};
use exoscope_lab::Kernel;
use exoscope_lab::ooh::Kit;
use exoscope_lab::xen::{Dom0, Epml, Processor};

use crate::rig::Rig;
use crate::sizes::Sizes;

type Group = (&'static str, fn(&Rig, &Dom0) -> Result<String>);

/// Each list gets a machine of its own. On Bochs they run at once, since its counts do not depend on
/// the host.
const MACHINES: [&[Group]; 2] = [
    &[("exits", exits::measure), ("array", array::measure), ("guests", crowd::measure)],
    &[("criu", applications::checkpoints), ("boehm", applications::collections)],
];

fn main() -> ExitCode {
    match compare() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn setting(name: &str) -> String {
    env::var(name).unwrap_or_default().trim().to_lowercase()
}

fn compare() -> Result<()> {
    let processor = match setting("ON").as_str() {
        "" | "bochs" => Processor::Intel,
        "qemu" => Processor::Amd,
        other => bail!("ON is {other:?}; it can be bochs or qemu"),
    };
    let (sizes, only) = (Sizes::named(&setting("SIZES"))?, setting("ONLY"));
    let names: Vec<_> = MACHINES.concat().iter().map(|(name, _)| *name).collect();
    if let Some(word) = only.split_whitespace().find(|word| !names.contains(word)) {
        bail!("ONLY has {word:?}; the groups are {}", names.join(", "));
    }
    let command = env::args_os().nth(1).context("name the command exoscope-ooh")?;
    let has_epml = env::args_os().nth(2).is_some_and(|word| word == "epml");
    match (has_epml, processor) {
        (true, Processor::Amd) => bail!("ON is qemu, and only Bochs has EPML"),
        (true, Processor::Intel) => Epml::WHOLE.fetch()?,
        (false, _) => processor.fetch()?,
    }
    let rig = Rig { kit: Kit::new(command, Kernel::V6_12)?, processor, sizes, has_epml };
    let run = |groups: &[Group]| -> Result<String> {
        let is_chosen = |(name, _): &&Group| {
            let is_usual = has_epml || *name != "exits";
            only.is_empty() && is_usual || only.split_whitespace().any(|word| word == *name)
        };
        let groups: Vec<_> = groups.iter().filter(is_chosen).collect();
        let Some(dom0) = (!groups.is_empty()).then(|| rig.boot()).transpose()? else {
            return Ok(String::new());
        };
        groups.iter().map(|(name, measure)| measure(&rig, &dom0).context(*name)).collect()
    };
    eprintln!("Booting Xen. The tables come at the end.");
    let [first, second] = match processor {
        Processor::Amd => MACHINES.map(run),
        Processor::Intel => thread::scope(|scope| {
            let threads = MACHINES.map(|groups| scope.spawn(move || run(groups)));
            threads.map(|thread| thread.join().unwrap_or_else(|_| bail!("a measurement panicked")))
        }),
    };
    println!("\n{}", rig.description());
    [&first, &second].into_iter().flatten().for_each(|tables| print!("{tables}"));
    first.and(second).map(drop)
}
