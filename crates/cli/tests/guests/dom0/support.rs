//! Runs the command in dom0.

use std::ops::{Deref, DerefMut};

use exoscope_lab::Shell;
use exoscope_lab::xen::{Dom0, Job};
use serde_json::Value;

use crate::support::{Outcome, Records, Result};

/// Leaves out the checks that read megabytes, which takes long under two layers of emulation.
pub const LIGHT: &str =
    "--skip kernel-text,kernel-rodata,function-pointer,tracing-hook,unowned-code";

/// Runs `exoscope WORDS`.
pub fn run(shell: &Shell, words: &str) -> Outcome {
    outcome(shell, &format!("exoscope {words}"))
}

pub fn outcome(shell: &Shell, line: &str) -> Outcome {
    let text = shell
        .run(&format!("{{ {line}; }} 2>/tmp/errors; echo \"@@$?@@\"; cat /tmp/errors"))
        .unwrap();
    let [stdout, status, stderr] = text.splitn(3, "@@").collect::<Vec<_>>()[..] else {
        panic!("{text}")
    };
    Outcome {
        status: status.parse().ok(),
        stdout: stdout.into(),
        stderr: stderr.trim_start().into(),
    }
}

/// `exoscope watch --json`, running in dom0. A warning is no record, and so fails the test.
pub struct Watching<'a> {
    dom0: &'a Dom0,
    pub job: Job<'a>,
    records: Records,
}

impl<'a> Watching<'a> {
    pub fn start(dom0: &'a Dom0, words: &str) -> Result<Self> {
        Self::with_every_check(dom0, &format!("{LIGHT} {words}"))
    }

    pub fn with_every_check(dom0: &'a Dom0, words: &str) -> Result<Self> {
        let (job, lines) = dom0.spawn(&format!("exoscope watch --json {words}"))?;
        Ok(Self { dom0, job, records: Records::new(lines) })
    }

    pub fn attached(dom0: &'a Dom0, words: &str) -> Result<Self> {
        let mut watching = Self::start(dom0, words)?;
        watching.next("attached")?;
        Ok(watching)
    }

    /// The kinds of record so far, less those of processes.
    pub fn story(&self) -> Vec<&str> {
        let kinds = self.seen.iter().map(|record| record["kind"].as_str().unwrap());
        kinds.filter(|kind| !kind.starts_with("process-")).collect()
    }

    /// The rights and the size of each of its mappings of guests.
    pub fn mappings(&self) -> Result<Vec<(String, u64)>> {
        let maps = self.dom0.run(&format!("cat /proc/{}/maps", self.job.pid()?))?;
        let parse = |line: &str| {
            let words: Vec<&str> = line.split([' ', '-']).collect();
            let [start, end] =
                [words[0], words[1]].map(|word| u64::from_str_radix(word, 16).unwrap());
            (line.split(' ').nth(1).unwrap().to_owned(), end - start)
        };
        Ok(maps.lines().filter(|line| line.ends_with("/privcmd")).map(parse).collect())
    }

    /// Waits for its last record, and expects it to succeed.
    pub fn end(&mut self) -> Result<Value> {
        let last = self.next("detached")?;
        assert_eq!(self.lines.until(|_| true)?, ["@@exit 0"]);
        Ok(last)
    }

    pub fn stop(&mut self) -> Result {
        self.job.signal("TERM")?;
        self.end().map(drop)
    }
}

impl Deref for Watching<'_> {
    type Target = Records;

    fn deref(&self) -> &Records {
        &self.records
    }
}

impl DerefMut for Watching<'_> {
    fn deref_mut(&mut self) -> &mut Records {
        &mut self.records
    }
}
