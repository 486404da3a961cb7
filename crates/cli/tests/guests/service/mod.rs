//! `watch` as a service. Each test that finds guests by itself runs in a namespace that holds only its own.

mod changes;
mod fleet;
mod libvirt;
mod life;
mod package;
mod sinks;

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::process::Command;

use exoscope_lab::{Guest, Kernel, Machine};
use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Outcome, PROGRAM, Result, Watching, eventually, has};
use crate::terminal::Terminal;

/// A service with a folder of its own, whose first sink is its standard output.
pub struct Served {
    folder: TempDir,
    watching: Watching,
    metrics: String,
}

impl Deref for Served {
    type Target = Watching;

    fn deref(&self) -> &Watching {
        &self.watching
    }
}

impl DerefMut for Served {
    fn deref_mut(&mut self) -> &mut Watching {
        &mut self.watching
    }
}

fn write_config(folder: &Path, settings: &str) -> Result<PathBuf> {
    let path = folder.join("exoscope.toml");
    let sink = "[[sink.jsonl]]\npath = '/dev/stdout'\nrecords = 'all'";
    fs::write(&path, format!("state = 'state'\nmetrics = '127.0.0.1:0'\n{settings}\n{sink}\n"))?;
    Ok(path)
}

fn launch(config: &Path) -> Result<(Watching, String)> {
    let watching = Watching::start(&["--config"], config)?;
    let line = watching.stderr.until(|line| line.starts_with("Metrics are at"))?.pop().unwrap();
    Ok((watching, line.split('/').nth(2).unwrap().to_owned()))
}

impl Served {
    pub fn start(settings: &str) -> Result<Self> {
        Self::start_in(tempfile::tempdir()?, settings)
    }

    pub fn start_in(folder: TempDir, settings: &str) -> Result<Self> {
        let (watching, metrics) = launch(&write_config(folder.path(), settings)?)?;
        Ok(Self { folder, watching, metrics })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn kill(&mut self) -> Result {
        self.signal(Signal::KILL)?;
        self.end().map(drop)
    }

    pub fn start_again(&mut self) -> Result {
        (self.watching, self.metrics) = launch(&self.path("exoscope.toml"))?;
        Ok(())
    }

    pub fn reload(&self, settings: &str) -> Result {
        write_config(self.folder.path(), settings)?;
        self.signal(Signal::HUP)
    }

    /// Runs another command with its configuration.
    pub fn run(&self, words: &str) -> Outcome {
        Outcome::of(
            Command::new(PROGRAM)
                .args(words.split(' '))
                .arg("--config")
                .arg(self.path("exoscope.toml")),
        )
    }

    /// The same in a terminal.
    pub fn show(&self, words: &str) -> Result<Terminal> {
        let config = self.path("exoscope.toml");
        Terminal::start(&format!("{words} --config '{}'", config.display()))
    }

    /// Waits for a record that has these fields, unless one has come since the last call of `forget`.
    pub fn expect(&mut self, fields: Value) -> Result<Value> {
        match self.seen.iter().find(|record| has(record, &fields)) {
            Some(record) => Ok(record.clone()),
            None => {
                self.next_where(fields["kind"].as_str().unwrap(), |record| has(record, &fields))
            }
        }
    }

    pub fn forget(&mut self) {
        self.seen.clear();
    }

    /// Waits until it has seen a guest start a process.
    pub fn follow(&mut self, guest: &exoscope_lab::Shell, name: &str) -> Result<u32> {
        let pid = guest.start_idle(name)?;
        self.expect(json!({"kind": "process-start", "pid": pid, "name": name})).map(|_| pid)
    }

    pub fn page(&self) -> Result<String> {
        let (mut stream, mut page) = (TcpStream::connect(&self.metrics)?, String::new());
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
        stream.read_to_string(&mut page)?;
        Ok(page.split_once("\r\n\r\n").unwrap().1.to_owned())
    }

    /// The sum of the series that start so.
    pub fn metric(&self, start: &str) -> Result<f64> {
        let page = self.page()?;
        let values = page.lines().filter(|line| line.starts_with(&format!("exoscope_{start}")));
        let values = Vec::from_iter(
            values.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()),
        );
        anyhow::ensure!(!values.is_empty(), "no {start} in {page}");
        Ok(values.iter().sum())
    }

    pub fn workers(&self) -> Result<Vec<procfs::process::Process>> {
        let is_own = |process: &procfs::process::Process| {
            process
                .stat()
                .is_ok_and(|stat| stat.ppid as u32 == self.pid() && stat.comm == "exoscope-worker")
        };
        Ok(procfs::process::all_processes()?.flatten().filter(is_own).collect())
    }
}

fn named(name: &str, machine: Machine) -> Machine {
    let mut qemu_arguments = machine.qemu_arguments.clone();
    qemu_arguments.extend(["-name".into(), format!("guest={}", name.replace(',', ",,"))]);
    Machine { qemu_arguments, ..machine }
}

/// A machine that stays in its firmware.
fn empty(name: &str) -> Result<Guest> {
    named(name, Machine { kernel: None, mib: 16, ..Machine::new(Kernel::V6_12) }).start()
}
