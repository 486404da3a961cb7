//! What the supervisor and a worker say to each other, beside the loan of the guest.

use std::collections::HashSet;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::Error;
use crate::config::Settings;
use crate::status::ProcessRow;

/// How many processes a worker lists.
pub(crate) const MAX_ROWS: usize = 2000;

/// A worker's first message. The loan's socket comes with it, and then what its task needs.
#[derive(Serialize, Deserialize)]
pub(crate) struct Job {
    /// Its user and group, if it starts as root.
    pub user: (u32, u32),
    pub task: Task,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Task {
    /// With the board, and the ids of the open findings.
    Watch { settings: Settings, effort: Effort, open: HashSet<String> },
    /// With the image and the manifest, which may grow to `limit`.
    Dump { path: PathBuf, limit: u64 },
}

/// How a worker looks for its first kernel.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Effort {
    /// Everywhere, and for as long as a boot may take.
    Patient,
    /// Everywhere, once.
    Thorough,
    /// Once, and with no search of all RAM.
    Quick,
}

/// A byte on a worker's standard input. The end of that input stops it.
#[derive(Clone, Copy)]
pub(crate) enum Order {
    Sweep = 1,
    ListProcesses = 2,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Report {
    /// With its fields as JSON.
    Event {
        kind: String,
        fields: String,
        words: String,
    },
    /// By now it has raised again each finding that still holds.
    Settled,
    Processes(Vec<ProcessRow>),
    /// Answered with the entry, if there is one.
    Get(String),
    /// Answered with whether it was stored.
    Put(String, ByteBuf),
    Remove(String),
    /// This many bytes follow. Answered with a sealed file that holds the same, if any.
    Share(u64),
    /// With the image's SHA-256.
    Dumped(String),
    Failed(Error),
}
