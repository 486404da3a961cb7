//! The guest's own account of itself.

use std::collections::HashMap;

use anyhow::{Context, Result};

use crate::Shell;

/// Prints each task but its own, which starts only after the shell has listed the others.
const LIST_TASKS: &str = concat!(
    "awk 'BEGIN { for (i = 1; i < ARGC; i++) { ",
    r#"line = ""; status = ARGV[i] "/status"; stat = ARGV[i] "/stat"; "#,
    r#"while ((getline <status) > 0) if (/^(Tgid|Uid|Gid|VmRSS):/) line = line " " $1 " " $2 " " ($3 + 0); "#,
    r#"if ((getline <stat) > 0) print line "|" $0; "#,
    "close(status); close(stat) } }' /proc/[0-9]*/task/*",
);

/// A thread, as `/proc/PID/task/TID` shows it.
#[derive(Clone, Debug)]
pub struct ProcTask {
    /// The thread's id.
    pub tid: u64,
    /// Its process's id.
    pub pid: u64,
    /// Its parent's id.
    pub ppid: u64,
    /// The real user id.
    pub uid: u64,
    /// The effective user id.
    pub euid: u64,
    /// The real group id.
    pub gid: u64,
    /// Its name.
    pub name: String,
    /// The letter for its state.
    pub state: String,
    /// How many threads its process has.
    pub threads: u64,
    /// When it started, in hundredths of a second since boot.
    pub start_ticks: u64,
    /// Its address space, in bytes.
    pub virtual_bytes: u64,
    /// Its resident memory, in bytes.
    pub resident_bytes: u64,
}

/// A line of `/proc/modules`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProcModule {
    /// Its name.
    pub name: String,
    /// Its size in bytes.
    pub size: u64,
    /// Where its code starts, as hex with `0x`.
    pub address: String,
}

impl Shell {
    /// Every thread in the guest's `/proc`.
    pub fn tasks(&self) -> Result<Vec<ProcTask>> {
        // A worker thread may end between the listing and the reading.
        Ok(self.run(LIST_TASKS)?.lines().filter_map(parse_task).collect())
    }

    /// Every module in the guest's `/proc/modules`.
    pub fn modules(&self) -> Result<Vec<ProcModule>> {
        let parse = |line: &str| {
            let fields: Vec<&str> = line.split(' ').collect();
            let address = fields.get(5)?.to_string();
            Some(ProcModule { name: fields[0].into(), size: fields[1].parse().ok()?, address })
        };
        self.run("cat /proc/modules")?
            .lines()
            .map(|line| parse(line).context(line.to_owned()))
            .collect()
    }
}

fn parse_task(line: &str) -> Option<ProcTask> {
    let (status, stat) = line.split_once('|')?;
    let words: Vec<&str> = status.split_whitespace().collect();
    let status: HashMap<&str, &[&str]> = words.chunks(3).map(|row| (row[0], &row[1..])).collect();
    let status = |key: &str, column: usize| status.get(key)?[column].parse::<u64>().ok();
    let (tid, stat) = stat.split_once(" (")?;
    let (name, stat) = stat.rsplit_once(") ")?;
    let fields: Vec<&str> = stat.split(' ').collect();
    // Numbered as in proc_pid_stat(5).
    let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
    Some(ProcTask {
        tid: tid.parse().ok()?,
        pid: status("Tgid:", 0)?,
        ppid: field(4)?,
        uid: status("Uid:", 0)?,
        euid: status("Uid:", 1)?,
        gid: status("Gid:", 0)?,
        name: name.to_owned(),
        state: fields[0].to_owned(),
        threads: field(20)?,
        start_ticks: field(22)?,
        virtual_bytes: field(23)?,
        resident_bytes: status("VmRSS:", 0).unwrap_or(0) * 1024,
    })
}
