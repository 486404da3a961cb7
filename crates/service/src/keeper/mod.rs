//! The thread that looks after one guest: it opens it, keeps a worker on it, and says when it cannot.

mod baselines;
mod child;
mod dump;
mod events;
mod pool;
mod responses;

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use exoscope::ErrorKind;
use nix::time::ClockId;
use rustix::process::Pid;
use serde_bytes::ByteBuf;
use serde_json::json;

use self::baselines::Baselines;
pub(crate) use self::baselines::discard_others;
use self::child::{Child, News};
use self::events::Events;
pub(crate) use self::pool::Pool;
use crate::board::Board;
use crate::guest::{End, Guest, Origin, Worker, cpu_time};
use crate::hub::Hub;
use crate::protocol::{Effort, MAX_ROWS, Report, Task};
use crate::record::Subject;
use crate::status::Phase;
use crate::tempo::Tempo;
use crate::{Error, tame};

/// A QEMU has no memory at first, and some that are started only answer a question and end.
const GRACE: Duration = Duration::from_secs(5);
const WHILE_STARTING: Duration = Duration::from_secs(1);
const FIRST_RETRY: Duration = Duration::from_secs(2);
const LAST_RETRY: Duration = Duration::from_secs(60);
/// A worker shares its kernel's types, names and addresses.
const SHARED_FILES: usize = 3;
const MAX_POOLED: u64 = 128 << 20;

struct Keeper {
    hub: Arc<Hub>,
    guest: Arc<Guest>,
    events: Events,
    baselines: Option<Baselines>,
    has_warned_of_baselines: bool,
    shared: VecDeque<Arc<File>>,
    /// How many workers in a row have found no kernel.
    vain_tries: u32,
}

enum Outcome {
    Dismissed,
    /// Its machine has probably ended.
    Detached,
    Unopened(exoscope::Error),
    Failed(Error),
}

/// Runs until the guest's state says to end.
pub(crate) fn keep(hub: Arc<Hub>, guest: Arc<Guest>) {
    // This is how Linux numbers the clock of one thread.
    let clock = ClockId::from_raw(!rustix::thread::gettid().as_raw_pid() << 3 | 6);
    guest.state().keeper_clock = Some(clock);
    let events = Events::new(hub.clone(), guest.clone());
    let (baselines, shared) = Default::default();
    let mut keeper = Keeper {
        hub,
        guest,
        events,
        baselines,
        has_warned_of_baselines: false,
        shared,
        vain_tries: 0,
    };
    let end = keeper.run();
    let reason = match end {
        End::Gone => "its machine has ended",
        End::Excluded => "the configuration no longer covers it",
        End::Stopped => "the watch was stopped",
    };
    let is_uncovered = keeper.guest.state().status.reason.is_some();
    if keeper.events.is_attached || is_uncovered && end != End::Stopped {
        keeper.events.detach(reason, end != End::Stopped);
    }
    keeper.baselines.filter(|_| end != End::Stopped).into_iter().for_each(Baselines::discard);
    keeper.guest.change(|state| state.has_ended = true);
}

/// A search of all RAM is costly, and a guest may not be Linux at all. So it comes ever less often, down to hourly.
fn effort(vain_tries: u32) -> Effort {
    match vain_tries {
        0 => Effort::Patient,
        tries if tries.is_power_of_two() && tries > 1 || tries.is_multiple_of(64) => {
            Effort::Thorough
        }
        _ => Effort::Quick,
    }
}

impl Keeper {
    fn run(&mut self) -> End {
        let (born, mut retry) = (Instant::now(), FIRST_RETRY);
        loop {
            let began = Instant::now();
            let crashed =
                || Outcome::Failed(Error::new("its keeper has crashed", "report this as a bug"));
            let outcome =
                catch_unwind(AssertUnwindSafe(|| self.attempt())).unwrap_or_else(|_| crashed());
            self.guest.state().worker = None;
            if began.elapsed() > LAST_RETRY {
                retry = FIRST_RETRY;
            }
            let is_listed = self.guest.origin != Origin::Named;
            let wait = match outcome {
                Outcome::Dismissed => Duration::ZERO,
                Outcome::Unopened(error) if is_listed && error.kind() == ErrorKind::NotFound => {
                    self.guest.state().is_defunct = true;
                    retry
                }
                Outcome::Unopened(error)
                    if is_listed
                        && error.kind() != ErrorKind::PermissionDenied
                        && born.elapsed() < GRACE =>
                {
                    WHILE_STARTING
                }
                Outcome::Unopened(error) => self.give_up(error.into(), retry),
                Outcome::Failed(error) => self.give_up(error, retry),
                Outcome::Detached => {
                    self.baselines.take().into_iter().for_each(Baselines::discard);
                    retry
                }
            };
            if wait == retry {
                retry = (retry * 2).min(LAST_RETRY);
            }
            let mut state = self.guest.wait(wait, |state| state.end.is_some() || state.is_nudged);
            if std::mem::take(&mut state.is_nudged) {
                (retry, self.vain_tries) = (FIRST_RETRY, 0);
            }
            if let Some(end) = state.end {
                return end;
            }
        }
    }

    /// Reports it once, however often it fails until it is next watched.
    fn give_up(&mut self, Error { message, hint }: Error, retry: Duration) -> Duration {
        let [reason, hint] =
            [message, hint].map(|text| tame(&text[..text.floor_char_boundary(1024)]));
        let mut state = self.guest.state();
        state.status.totals.failures += 1;
        (state.status.state, state.status.kernel, state.is_defunct) =
            (Phase::Uncovered, None, false);
        let is_news = state.status.reason.replace(reason.clone()).is_none();
        let subject = state.subject.clone();
        drop(state);
        if is_news {
            self.hub.has_missed_a_guest.store(true, Ordering::Relaxed);
            self.hub.tell(
                "uncovered",
                Some(&subject),
                json!({"reason": reason, "hint": hint}),
                &reason,
            );
        }
        retry
    }

    fn attempt(&mut self) -> Outcome {
        let (config, target) = (self.hub.config(), self.guest.state().target.clone());
        let opened = match exoscope::internal::open(&target) {
            Ok(opened) => opened,
            Err(error) => return Outcome::Unopened(error),
        };
        let mut state = self.guest.state();
        state.subject =
            Subject { name: opened.source.name.clone(), uuid: opened.source.uuid.clone() };
        let Some(settings) = state.settings(&config) else {
            state.end.get_or_insert(End::Excluded);
            return Outcome::Dismissed;
        };
        drop(state);
        if self.vain_tries == 0 && settings.delays().next().is_none() {
            self.hub.warn(Some(&self.guest.subject()), "`only` and `skip` leave it with no check");
        }
        let open = self.events.expect_worker(settings.max_events);
        let task =
            Task::Watch { settings: settings.clone(), effort: effort(self.vain_tries), open };
        let started = Board::create().map_err(child::cannot_start).and_then(|(board, file)| {
            Ok((board, Child::start(&config, (target, opened), task, &[file.as_fd()])?))
        });
        let (board, mut child) = match started {
            Ok(started) => started,
            Err(error) => return Outcome::Failed(error),
        };
        let pid = Pid::from_child(&child.process);
        let clock = ClockId::pid_cpu_clock_id(nix::unistd::Pid::from_raw(pid.as_raw_pid())).ok();
        let mut state = self.guest.state();
        board.set_stretch(state.stretch);
        // A stop or a reload may have come meanwhile.
        let is_wanted = state.end.is_none() && Arc::ptr_eq(&config, &self.hub.config());
        let (tempo, orders) =
            (Tempo::new(&settings), child.process.stdin.take().filter(|_| is_wanted));
        state.worker = Some(Worker { pid, clock, board, settings, tempo, orders, is_stuck: false });
        state.is_defunct = false;
        if state.status.state != Phase::Uncovered {
            (state.status.state, state.status.kernel) = (Phase::Booting, None);
        }
        drop(state);

        let served = self.serve(&mut child);
        self.shared.clear();
        let mut state = self.guest.state();
        let Some(worker) = state.worker.take() else { return Outcome::Dismissed };
        state.spent += cpu_time(worker.clock);
        state.status.totals.sweeps =
            state.status.totals.sweeps.saturating_add(worker.board.sweeps());
        let was_in_vain = state.status.kernel.is_none() && worker.orders.is_some();
        self.vain_tries = if was_in_vain { self.vain_tries + 1 } else { 0 };
        drop(state);
        match served {
            _ if worker.is_stuck => Outcome::Failed(Error::new(
                "its worker was stuck, and has been killed",
                "check the host's load and swap, and suspect the guest",
            )),
            Ok(outcome) => outcome,
            Err(_) if worker.orders.is_none() => Outcome::Dismissed,
            Err(error) => Outcome::Failed(child.cause_of_end(&error)),
        }
    }

    fn serve(&mut self, child: &mut Child) -> io::Result<Outcome> {
        loop {
            match child.next(self.events.until_count())? {
                News::Report(Report::Failed(error)) => return Ok(Outcome::Failed(error)),
                News::Report(Report::Event { kind, fields, words }) => {
                    // The thread of a response would inherit its processor.
                    child.lender.rest();
                    match self.events.take(&kind, &fields, &words) {
                        Some("detached") => return Ok(Outcome::Detached),
                        Some(_) => {}
                        None => {
                            return Err(io::Error::new(
                                io::ErrorKind::InvalidData,
                                "an event that makes no sense",
                            ));
                        }
                    }
                }
                News::Report(report) => self.answer(child, report)?,
                News::Loan => {
                    if let Some(lent) = child.lender.lent() {
                        let mut state = self.guest.state();
                        state.subject = Subject { name: lent.name, uuid: lent.uuid };
                        if self.guest.origin == Origin::Xen {
                            state.target = lent.target;
                        }
                    }
                }
                News::None => self.events.count_dropped(false),
            }
        }
    }

    fn answer(&mut self, child: &mut Child, report: Report) -> io::Result<()> {
        match report {
            Report::Settled => self.events.settle(),
            Report::Processes(mut rows) => {
                rows.truncate(MAX_ROWS);
                self.guest.change(|state| state.listing = Some((Instant::now(), rows)));
            }
            Report::Get(key) => {
                let entry = self.with_baselines(|all| Ok(all.get(&key))).flatten();
                child.wire.send(&entry.map(ByteBuf::from), &[])?;
            }
            Report::Put(key, bytes) => {
                child.wire.send(&self.with_baselines(|all| all.put(&key, &bytes)).is_some(), &[])?
            }
            Report::Remove(prefix) => {
                // What could not be removed might be taken for the next boot's.
                if self.with_baselines(|all| all.remove(&prefix)).is_none() && prefix.is_empty() {
                    self.baselines.take().into_iter().for_each(Baselines::discard);
                }
            }
            Report::Share(len) => {
                let file = self.hub.pool.intern(&child.wire.0, len)?;
                // A worker can keep whatever it is given, so it may cause only so many new files.
                child.pooled_bytes += if Arc::strong_count(&file) == 1 { len } else { 0 };
                let file = Some(file).filter(|_| child.pooled_bytes <= MAX_POOLED);
                child.wire.send(&(), &Vec::from_iter(file.as_deref().map(File::as_fd)))?;
                file.into_iter().for_each(|file| self.shared.push_front(file));
                self.shared.truncate(SHARED_FILES);
            }
            Report::Event { .. } | Report::Failed(_) | Report::Dumped(_) => {}
        }
        Ok(())
    }

    fn with_baselines<T>(
        &mut self,
        job: impl FnOnce(&Baselines) -> rusqlite::Result<T>,
    ) -> Option<T> {
        let state = &self.hub.config().state;
        let opened = self
            .baselines
            .take()
            .map_or_else(|| Baselines::open(state.as_deref(), &self.guest.key), Ok);
        let outcome = opened.and_then(|baselines| job(self.baselines.insert(baselines)));
        if let Err(error) = &outcome
            && state.is_some()
            && !std::mem::replace(&mut self.has_warned_of_baselines, true)
        {
            let message = format!(
                "its baselines are in memory alone, and will not outlive a restart: {error}"
            );
            self.hub.warn(Some(&self.guest.subject()), &message);
        }
        outcome.ok()
    }
}
