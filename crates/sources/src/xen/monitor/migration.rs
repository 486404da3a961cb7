//! Sees a live migration coming. Xen gives no warning, and crashes a domain that has views once it
//! starts to log dirty pages. But `xl` first spends a while on reaching the other host.

use std::fs;

use procfs::process::all_processes;

use crate::xen::store;

/// A new process may take this many looks to become `xl`.
const LOOKS: u8 = 3;

/// Looks out for `xl migrate` on one domain.
pub struct Lookout {
    id: u16,
    /// The id of dom0's newest process.
    newest: Option<u32>,
    looks_left: u8,
}

impl Lookout {
    pub(in crate::xen) fn new(id: u16) -> Self {
        Self { id, newest: None, looks_left: LOOKS }
    }

    /// Whether it runs. This is cheap while dom0 starts no process.
    pub fn sees_migration(&mut self) -> bool {
        let load = fs::read_to_string("/proc/loadavg").unwrap_or_default();
        let newest = load.split_whitespace().last().and_then(|pid| pid.parse().ok());
        if std::mem::replace(&mut self.newest, newest) != newest {
            self.looks_left = LOOKS;
        }
        let Some(left) = self.looks_left.checked_sub(1) else { return false };
        self.looks_left = left;
        let is_ours = |word: &String| {
            *word == self.id.to_string()
                || matches!(store::guest(self.id), Ok(Some(guest)) if guest.name == *word)
        };
        let processes = all_processes().into_iter().flatten().flatten();
        processes.filter_map(|process| process.cmdline().ok()).any(|words| {
            words.first().is_some_and(|program| program.rsplit('/').next() == Some("xl"))
                && words.iter().any(|word| word == "migrate" || word == "remus")
                && words.iter().any(is_ours)
        })
    }
}
