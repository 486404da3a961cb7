//! What the supervisor knows of one guest. Its keeper and the other threads meet here.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::Write;
use std::process::ChildStdin;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nix::time::ClockId;
use rustix::process::{Pid, Signal, kill_process};

use crate::board::Board;
use crate::config::{Config, Names, Settings};
use crate::protocol::Order;
use crate::record::Subject;
use crate::status::{GuestDetail, GuestStatus, Phase, ProcessRow};
use crate::tempo::Tempo;
use crate::{Record, lock};

const LISTING_PATIENCE: Duration = Duration::from_millis(700);
/// A listing is not in the worker's gift to refuse, so askers cannot have them any faster.
const LISTING_HOLDS: Duration = Duration::from_millis(500);
const SHOWN_FINDINGS: usize = 64;

pub(crate) struct Guest {
    pub key: String,
    pub origin: Origin,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    Qemu,
    Xen,
    /// The user has named it, so it is tried for as long as the service runs.
    Named,
}

/// Why a keeper ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum End {
    Gone,
    Excluded,
    Stopped,
}

#[derive(Default)]
pub(crate) struct State {
    pub target: OsString,
    pub subject: Subject,
    pub id: Option<String>,
    /// The fields that its keeper and the pacer keep up.
    pub status: GuestStatus,
    /// Whether it is listed, but is no guest any more.
    pub is_defunct: bool,
    pub open: BTreeMap<String, Record>,
    pub worker: Option<Worker>,
    pub end: Option<End>,
    pub has_ended: bool,
    /// Whether its keeper should try again now.
    pub is_nudged: bool,
    pub changed_at: Option<Instant>,
    pub found_at: Option<Instant>,
    pub keeper_clock: Option<ClockId>,
    /// The processor time of its workers that have ended.
    pub spent: Duration,
    pub stretch: f64,
    pub listing: Option<(Instant, Vec<ProcessRow>)>,
}

/// A worker that has not been reaped, so that its process id is still its own.
pub(crate) struct Worker {
    pub pid: Pid,
    pub clock: Option<ClockId>,
    pub board: Board,
    pub settings: Settings,
    pub tempo: Tempo,
    /// Dropping it tells the worker to stop.
    pub orders: Option<ChildStdin>,
    pub is_stuck: bool,
}

pub(crate) fn cpu_time(clock: Option<ClockId>) -> Duration {
    clock.and_then(|clock| clock.now().ok()).map_or(Duration::ZERO, Into::into)
}

impl Worker {
    pub fn order(&self, order: Order) {
        // The pipe does not block, and one that is full holds this order already.
        let _ = self.orders.as_ref().map(|mut pipe| pipe.write(&[order as u8]));
    }

    pub fn kill(&self) {
        let _ = kill_process(self.pid, Signal::KILL);
    }
}

impl State {
    pub fn names(&self) -> Names {
        let Subject { name, uuid } = self.subject.clone();
        Names { name, ids: uuid.into_iter().chain(self.id.clone()).collect() }
    }

    /// How the configuration says to watch it, if at all.
    pub fn settings(&self, config: &Config) -> Option<Settings> {
        config.settings(&self.names())
    }

    /// Has its worker save and stop. Its keeper then starts another, unless it is to end.
    pub fn dismiss_worker(&mut self) {
        self.worker.iter_mut().for_each(|worker| worker.orders = None);
    }
}

impl Guest {
    pub fn new(key: String, origin: Origin, state: State) -> Self {
        Self { key, origin, state: state.into(), changed: Condvar::new() }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Makes a change that somebody may be waiting for.
    pub fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let outcome = change(&mut self.state());
        self.changed.notify_all();
        outcome
    }

    pub fn wait(
        &self,
        patience: Duration,
        is_ready: impl Fn(&State) -> bool,
    ) -> MutexGuard<'_, State> {
        let waited =
            self.changed.wait_timeout_while(self.state(), patience, |state| !is_ready(state));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    pub fn end(&self, end: End) {
        self.change(|state| {
            state.end.get_or_insert(end);
            state.dismiss_worker();
        });
    }

    pub fn subject(&self) -> Subject {
        self.state().subject.clone()
    }

    pub fn status(&self) -> Option<GuestStatus> {
        let state = Some(self.state()).filter(|state| !state.is_defunct && !state.has_ended)?;
        let mut status = GuestStatus {
            key: self.key.clone(),
            vm: state.subject.name.clone(),
            target: state.target.to_string_lossy().into(),
            findings: state.open.len(),
            severity: state.open.values().filter_map(Record::level).max(),
            ..state.status.clone()
        };
        state
            .open
            .values()
            .filter_map(Record::level)
            .for_each(|level| status.totals.open[level as usize] += 1);
        if let Some(Worker { board, tempo, .. }) = &state.worker {
            status.totals.sweeps = status.totals.sweeps.saturating_add(board.sweeps());
            (status.processes, status.interval) =
                (board.processes(), tempo.interval(state.stretch).as_secs_f64());
            let delays = Vec::from_iter(board.delays());
            let delay = |(check, longest): (exoscope::CheckName, Duration)| {
                let (_, now) = delays.iter().find(|delay| delay.0 == check)?;
                Some((check.as_str(), now.as_secs_f64(), longest.as_secs_f64()))
            };
            status.totals.delays = tempo.promises().filter_map(delay).collect();
        }
        Some(status)
    }

    /// Waits a moment for its worker to list its processes.
    pub fn detail(&self) -> GuestDetail {
        let is_fresh = |state: &State| {
            state.listing.as_ref().is_some_and(|(time, _)| time.elapsed() < LISTING_HOLDS)
        };
        let state = self.state();
        let is_live = matches!(state.status.state, Phase::Watched | Phase::Paused);
        state
            .worker
            .as_ref()
            .filter(|_| is_live && !is_fresh(&state))
            .inspect(|worker| worker.order(Order::ListProcesses));
        drop(state);
        let state = self.wait(LISTING_PATIENCE, |state| !is_live || is_fresh(state));
        let mut findings = Vec::from_iter(state.open.values());
        findings.sort_by_key(|finding| Reverse((finding.level(), finding.text("time"))));
        GuestDetail {
            findings: findings.into_iter().take(SHOWN_FINDINGS).cloned().collect(),
            processes: state
                .listing
                .iter()
                .filter(|_| is_live)
                .flat_map(|(_, rows)| rows.clone())
                .collect(),
        }
    }
}
