//! What a running service tells `top`. Hosts of several releases answer together, so only add fields.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Level, Record};

/// What can be asked.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "ask", rename_all = "lowercase")]
pub(crate) enum Question {
    Host,
    Guest {
        key: String,
    },
    /// Puts this many test findings into the spool. Only the host's own socket takes it.
    Drill {
        count: u64,
    },
}

/// One host.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct HostStatus {
    /// Its name.
    pub host: String,
    /// The share of a core that it may use.
    pub budget: Option<f64>,
    /// The share that it has used of late.
    pub usage: f64,
    /// Whether it has said that it cannot keep the longest delays.
    pub is_behind: bool,
    /// Why some guests cannot even be listed.
    pub problem: Option<String>,
    /// Its guests.
    pub guests: Vec<GuestStatus>,
    /// How many more the configuration leaves out.
    pub left_out: usize,
    /// Its sinks.
    pub sinks: Vec<SinkStatus>,
}

/// How well a guest is seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// No kernel runs yet.
    #[default]
    Booting,
    /// All is well.
    Watched,
    /// It is watched, and stands still.
    Paused,
    /// It cannot be read.
    Uncovered,
    /// Its machine has ended.
    #[serde(other)]
    Away,
}

impl Phase {
    /// All of them.
    pub const ALL: [Self; 5] =
        [Self::Booting, Self::Watched, Self::Paused, Self::Uncovered, Self::Away];

    /// Its name in metrics.
    pub fn as_str(self) -> &'static str {
        ["booting", "watched", "paused", "uncovered", "away"][self as usize]
    }
}

/// One guest.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct GuestStatus {
    /// What tells it from the host's others.
    pub key: String,
    /// The hypervisor's name for it.
    pub vm: String,
    /// What opens it.
    pub target: String,
    /// How well it is seen.
    pub state: Phase,
    /// Why it is not covered.
    pub reason: Option<String>,
    /// Its kernel's release.
    pub kernel: Option<String>,
    /// How many processes it has.
    pub processes: u64,
    /// How many findings are open.
    pub findings: usize,
    /// The gravest of them.
    pub severity: Option<Level>,
    /// The share of a core that watching it has taken of late.
    pub usage: f64,
    /// The seconds between its sweeps.
    pub interval: f64,
    /// Whether a check is past its longest delay.
    pub is_late: bool,
    #[serde(skip)]
    pub(crate) totals: Totals,
}

/// What only the metrics show of a guest.
#[derive(Clone, Debug, Default)]
pub(crate) struct Totals {
    pub sweeps: u64,
    pub cpu_seconds: f64,
    pub failures: u64,
    pub dropped: u64,
    /// By check: its delay now, and its longest, in seconds.
    pub delays: Vec<(&'static str, f64, f64)>,
    /// By check and severity.
    pub raised: BTreeMap<(&'static str, Level), u64>,
    pub open: [u64; Level::ALL.len()],
}

/// One sink.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SinkStatus {
    /// Its name.
    pub name: String,
    /// Why its last delivery failed.
    pub problem: Option<String>,
    /// How many records wait for it.
    pub waiting: u64,
    /// How many it has taken since the service started.
    pub delivered: u64,
    /// How many it will never get, over the same time.
    pub dropped: u64,
}

/// One guest, in full.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct GuestDetail {
    /// Its gravest open findings.
    pub findings: Vec<Record>,
    /// Its newest processes.
    pub processes: Vec<ProcessRow>,
}

/// One process. Its texts are escaped.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct ProcessRow {
    pub pid: u32,
    pub ppid: Option<u32>,
    pub uid: Option<u32>,
    pub state: char,
    pub rss_bytes: Option<u64>,
    pub name: String,
    /// Nothing for a kernel thread.
    pub command: Option<String>,
}
