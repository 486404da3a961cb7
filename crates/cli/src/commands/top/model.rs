//! What `top` knows, and where its user is.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use exoscope_service::status::{GuestDetail, GuestStatus, HostStatus, Phase};
use wildmatch::WildMatch;

/// One answer may come too late to be counted.
const SILENT_AFTER_ROUNDS: u32 = 2;

#[derive(Clone, PartialEq, Eq)]
pub struct GuestId {
    pub host: String,
    pub key: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pane {
    Guests,
    Findings,
    Processes,
}

pub struct Host {
    pub status: HostStatus,
    missed_rounds: u32,
}

pub struct Model {
    pattern: WildMatch,
    /// Whether no service runs, so that `top` does the watching.
    pub is_alone: bool,
    /// One that stops answering stays, since that is news.
    pub hosts: BTreeMap<String, Host>,
    pub problem: Option<String>,
    pub chosen: Option<GuestId>,
    /// Until the user chooses, the first guest is shown, whichever that becomes.
    has_chosen: bool,
    pub detail: GuestDetail,
    pub pane: Pane,
    /// The first finding and the first process in sight.
    pub first_finding: usize,
    pub first_process: usize,
}

impl Host {
    pub fn is_silent(&self) -> bool {
        self.missed_rounds >= SILENT_AFTER_ROUNDS
    }
}

impl Model {
    pub fn new(pattern: &str, is_alone: bool) -> Self {
        Self {
            pattern: WildMatch::new(pattern),
            is_alone,
            hosts: BTreeMap::new(),
            problem: None,
            chosen: None,
            has_chosen: false,
            detail: GuestDetail::default(),
            pane: Pane::Guests,
            first_finding: 0,
            first_process: 0,
        }
    }

    /// Those that need attention come first.
    pub fn guests(&self) -> impl Iterator<Item = (&Host, &GuestStatus)> {
        let all = self
            .hosts
            .values()
            .flat_map(|host| host.status.guests.iter().map(move |guest| (host, guest)));
        let is_wanted = |(host, guest): &(&Host, &GuestStatus)| {
            self.pattern.matches(&guest.vm) || self.pattern.matches(&host.status.host)
        };
        let mut guests = Vec::from_iter(all.filter(is_wanted));
        guests.sort_by_key(|&(host, guest)| {
            let is_unseen = host.is_silent() || guest.state == Phase::Uncovered;
            (Reverse((guest.severity, is_unseen)), &host.status.host, &guest.vm, &guest.key)
        });
        guests.into_iter()
    }

    /// Where the chosen guest is in that order.
    pub fn position(&self) -> Option<usize> {
        let id = self.chosen.as_ref()?;
        self.guests().position(|(host, guest)| host.status.host == id.host && guest.key == id.key)
    }

    pub fn take_hosts(&mut self, answers: Vec<HostStatus>) {
        self.problem = None;
        self.hosts.values_mut().for_each(|host| host.missed_rounds += 1);
        self.hosts.extend(
            answers
                .into_iter()
                .map(|status| (status.host.clone(), Host { status, missed_rounds: 0 })),
        );
        self.choose(self.position().filter(|_| self.has_chosen).unwrap_or(0));
    }

    pub fn take_problem(&mut self, problem: String) {
        self.take_hosts(Vec::new());
        self.problem = Some(problem);
    }

    pub fn take_detail(&mut self, id: &GuestId, detail: GuestDetail) {
        if self.chosen.as_ref() == Some(id) {
            self.first_finding = moved(self.first_finding, 0, detail.findings.len());
            self.first_process = moved(self.first_process, 0, detail.processes.len());
            self.detail = detail;
        }
    }

    pub fn next_pane(&mut self) {
        self.has_chosen = true;
        self.pane = match self.pane {
            Pane::Guests => Pane::Findings,
            Pane::Findings => Pane::Processes,
            Pane::Processes => Pane::Guests,
        };
    }

    pub fn step(&mut self, by: isize) {
        self.has_chosen = true;
        match self.pane {
            Pane::Guests => {
                self.choose(moved(self.position().unwrap_or(0), by, self.guests().count()))
            }
            Pane::Findings => {
                self.first_finding = moved(self.first_finding, by, self.detail.findings.len())
            }
            Pane::Processes => {
                self.first_process = moved(self.first_process, by, self.detail.processes.len())
            }
        }
    }

    fn choose(&mut self, position: usize) {
        let id = self.guests().nth(position).map(|(host, guest)| GuestId {
            host: host.status.host.clone(),
            key: guest.key.clone(),
        });
        if id != self.chosen {
            (self.chosen, self.detail, self.first_finding, self.first_process) =
                (id, GuestDetail::default(), 0, 0);
        }
    }
}

fn moved(position: usize, by: isize, count: usize) -> usize {
    position.saturating_add_signed(by).min(count.saturating_sub(1))
}
