//! A command that runs in dom0 beside its shell, with a port of its own.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::Dom0;
use crate::Lines;

/// A command in dom0. Dropping it ends the command and all that it started.
pub struct Job<'a> {
    dom0: &'a Dom0,
    port: usize,
    /// Its process group, which a shell that outlives it leads.
    group: u32,
    pub(super) stream: UnixStream,
}

impl Dom0 {
    /// Starts one line of shell. Its output, errors too, ends with a line `@@exit STATUS`.
    pub fn spawn(&self, line: &str) -> Result<(Job<'_>, Lines)> {
        let port = self.free_ports.borrow_mut().pop_front().context("dom0 has no free port")?;
        let stream = self.machine.connect(port)?;
        let output = Lines::new(stream.try_clone()?).with_patience(self.machine.patience());
        // A port reads as ended until the host has connected, and a write waits for that.
        let streams = self.machine.redirections(port);
        let script = format!("exec {streams} 2>&1; echo @@open; {line}; echo @@exit $?");
        let quoted = script.replace('\'', r"'\''");
        let group = self.run(&format!("setsid sh -c '{quoted}' & echo $!"))?.parse()?;
        let job = Job { dom0: self, port, group, stream };
        output.until(|line| line.ends_with("@@open"))?;
        Ok((job, output))
    }

    /// Runs one line of shell that may take minutes, and returns its output if it succeeds.
    pub fn run_long(&self, line: &str) -> Result<String> {
        let (_job, output) = self.spawn(line)?;
        let mut lines = output.until(|line| line.starts_with("@@exit "))?;
        ensure!(lines.pop().is_some_and(|last| last == "@@exit 0"), "`{line}` failed: {lines:?}");
        Ok(lines.join("\n"))
    }

    /// Copies a file of dom0's to this host.
    pub fn fetch(&self, file: &str, into: &Path) -> Result<()> {
        let size = self.run(&format!("stat -c %s {file}"))?.parse()?;
        let port = self.free_ports.borrow_mut().pop_front().context("dom0 has no free port")?;
        let stream = self.machine.connect(port)?;
        stream.set_read_timeout(Some(self.machine.patience()))?;
        let copy = format!("dd if={file} bs=32k {} 2>/dev/null", self.machine.redirections(port));
        let group = self.run(&format!("setsid {copy} & echo $!"))?.parse()?;
        let job = Job { dom0: self, port, group, stream };
        let copied = io::copy(&mut (&job.stream).take(size), &mut File::create(into)?)?;
        ensure!(copied == size, "only {copied} of the {size} bytes of {file} came");
        Ok(())
    }
}

impl Job<'_> {
    /// The id of the process that the command's shell has started, once it has.
    pub fn pid(&self) -> Result<u32> {
        let children = format!("cat /proc/{0}/task/{0}/children", self.group);
        Ok(self.dom0.run(&children)?.parse()?)
    }

    /// Sends that process a signal, such as `INT`.
    pub fn signal(&self, name: &str) -> Result<()> {
        self.dom0.run(&format!("kill -{name} {}", self.pid()?)).map(drop)
    }

    /// Gives the command a line of input.
    pub fn send(&self, line: &str) -> Result<()> {
        Ok((&self.stream).write_all(format!("{line}\n").as_bytes())?)
    }
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        let _ = self.dom0.run(&format!("kill -KILL -{} 2>/dev/null; true", self.group));
        let _ = self.stream.shutdown(Shutdown::Both);
        self.dom0.free_ports.borrow_mut().push_back(self.port);
    }
}
