//! Sweeps one guest at the pace that the board says.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use exoscope::{CheckOptions, Event, Process};
use exoscope_detect::{Progress, Watcher};
use exoscope_sources::Borrower;
use rustix::event::{PollFd, PollFlags, poll};
use serde_json::json;

use super::{Supervisor, Worded, broken};
use crate::Error;
use crate::board::Board;
use crate::config::Settings;
use crate::protocol::{Effort, MAX_ROWS, Order, Report};
use crate::status::ProcessRow;
use crate::tempo::Tempo;

const WHILE_BOOTING: Duration = Duration::from_secs(1);
const WHILE_IN_DOUBT: Duration = Duration::from_millis(50);
/// From this interval up, a sweep waits for the next check or hurries to it, and so saves a waking.
const LONG_INTERVAL: Duration = Duration::from_millis(250);
/// A hang of an idle guest takes ten seconds to show, and a fold two more.
const SETTLED_AFTER: Duration = Duration::from_secs(13);
/// A guest that is saved or has moved is found again if it ever comes back.
const LONGEST_ABSENCE: Duration = Duration::from_secs(65);
const BETWEEN_SAVES: Duration = Duration::from_secs(60);
const BETWEEN_OPENINGS: Duration = Duration::from_secs(3);
const SHOWN_COMMAND: usize = 160;

pub(super) struct Watching {
    supervisor: Arc<Supervisor>,
    borrower: Borrower,
    board: Board,
    watcher: Watcher,
    tempo: Tempo,
    boot_timeout: Duration,
    render: fn(&Event) -> Option<Worded>,
    /// When it last began or ceased to watch a kernel or to wait for a machine, or was paused without one.
    since: Instant,
    /// Whether it watched a kernel after the last sweep, and whether it waited for a machine.
    stage: (bool, bool),
    has_attached: bool,
    is_paused: bool,
    /// Whether every check has covered its ground in this boot, and whether that has been told.
    is_covered: bool,
    is_settled: bool,
    saved_at: Option<Instant>,
    opened_at: Instant,
    wants_opening: bool,
}

impl Watching {
    pub fn new(
        supervisor: Arc<Supervisor>,
        borrower: Borrower,
        board: Board,
        settings: Settings,
        (options, profile): (CheckOptions, Option<exoscope::Profile>),
        effort: Effort,
        render: fn(&Event) -> Option<Worded>,
    ) -> Result<Self, Error> {
        let patience =
            if effort == Effort::Patient { settings.boot_timeout } else { Duration::ZERO };
        let mut watcher =
            Watcher::new(borrower.open().map_err(broken)?, settings.interval, patience, options);
        watcher.archive = Some(supervisor.clone());
        watcher.profile = profile;
        watcher.may_scan = effort != Effort::Quick;
        Ok(Self {
            supervisor,
            borrower,
            board,
            watcher,
            tempo: Tempo::new(&settings),
            boot_timeout: settings.boot_timeout,
            render,
            since: Instant::now(),
            stage: (false, false),
            has_attached: false,
            is_paused: false,
            is_covered: false,
            is_settled: false,
            saved_at: None,
            opened_at: Instant::now(),
            wants_opening: false,
        })
    }

    pub fn run(mut self) -> Result<(), Error> {
        loop {
            let (began, stretch) = (Instant::now(), self.board.stretch());
            let progress = self.sweep(stretch)?;
            if self.watcher.has_ended() {
                return Ok(());
            }
            let pause = match &progress {
                Some(progress) => self.note_progress(progress, began, stretch),
                None if self.has_left() => {
                    let reason = "it was saved or moved to another host, and has not come back";
                    self.report(("detached", json!({"reason": reason}), reason.into()));
                    return Ok(());
                }
                None => self.keep_waiting()?.mul_f64(self.tempo.overload(stretch)),
            };
            let due = if self.reopen() { began } else { began + pause };
            self.board.note_coverage(progress.as_ref().map_or(&[], |progress| &progress.covered));
            let until_next = due.saturating_duration_since(Instant::now());
            self.board.note_sweep(self.watcher.process_count(), !self.is_covered, until_next);
            if !self.obey_until(due).map_err(broken)? {
                self.watcher.save();
                return Ok(());
            }
        }
    }

    fn sweep(&mut self, stretch: f64) -> Result<Option<Progress>, Error> {
        self.watcher.set_periods(|check| self.tempo.period(check, stretch));
        let mut events = Vec::new();
        let outcome = self.watcher.sweep(&mut events);
        for event in &events {
            match event {
                Event::Attached { .. } => (self.has_attached, self.watcher.may_scan) = (true, true),
                Event::Rebooted => self.is_paused = false,
                Event::Paused { .. } | Event::Resumed => self.is_paused = event != &Event::Resumed,
                // What it rests on must be there after a kill.
                Event::Finding(_) => self.saved_at = None,
                _ => {}
            }
        }
        let progress = self.watcher.progress();
        let stage = (progress.is_some(), self.watcher.is_away());
        if std::mem::replace(&mut self.stage, stage) != stage {
            (self.since, self.is_covered) = (Instant::now(), false);
        }
        if progress.is_some() && self.saved_at.is_none_or(|then| then.elapsed() >= BETWEEN_SAVES) {
            self.watcher.save();
            self.saved_at = Some(Instant::now());
            release_free_memory();
        }
        for event in &events {
            let worded = match event {
                Event::Warning(message) => {
                    Some(("warning", json!({"message": message}), message.clone()))
                }
                _ => (self.render)(event),
            };
            worded.into_iter().for_each(|worded| self.report(worded));
        }
        outcome.map_err(|error| exoscope::internal::explain(error, ""))?;
        Ok(progress)
    }

    fn report(&self, (kind, fields, words): Worded) {
        self.supervisor.tell(&Report::Event {
            kind: kind.into(),
            fields: fields.to_string(),
            words,
        });
    }

    /// Returns the time from the start of this sweep to that of the next.
    fn note_progress(&mut self, progress: &Progress, began: Instant, stretch: f64) -> Duration {
        let interval = self.tempo.interval(stretch);
        if progress.is_in_doubt {
            return interval.min(WHILE_IN_DOUBT.mul_f64(self.tempo.overload(stretch)));
        }
        if !std::mem::replace(&mut self.is_covered, true) {
            self.saved_at = None;
        }
        if !self.is_settled && self.since.elapsed() >= SETTLED_AFTER {
            (self.is_settled, self.saved_at) = (true, None);
            self.supervisor.tell(&Report::Settled);
        }
        match progress.next_due.map(|due| due.saturating_duration_since(began)) {
            Some(due) if interval >= LONG_INTERVAL && due < interval * 3 / 2 => due,
            _ if stretch > 1.0 => interval.mul_f64(0.9 + 0.2 * fastrand::f64()),
            _ => interval,
        }
    }

    /// A domain that has crashed may be kept for inspection, and has not left.
    fn has_left(&self) -> bool {
        self.watcher.is_away()
            && self.since.elapsed() > LONGEST_ABSENCE
            && self.watcher.source().check_presence().is_err()
    }

    /// The watcher gives up on a first boot by itself, but would wait for a later one for ever.
    fn keep_waiting(&mut self) -> Result<Duration, Error> {
        if self.watcher.is_away() {
            return Ok(WHILE_BOOTING);
        }
        if self.is_paused {
            self.since = Instant::now();
        }
        if self.has_attached && self.since.elapsed() > self.boot_timeout {
            let cause =
                format!("no kernel has been found in the {:?} since its reboot", self.boot_timeout);
            return Err(Error::new(cause, "look at its console; only x86-64 Linux can be read"));
        }
        // A QEMU that was only starting may have made its monitor since.
        self.wants_opening |= self.watcher.source().registers.is_none();
        Ok(WHILE_BOOTING)
    }

    /// Has the machine opened anew if its memory or its monitor may have changed. Says whether it was.
    fn reopen(&mut self) -> bool {
        self.wants_opening |= self.watcher.take_resized();
        if !self.wants_opening || self.opened_at.elapsed() < BETWEEN_OPENINGS {
            return false;
        }
        (self.wants_opening, self.opened_at) = (false, Instant::now());
        self.borrower.open().map(|source| self.watcher.replace_source(source)).is_ok()
    }

    /// Says whether to go on.
    fn obey_until(&self, due: Instant) -> io::Result<bool> {
        let input = io::stdin();
        loop {
            self.borrower.rest();
            let wait = due.saturating_duration_since(Instant::now()).try_into().unwrap_or_default();
            let mut watched = [PollFd::new(&input, PollFlags::IN)];
            if rustix::io::retry_on_intr(|| poll(&mut watched, Some(&wait)))? == 0 {
                return Ok(true);
            }
            let mut orders = [0; 64];
            let count = rustix::io::read(&input, &mut orders)?;
            let has = |order: Order| orders[..count].contains(&(order as u8));
            if has(Order::ListProcesses) {
                self.supervisor.tell(&Report::Processes(
                    self.watcher.processes(MAX_ROWS).iter().map(row).collect(),
                ));
            }
            if count == 0 || has(Order::Sweep) {
                return Ok(count > 0);
            }
        }
    }
}

/// Attaching takes megabytes that are never wanted again, and glibc would keep them.
fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    #[allow(unsafe_code)]
    // SAFETY: it touches only memory that is free.
    unsafe {
        libc::malloc_trim(0)
    };
}

fn row(process: &Process) -> ProcessRow {
    let command = process.command_line.as_ref().map(ToString::to_string).unwrap_or_default();
    ProcessRow {
        pid: process.pid,
        ppid: process.ppid,
        uid: process.uid,
        state: process.state.letter(),
        rss_bytes: process.resident_bytes,
        name: process.name.to_string(),
        command: (!process.kernel_thread).then(|| command.chars().take(SHOWN_COMMAND).collect()),
    }
}
