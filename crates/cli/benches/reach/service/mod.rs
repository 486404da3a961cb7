//! What the service costs and keeps to. Costs are the host kernel's figures, and not the service's own.

mod budget;
mod fleet;
mod hour;

use std::ffi::OsStr;
use std::fs;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use exoscope_lab::Lines;
use procfs::process::{Process, all_processes};
use serde_json::Value;
use tempfile::TempDir;

pub use self::budget::{twenty_guests, two_hundred_images};
pub use self::fleet::{IN_NAMESPACE, in_namespace, ten_hosts};
pub use self::hour::an_hour;
use crate::PROGRAM;
use crate::measure::cpu_time;

/// A watch, which ends when this is dropped.
struct Running {
    process: Child,
    records: Lines,
    log: Lines,
    folder: TempDir,
}

impl Running {
    /// The service, under a command such as `env`. It leaves alone every guest that is not this run's.
    fn service(under: &[&str], settings: &str, targets: &[PathBuf]) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let config = folder.path().join("exoscope.toml");
        let own = format!(
            "[[guests]]\nwatch = false\n[[guests]]\nmatch = ['lab-{}-*', '*/lab-image-*']\nwatch = true",
            std::process::id()
        );
        fs::write(&config, format!("state = 'state'\nmetrics = '127.0.0.1:0'\n{settings}\n{own}"))?;
        let mut command = Command::new(under[0]);
        command
            .args(&under[1..])
            .args([PROGRAM, "watch", "--json", "--config"])
            .arg(config)
            .args(targets);
        Self::start(&mut command, folder)
    }

    /// One process with a thread for each guest, at full pace.
    fn plain(targets: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<Self> {
        Self::start(
            Command::new(PROGRAM).args(["watch", "--json"]).args(targets),
            tempfile::tempdir()?,
        )
    }

    fn start(command: &mut Command, folder: TempDir) -> Result<Self> {
        let mut process = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let records = Lines::new(process.stdout.take().context("no output")?);
        let log = Lines::new(process.stderr.take().context("no output")?);
        Ok(Self { process, records, log, folder })
    }

    fn metrics_address(&self) -> Result<String> {
        let line =
            self.log.until(|line| line.starts_with("Metrics are at"))?.pop().unwrap_or_default();
        Ok(line.split('/').nth(2).context("no address")?.into())
    }

    fn next(&self, kind: &str) -> Result<Value> {
        let line =
            self.records.until(|line| line.starts_with(&format!(r#"{{"kind":"{kind}""#)))?.pop();
        Ok(serde_json::from_str(&line.unwrap_or_default())?)
    }

    fn attached(self, count: usize) -> Result<Self> {
        (0..count).try_for_each(|_| self.next("attached").map(drop)).map(|()| self)
    }

    /// Another command, with its configuration.
    fn command(&self, words: &str) -> Command {
        let mut command = Command::new(PROGRAM);
        command
            .args(words.split(' '))
            .arg("--config")
            .arg(self.folder.path().join("exoscope.toml"));
        command
    }

    /// It, and its workers.
    fn processes(&self) -> Result<Vec<Process>> {
        let pid = self.process.id() as i32;
        let is_own = |process: &Process| {
            process.pid == pid || process.stat().is_ok_and(|stat| stat.ppid == pid)
        };
        Ok(all_processes()?.flatten().filter(is_own).collect())
    }

    /// In percent of a core.
    fn share(&self, span: Duration) -> Result<f64> {
        let processes = self.processes()?;
        let total = || {
            processes.iter().map(|process| cpu_time(process.pid as u32)).sum::<Result<Duration>>()
        };
        let (start, before) = (Instant::now(), total()?);
        sleep(span);
        Ok(100.0 * (total()? - before).div_duration_f64(start.elapsed()))
    }

    /// In MiB: heaps and stacks, and once each what the processes share in memory.
    fn heap(&self) -> Result<f64> {
        let of_process = |process: &Process| {
            let maps = process.smaps_rollup().ok()?.memory_map_rollup;
            let sizes = &maps.iter().next()?.extension.map;
            Some(sizes.get("Pss_Anon")? + sizes.get("Pss_Shmem")?)
        };
        Ok(self.processes()?.iter().filter_map(of_process).sum::<u64>() as f64 / f64::from(1 << 20))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
