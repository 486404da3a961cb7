//! Whole runs on an image: `ps` against reading it once, and `check` against Volatility 3.

use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use exoscope_lab::volatility::{VERSION, Volatility};
use exoscope_lab::{Kernel, Machine};
use serde_json::Value;

use crate::PROGRAM;
use crate::measure::{fill, note, race, report, run_quietly};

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

/// For each check, the plugins of Volatility 3 that look for the same, or list what shows it.
const PLUGINS: [(&str, &[&str]); 12] = [
    ("hidden-process", &["pslist", "pidhashtable"]),
    ("hidden-module", &["malware.modxview"]),
    ("syscall-table", &["malware.check_syscall"]),
    ("idt", &["malware.check_idt"]),
    (
        "function-pointer",
        &[
            "malware.check_afinfo",
            "malware.tty_check",
            "malware.keyboard_notifiers",
            "malware.netfilter",
        ],
    ),
    ("tracing-hook", &["tracing.ftrace", "tracing.tracepoints", "ebpf"]),
    ("credentials", &["malware.check_creds"]),
    ("injected-code", &["malware.malfind"]),
    ("masquerade", &["malware.process_spoofing"]),
    ("preload", &["envars"]),
    ("remote-shell", &["sockstat"]),
    ("proc-overmount", &["mountinfo"]),
];

/// A whole run of `exoscope check` on a dump, against one run of each matching plugin.
pub fn against_volatility() -> Result<()> {
    let mut guest = Machine { mib: 1024, ..Machine::new(Kernel::V6_12) }.boot()?;
    let volatility = Volatility::for_guest(&guest, guest.kernel()?)?;
    fill(&guest, 500)?;
    let image = guest.folder().join("image");
    run_quietly(Command::new(PROGRAM).args(["dump", "--pause", guest.name()]).arg(&image));
    guest.kill()?;

    let info = Command::new(PROGRAM).args(["info", "--json"]).arg(&image).output()?;
    let info: Value = serde_json::from_slice(&info.stdout)?;
    let checks = info["checks"].as_array().context("`info` names no checks")?;
    let mut check =
        || run_quietly(Command::new(PROGRAM).arg("check").arg(&image).stderr(Stdio::null()));
    // Its first run fills its cache of symbol tables, and is not counted.
    ensure!(volatility.run("linux.pslist", &image)?.len() > 490, "Volatility misreads the image");
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for plugin in PLUGINS.iter().flat_map(|(_, plugins)| *plugins) {
        ours.extend(race(3, 1, [&mut check]));
        let start = Instant::now();
        let rows = volatility.run(&format!("linux.{plugin}"), &image)?.len();
        let seconds = start.elapsed().as_secs_f64();
        note(&format!("  linux.{plugin}"), &format!("{seconds:.1} s, {rows} rows"));
        theirs.push(seconds);
    }
    ours.sort_by(f64::total_cmp);
    let (ours, total) = (ours[ours.len() / 2], theirs.iter().sum::<f64>());
    let what = format!("{} checks of 500 on a 1 GiB dump, Linux 6.12", checks.len());
    report(&what, &format!("{:.0} ms", ours * 1e3), "under 1 s", ours < 1.0);
    report(
        &format!("the same, by {} plugins of Volatility {VERSION}", theirs.len()),
        &format!("{total:.0} s, ratio 1/{:.0}", total / ours),
        "at most 1/100",
        ours * 100.0 <= total,
    );
    Ok(())
}
