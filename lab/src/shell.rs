//! The shell that process 1 of each lab guest offers.

use std::cell::RefCell;
use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::lines::Lines;

const LOG_TAIL: usize = 4000;

/// Runs commands in a guest.
pub struct Shell {
    input: RefCell<Box<dyn Write + Send>>,
    pub(crate) output: Lines,
    /// The emulator's folder, whose logs explain a failure.
    logs: PathBuf,
}

impl Shell {
    pub(crate) fn new(
        input: impl Write + Send + 'static,
        output: Lines,
        logs: impl Into<PathBuf>,
    ) -> Self {
        Self { input: RefCell::new(Box::new(input)), output, logs: logs.into() }
    }

    /// Waits for the current boot to reach its shell.
    pub fn wait_for_shell(&self) -> Result<()> {
        let is_ready = |line: &str| line.ends_with("@@ready");
        let lines = (self.output.until(|line| is_ready(line) || line.contains("Kernel panic")))
            .with_context(|| self.diagnosis())?;
        ensure!(lines.last().is_some_and(|line| is_ready(line)), "the guest panicked: {lines:#?}");
        Ok(())
    }

    /// Runs one line of shell in the guest, and returns its output if it succeeds.
    pub fn run(&self, line: &str) -> Result<String> {
        self.run_within(self.output.patience, line)
    }

    /// The same, for a line that may take an hour. Nothing else is run meanwhile.
    pub fn run_slowly(&self, line: &str) -> Result<String> {
        self.run_within(Duration::from_secs(3600), line)
    }

    fn run_within(&self, patience: Duration, line: &str) -> Result<String> {
        let mut lines = self.exchange_within(patience, line, "@@done ")?;
        let status = lines.pop().unwrap_or_default();
        let output = lines.join("\n").trim_end().to_owned();
        ensure!(status == "@@done 0", "`{line}` failed in the guest: {output}");
        Ok(output)
    }

    /// Starts a process of this name that only sleeps, and returns its pid.
    pub fn start_idle(&self, name: &str) -> Result<u32> {
        Ok(self.run(&format!("workload idle 1 {name}"))?.parse()?)
    }

    /// The size of the guest's pages.
    pub fn page_size(&self) -> Result<u64> {
        Ok(self.run("awk '/^KernelPageSize/ {print $2 * 1024; exit}' /proc/1/smaps")?.parse()?)
    }

    /// Sends a line of shell that may never end.
    pub fn send(&self, line: &str) -> Result<()> {
        Ok(self.input.borrow_mut().write_all(format!("@@run {line}\n").as_bytes())?)
    }

    /// Sends a command, and returns the lines up to the one that has `end` in it.
    pub(crate) fn exchange(&self, command: &str, end: &str) -> Result<Vec<String>> {
        self.exchange_within(self.output.patience, command, end)
    }

    fn exchange_within(&self, patience: Duration, command: &str, end: &str) -> Result<Vec<String>> {
        loop {
            self.send(command)?;
            let lines =
                (self.output.within(patience, |line| line.contains(end) || line == "@@again"))
                    .with_context(|| format!("{command}: {}", self.diagnosis()))?;
            if lines.last().is_some_and(|line| line != "@@again") {
                return Ok(lines);
            }
        }
    }

    pub(crate) fn diagnosis(&self) -> String {
        let read = |name| {
            let bytes = fs::read(self.logs.join(name)).unwrap_or_default();
            String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(LOG_TAIL)..]).into_owned()
        };
        format!("the emulator said {:?}, and the console {:?}", read("stderr"), read("console"))
    }
}
