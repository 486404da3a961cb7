//! Reading a huge summary of a trace, against counting its words.

use std::io::{BufWriter, Write};
use std::process::Command;

use anyhow::{Context, Result};

use crate::PROGRAM;
use crate::measure::{race, report, run_quietly};

const SUMMARY: &str = include_str!("../../../overhead/traces/flush.txt");
const BYTES: usize = 100_000_000;
const VCPUS: usize = 64;

pub fn run() -> Result<()> {
    let place = |heading| SUMMARY.find(heading).context("the summary lacks a heading");
    let (vcpu, end) = (place("-- v0 --\n")? + "-- v0 --\n".len(), place("Emulate eip list")?);
    let vcpus: String =
        (0..VCPUS).map(|id| format!("-- v{id} --\n{}", &SUMMARY[vcpu..end])).collect();
    let file = tempfile::NamedTempFile::new()?;
    let mut text = BufWriter::new(file.as_file());
    text.write_all(&SUMMARY.as_bytes()[..place("|-- Domain 0")?])?;
    for domain in 0..BYTES.div_ceil(vcpus.len()) {
        write!(text, "|-- Domain {domain} --|\n{vcpus}Emulate eip list\n")?;
    }
    text.write_all(&SUMMARY.as_bytes()[place("|-- Domain 32767")?..])?;
    text.flush()?;

    let command = |program: &str, words: &[&str]| {
        let mut command = Command::new(program);
        command.args(words).arg(file.path()).env("LC_ALL", "C");
        command
    };
    for (what, words) in [("JSON", &["xentrace", "--json"][..]), ("tables", &["xentrace"])] {
        let [own, counting] = race(
            5,
            1,
            [&mut || run_quietly(&mut command(PROGRAM, words)), &mut || {
                run_quietly(&mut command("wc", &["-w"]))
            }],
        );
        let peak = command("time", &[&["-f", "%M", PROGRAM], words].concat()).output()?.stderr;
        let mib = String::from_utf8(peak)?.trim().parse::<f64>()? / 1024.0;
        let figures = format!("{own:.2} s, {:.1} times wc -w; {mib:.0} MiB", own / counting);
        report(
            &format!("a summary of 100 MB, as {what}"),
            &figures,
            "under 2 s and 64 MiB",
            own < 2.0 && mib < 64.0,
        );
    }
    Ok(())
}
