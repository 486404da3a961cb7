//! Boots a guest with Debian's workloads, and runs `exoscope overhead` on it.
//!
//! Its arguments are the path of exoscope, the kind of guest, the folder for the results, and any
//! more for `exoscope overhead`.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, Result, bail, ensure};
use exoscope_lab::study::{self, GUEST, Kit, REBOOT};
use exoscope_lab::xen::GuestType;
use exoscope_lab::{Ram, has_kvm};

const RAW: &str = "raw.jsonl";
const IN_DOM0: &str = "/results";
const EXIT: &str = "@@exit ";
const INTERRUPT: &str = "@@interrupt";
const UNFINISHED: &str = "the study did not finish; the same command resumes it";
/// Later arguments override these.
const SHORT: [&str; 4] = ["--rounds", "5", "--run-time", "1s"];

struct Request<'a> {
    exoscope: &'a Path,
    folder: &'a Path,
    more: &'a [String],
}

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [exoscope, kind, folder, more @ ..] = &arguments[..] else {
        bail!("give the path of exoscope, the kind of guest, and a folder");
    };
    let request = Request { exoscope: exoscope.as_ref(), folder: folder.as_ref(), more };
    match kind.to_ascii_lowercase().as_str() {
        "qemu" => request.on_qemu(Ram::Memfd),
        "qemu-private" => request.on_qemu(Ram::Private),
        "xen" => request.on_xen(GuestType::Pv),
        "xen-pvh" => request.on_xen(GuestType::Pvh),
        _ => bail!("ON must be qemu, qemu-private, xen or xen-pvh"),
    }
}

impl Request<'_> {
    fn on_qemu(&self, ram: Ram) -> Result<()> {
        let note = if has_kvm() {
            "The lab's guest runs under KVM."
        } else {
            "The lab's guest is emulated."
        };
        let kit = Kit::new()?;
        eprintln!("Booting a guest under QEMU. {note}");
        let (guest, via) = kit.on_qemu(ram)?;
        let mut exoscope = Command::new(self.exoscope);
        exoscope
            .args(self.arguments(&format!("pid:{}", guest.pid()), &via, note))
            .arg("--out")
            .arg(self.folder);
        // exoscope gets Ctrl-C too, and needs the guest until it has ended.
        ctrlc::set_handler(|| ())?;
        ensure!(exoscope.status()?.success(), UNFINISHED);
        Ok(())
    }

    /// The raw results leave dom0 as they come, and go back in with the next boot.
    fn on_xen(&self, guest_type: GuestType) -> Result<()> {
        let note =
            "Xen, dom0 and the lab's guest are emulated. dom0 and the guest have a processor each.";
        let (kit, stage) = (Kit::new()?, tempfile::tempdir()?);
        let (raw, results) = (self.folder.join(RAW), stage.path().join(&IN_DOM0[1..]));
        fs::create_dir_all(self.folder).and_then(|()| fs::create_dir(&results))?;
        let saved = fs::read(&raw).unwrap_or_default();
        fs::write(results.join(RAW), &saved)?;
        let mut host = kit.xen_host(self.exoscope)?;
        host.files.push(results);
        if !saved.is_empty() {
            eprintln!(
                "Resuming the study in {}. To measure afresh, remove that folder.",
                self.folder.display()
            );
        }
        eprintln!("Booting Xen and a guest. {note}");
        let dom0 = host.boot()?;
        let (_guest, via) = study::on_xen(&dom0, guest_type)?;

        let quote = |word: String| format!("'{}'", word.replace('\'', r"'\''"));
        let words = Vec::from_iter(self.arguments(&format!("xen:{GUEST}"), via, note).map(quote));
        let (follower, records) =
            dom0.spawn(&format!("exec tail -f -c +{} {IN_DOM0}/{RAW}", saved.len() + 1))?;
        let mut copy = File::options().create(true).append(true).open(&raw)?;
        let copier = thread::spawn(move || {
            records.into_iter().try_for_each(|line| copy.write_all((line + "\n").as_bytes()))
        });
        let (study, lines) =
            dom0.spawn(&format!("exoscope {} --out {IN_DOM0} >/dev/null", words.join(" ")))?;
        let (sender, news) = mpsc::channel();
        let interrupt = sender.clone();
        ctrlc::set_handler(move || _ = interrupt.send(INTERRUPT.into()))?;
        thread::spawn(move || {
            lines.into_iter().chain([format!("{EXIT}lost")]).try_for_each(|line| sender.send(line))
        });
        let status = loop {
            match news.recv()? {
                line if line == INTERRUPT => study.signal("INT")?,
                line if line.starts_with(EXIT) => break line,
                // These name a folder of dom0's.
                line if line.is_empty()
                    || line.starts_with("The plots")
                    || line.starts_with("Resuming") => {}
                line => eprintln!("{line}"),
            }
        };
        drop(follower);
        copier.join().expect("copying does not panic")?;

        for file in
            dom0.run(&format!("cd {IN_DOM0} && find . -name {RAW} -o -name '*.txt'"))?.lines()
        {
            let into = self.folder.join(file);
            fs::create_dir_all(into.parent().context("it lies in the folder")?)?;
            dom0.fetch(&format!("{IN_DOM0}/{file}"), &into)?;
        }
        let mut redraw = Command::new(self.exoscope);
        redraw.args(["overhead", "--redraw"]).arg(self.folder);
        let has_report =
            redraw.args(self.more.iter().filter(|&word| word == "--json")).status()?.success();
        ensure!(has_report && status == format!("{EXIT}0"), UNFINISHED);
        Ok(())
    }

    fn arguments(&self, target: &str, via: &str, note: &str) -> impl Iterator<Item = String> {
        let reboot = format!("{via} '{REBOOT}'");
        let own = ["overhead", target, "--via", via, "--reboot", &reboot, "--note", note];
        let own = Vec::from_iter(own.into_iter().chain(SHORT).map(String::from));
        own.into_iter().chain(self.more.iter().cloned())
    }
}
