//! One guest and its host, alike on QEMU and on Xen.

use std::cell::RefCell;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use exoscope_lab::xen::{Dom0, Job};
use exoscope_lab::{Guest, Lines, Shell};
use serde_json::Value;

use crate::support::{Outcome, PROGRAM, Result};

pub struct Bed<'a> {
    pub guest: &'a Shell,
    pub host: Place<'a>,
    pub target: String,
}

#[derive(Clone, Copy)]
pub enum Place<'a> {
    Qemu(&'a Guest),
    Xen(&'a Dom0),
}

/// A command on the host, in a process group of its own.
pub struct Running<'a> {
    bed: &'a Bed<'a>,
    process: Process<'a>,
    pub lines: Lines,
    pub pid: u32,
    pub records: Vec<Value>,
    pub warnings: Vec<String>,
}

enum Process<'a> {
    Here(RefCell<Child>),
    InDom0(Job<'a>),
}

/// One of the examples that use the library.
pub fn example(name: &str) -> PathBuf {
    let path = Path::new(PROGRAM).with_file_name("examples").join(name);
    assert!(path.exists(), "build it first: cargo build --example {name}");
    path
}

impl<'a> Bed<'a> {
    /// Starts one line of shell on the host, where `$GUEST` is the target. Its first process has
    /// [`Running::pid`], and its output ends with its status.
    pub fn spawn(&'a self, line: &str) -> Result<Running<'a>> {
        let line =
            format!("export GUEST={}; setsid sh -c 'echo $$; exec \"$@\"' sh {line}", self.target);
        let (process, lines) = match self.host {
            Place::Xen(dom0) => {
                dom0.spawn(&line).map(|(job, lines)| (Process::InDom0(job), lines))?
            }
            Place::Qemu(guest) => {
                let folder = Path::new(PROGRAM).parent().unwrap().display();
                let script = format!(
                    "exec 2>&1; PATH={folder}:{folder}/examples:$PATH; {line}; echo @@exit $?"
                );
                let mut shell = Command::new("sh");
                shell.args(["-c", &script]).env("EXOSCOPE_RUN_DIR", guest.folder().join("run"));
                let mut child =
                    shell.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
                let lines = Lines::new(child.stdout.take().unwrap());
                (Process::Here(child.into()), lines)
            }
        };
        let pid = lines.until(|_| true)?.concat().parse()?;
        Ok(Running { bed: self, process, lines, pid, records: Vec::new(), warnings: Vec::new() })
    }

    /// Runs it to its end. What is no record counts as standard error.
    pub fn run(&'a self, line: &str) -> Result<Outcome> {
        let mut running = self.spawn(line)?;
        let status = Some(running.wait()?);
        let stdout = running.records.iter().map(|record| format!("{record}\n")).collect();
        Ok(Outcome { status, stdout, stderr: running.warnings.join("\n") })
    }

    /// Starts `exoscope WORDS`, and waits until it has attached.
    pub fn attach(&'a self, words: &str) -> Result<Running<'a>> {
        let mut running =
            self.spawn(&format!("exoscope --json {}", words.replacen(' ', " $GUEST ", 1)))?;
        running.next("attached")?;
        Ok(running)
    }

    /// The records that a trace gives while the guest runs a line, and that line's output.
    pub fn trace(&'a self, options: &str, line: &str) -> Result<(Vec<Value>, String)> {
        let mut trace = self.attach(&format!("trace {options}"))?;
        let output = self.guest.run(line)?;
        trace.stop()?;
        Ok((trace.of_kind("call"), output))
    }

    pub fn shell(&self, line: &str) -> Result<String> {
        match self.host {
            Place::Xen(dom0) => dom0.run(line),
            Place::Qemu(guest) => {
                let mut shell = Command::new("sh");
                let outcome = Outcome::of(
                    shell.args(["-c", line]).env("EXOSCOPE_RUN_DIR", guest.folder().join("run")),
                );
                anyhow::ensure!(outcome.status == Some(0), "{line}: {outcome:?}");
                Ok(outcome.stdout.trim().into())
            }
        }
    }

    /// Waits until there is no record of breakpoints.
    pub fn wait_for_guardian(&self) -> Result {
        let records = "${EXOSCOPE_RUN_DIR:-/run/exoscope}/*.json";
        self.shell(&format!(
            "for try in $(seq 200); do [ -e {records} ] || break; sleep 0.05; done; ! grep -Hs . {records}"
        ))
        .map(drop)
    }

    pub fn symbol(&self, name: &str) -> Result<u64> {
        let line = self.guest.run(&format!("grep -m1 ' {name}$' /proc/kallsyms"))?;
        Ok(u64::from_str_radix(&line[..16], 16)?)
    }
}

impl Running<'_> {
    /// Keeps a line as a record or a warning, or else returns the status that it gives.
    fn keep(records: &mut Vec<Value>, warnings: &mut Vec<String>, line: &str) -> Option<i32> {
        match (line.strip_prefix("@@exit "), serde_json::from_str::<Value>(line)) {
            (Some(status), _) => return status.parse().ok(),
            (_, Ok(record)) if record.is_object() => records.push(record),
            // Every use of a view gives this one.
            _ if line.contains("stop tracing before a live migration") => {}
            _ => warnings.push(line.into()),
        }
        None
    }

    pub fn next(&mut self, kind: &str) -> Result<Value> {
        self.next_where(kind, |_| true)
    }

    pub fn next_where(&mut self, kind: &str, wanted: impl Fn(&Value) -> bool) -> Result<Value> {
        let (records, warnings, mut status) = (&mut self.records, &mut self.warnings, None);
        self.lines.until(|line| {
            let before = records.len();
            status = Self::keep(records, warnings, line);
            status.is_some()
                || records[before..].iter().any(|record| record["kind"] == kind && wanted(record))
        })?;
        anyhow::ensure!(status.is_none(), "it ended with {status:?} before {kind}: {warnings:#?}");
        Ok(records.last().unwrap().clone())
    }

    pub fn of_kind(&self, kind: &str) -> Vec<Value> {
        self.records.iter().filter(|record| record["kind"] == kind).cloned().collect()
    }

    /// Sends a signal to its whole group.
    pub fn signal(&self, name: &str) -> Result {
        self.bed.shell(&format!("kill -{name} -{}", self.pid)).map(drop)
    }

    /// Gives it a line, and returns the next of its own.
    pub fn ask(&self, line: &str) -> Result<String> {
        self.send(line)?;
        Ok(self.lines.until(|_| true)?.concat())
    }

    pub fn send(&self, line: &str) -> Result {
        match &self.process {
            Process::Here(child) => {
                Ok(writeln!(child.borrow_mut().stdin.as_mut().unwrap(), "{line}")?)
            }
            Process::InDom0(job) => job.send(line),
        }
    }

    pub fn wait(&mut self) -> Result<i32> {
        let mut status = None;
        self.lines.until(|line| {
            status = Self::keep(&mut self.records, &mut self.warnings, line);
            status.is_some()
        })?;
        Ok(status.unwrap())
    }

    /// Expects a quiet end.
    pub fn stop(&mut self) -> Result {
        self.signal("TERM")?;
        assert_eq!((self.wait()?, &self.warnings), (0, &Vec::new()));
        assert_eq!(self.records.last().unwrap()["kind"], "detached");
        Ok(())
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() && self.signal("TERM").and_then(|()| self.wait()).is_ok() {
            let last = &self.records[self.records.len().saturating_sub(8)..];
            last.iter().for_each(|record| println!("{record}"));
            println!("{:?}", self.warnings);
        }
        let _ = self.bed.shell(&format!("kill -KILL -{} 2>/dev/null; true", self.pid));
        if let Process::Here(child) = &self.process {
            let _ = child.borrow_mut().wait();
        }
    }
}
