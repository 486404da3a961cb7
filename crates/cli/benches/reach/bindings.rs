//! A fresh list of processes through C and Python, and `exoscope profile`.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use anyhow::Result;
use exoscope_lab::bindings::{Libvmi, python, source};
use exoscope_lab::{Kernel, Machine};

use crate::PROGRAM;
use crate::list::Chase;
use crate::measure::{fill, note, race, report, run_quietly};

/// With so many in a turn, the pipe to the program costs next to nothing.
const LISTS: u32 = 50;

/// A job that has a program make its lists.
fn lister(command: &mut Command) -> Result<impl FnMut() + use<>> {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut counts = BufReader::new(child.stdout.take().unwrap()).lines();
    Ok(move || {
        writeln!(child.stdin.as_mut().unwrap(), "{LISTS}").unwrap();
        assert!(counts.next().unwrap().unwrap().parse::<u32>().unwrap() >= 490);
    })
}

pub fn run() -> Result<()> {
    let (library, interpreter) = (Libvmi::install(PROGRAM)?, python("release")?.join("python"));
    let guest = Machine { mib: 1024, ..Machine::new(Kernel::V6_1) }.boot()?;
    fill(&guest, 500)?;
    let in_python = |what| {
        lister(
            Command::new(&interpreter)
                .arg(source("python/tests/list_speed.py"))
                .args([guest.name(), what]),
        )
    };
    let chase = Chase::new(&guest)?;
    let times = race(
        41,
        1,
        [
            &mut || (0..LISTS).for_each(|_| assert!(chase.run() >= 490)),
            &mut lister(Command::new(library.build("tests/list-speed", "")?).arg(guest.name()))?,
            &mut in_python("names")?,
            &mut in_python("all")?,
        ],
    );
    let [bare, c, names, all] = times.map(|seconds| seconds * 1e6 / f64::from(LISTS));
    let figures = |ours: f64| format!("{ours:.0} µs, chase {bare:.1} µs, ratio {:.1}", ours / bare);
    report(
        "list of 500 through C",
        &figures(c),
        "under 60 µs, or 12 times",
        c < 60.0 || c <= 12.0 * bare,
    );
    report("list of 500 in Python", &figures(names), "under 500 µs", names < 500.0);
    note("  with their command lines and all else", &figures(all));

    let mut cat = Command::new("cat");
    cat.arg(guest.ram_file());
    for format in ["isf", "system-map", "libvmi"] {
        let mut profile = Command::new(PROGRAM);
        profile.args(["profile", guest.name(), "--format", format]);
        let [ours, bare] =
            race(7, 1, [&mut || run_quietly(&mut profile), &mut || run_quietly(&mut cat)]);
        report(
            &format!("profile --format {format}"),
            &format!("{ours:.2} s, cat of its RAM {bare:.2} s, ratio {:.2}", ours / bare),
            "under 2 s",
            ours < 2.0,
        );
    }
    Ok(())
}
