//! A study's raw results: a line of JSON for each, saved as it comes.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::{quoted, quoted_path};
use crate::monitor::Tally;
use crate::xentrace::Totals;
use crate::{Error, Mode, Result, Workload};

const FILE: &str = "raw.jsonl";
const FORMAT: &str = "exoscope-overhead";
const VERSION: u32 = 1;
const MAX_LINE: u64 = 4 << 20;
const HINT: &str =
    "give a folder that `exoscope overhead` wrote; a line that is damaged can be deleted";

/// The first line.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Header {
    pub format: String,
    pub version: u32,
    pub exoscope: String,
    pub started: String,
    pub guest: String,
    /// How the guest is read.
    pub source: String,
    pub is_on_xen: bool,
    pub host: String,
    pub note: Option<String>,
    /// How long a built-in workload was to run.
    pub seconds: f64,
    pub modes: Vec<Mode>,
    pub workloads: Vec<Workload>,
}

/// Each later line.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub(crate) enum Record {
    /// How much work a workload does in each run, and how long that took in the warm-up.
    Size {
        workload: String,
        size: u64,
        seconds: f64,
    },
    /// A mode, a workload or a part of the study that could not be done.
    Skipped {
        what: String,
        cause: String,
    },
    /// The study was taken up again, and tried afresh all that it had skipped.
    Resumed {
        time: String,
    },
    /// Every step has been tried.
    Finished,
    Run(Run),
    /// How many processes of a short life were started, and how many the monitor saw.
    Probe {
        mode: String,
        started: usize,
        seen: usize,
    },
    Reboot {
        mode: String,
        answer: AfterReboot,
    },
    Trace(Trace),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Run {
    /// Runs of one workload that followed each other, one for each mode. Only those are paired.
    pub block: u64,
    pub workload: String,
    pub mode: String,
    pub value: Option<f64>,
    pub failure: Option<String>,
    pub tally: Option<Tally>,
}

/// What a monitor that stayed on through a reboot listed afterwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AfterReboot {
    /// The new boot's processes.
    Fresh,
    /// Lists that lacked them.
    Stale,
    /// Nothing.
    Silent,
}

impl AfterReboot {
    /// Its name in output.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Fresh => "fresh",
            Self::Stale => "stale",
            Self::Silent => "silent",
        }
    }
}

/// What went on while Xen was traced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Condition {
    /// Nothing.
    Idle,
    /// The monitor alone.
    Monitor,
    /// The workload alone.
    Workload,
    /// The monitor and the workload.
    Both,
}

impl Condition {
    /// Its name in output.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Idle => "idle",
            Self::Monitor => "monitor",
            Self::Workload => "workload",
            Self::Both => "both",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Trace {
    pub mode: String,
    pub condition: Condition,
    pub workload: String,
    pub seconds: f64,
    pub lists_per_second: Option<f64>,
    pub guest_id: u32,
    pub dom0: Totals,
    pub guest: Totals,
    pub warnings: Vec<String>,
}

impl Header {
    pub fn stamp() -> (String, u32) {
        (FORMAT.into(), VERSION)
    }

    /// What would make the runs of these two studies unfit to be mixed.
    fn difference(&self, other: &Self) -> Option<&'static str> {
        let differences = [
            ((&self.guest, self.is_on_xen) != (&other.guest, other.is_on_xen), "another guest"),
            (self.modes != other.modes, "other modes"),
            (self.workloads != other.workloads, "other workloads"),
            (self.seconds != other.seconds, "another --run-time"),
        ];
        differences.into_iter().find_map(|(differs, what)| differs.then_some(what))
    }
}

/// The results so far, to which one study at a time can add.
pub(crate) struct Journal {
    file: File,
    path: PathBuf,
    pub records: Vec<Record>,
    /// The header of a study that is being resumed.
    pub earlier: Option<Header>,
}

impl Journal {
    /// Starts a study in this folder, or takes up the one that is there.
    pub fn open(folder: &Path, header: &Header) -> Result<Self> {
        let path = folder.join(FILE);
        let failed = |error: io::Error| Error::writing(&path, error);
        fs::create_dir_all(folder).map_err(failed)?;
        let file =
            File::options().read(true).append(true).create(true).open(&path).map_err(failed)?;
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return Err(Error::writing(&path, "another study is writing it"));
        }
        let mut journal = Self { file, path: path.clone(), records: Vec::new(), earlier: None };
        let len = journal.file.metadata().map_err(failed)?.len();
        if len == 0 {
            return journal.write(header).map(|()| journal);
        }
        let saved = parse(&journal.file).map_err(|cause| Error::reading(&path, cause, HINT))?;
        // With no run in it, a first try that went wrong need not be kept.
        if !saved.records.iter().any(|record| matches!(record, Record::Run(_)))
            && saved.header.difference(header).is_some()
        {
            journal.file.set_len(0).map_err(failed)?;
            return journal.write(header).map(|()| journal);
        }
        if let Some(difference) = saved.header.difference(header) {
            return Err(Error::new(
                format!("{} holds a study with {difference}", quoted_path(folder)),
                "repeat that study's options to resume it, or give another folder with --out",
            ));
        }
        journal.file.set_len(saved.whole_bytes).map_err(failed)?;
        if saved.lacks_line_end {
            journal.file.write_all(b"\n").map_err(failed)?;
        }
        (journal.records, journal.earlier) = (saved.records, Some(saved.header));
        journal.add(Record::Resumed { time: header.started.clone() }).map(|()| journal)
    }

    pub fn add(&mut self, record: Record) -> Result<()> {
        self.write(&record)?;
        self.records.push(record);
        Ok(())
    }

    fn write(&mut self, line: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(line).expect("a record is plain data") + "\n";
        let written = self.file.write_all(line.as_bytes()).and_then(|()| self.file.sync_data());
        written.map_err(|error| Error::writing(&self.path, error))
    }
}

/// All that a study has saved.
pub(crate) struct Saved {
    pub header: Header,
    pub records: Vec<Record>,
    /// The number of a last line that was being written when the study ended.
    pub torn_line: Option<u64>,
    whole_bytes: u64,
    lacks_line_end: bool,
}

pub(crate) fn read(folder: &Path) -> Result<Saved> {
    let path = folder.join(FILE);
    let file = File::open(&path).map_err(|error| Error::reading(&path, error, HINT))?;
    parse(&file).map_err(|cause| Error::reading(&path, cause, HINT))
}

fn parse(file: impl Read) -> Result<Saved, String> {
    let (mut input, mut line) = (BufReader::new(file), Vec::new());
    let (mut header, mut records) = (None, Vec::new());
    let (mut torn_line, mut whole_bytes, mut lacks_line_end) = (None, 0, false);
    for number in 1.. {
        line.clear();
        let len = input
            .by_ref()
            .take(MAX_LINE)
            .read_until(b'\n', &mut line)
            .map_err(|error| error.to_string())?;
        if len == 0 {
            break;
        }
        let text = String::from_utf8_lossy(&line);
        let text = text.trim_start_matches('\u{feff}').trim();
        let is_last = !line.ends_with(b"\n") && (len as u64) < MAX_LINE;
        if !text.is_empty() && header.is_none() {
            header = Some(parse_header(text).map_err(|cause| format!("line {number}: {cause}"))?);
        } else if !text.is_empty() {
            match serde_json::from_str(text) {
                Ok(record) => records.push(record),
                Err(_) if is_last => {
                    torn_line = Some(number);
                    break;
                }
                Err(_) => return Err(format!("line {number}: it is no result: {}", quoted(text))),
            }
        }
        (whole_bytes, lacks_line_end) = (whole_bytes + len as u64, is_last);
    }
    let header = header.ok_or("line 1: it is empty")?;
    Ok(Saved { header, records, torn_line, whole_bytes, lacks_line_end })
}

fn parse_header(text: &str) -> Result<Header, String> {
    let foreign = || format!("this is not how a study starts: {}", quoted(text));
    let fields: serde_json::Value = serde_json::from_str(text).map_err(|_| foreign())?;
    match fields["version"].as_u64().filter(|_| fields["format"] == FORMAT) {
        Some(version) if version > VERSION.into() => {
            Err(format!("its format has version {version}, which only a newer exoscope reads"))
        }
        Some(_) => serde_json::from_value(fields).map_err(|_| foreign()),
        None => Err(foreign()),
    }
}
