//! Measures what each guest costs, sets its pace, and says when the longest delays are not kept.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::time::ClockId;
use serde_json::json;

use crate::budget::{Account, Attention, share};
use crate::guest::{State, Worker, cpu_time};
use crate::hub::Hub;
use crate::lock;
use crate::protocol::Order;

/// Usage wavers, so the aim is a little under the budget.
const AIM: f64 = 0.93;
/// However much the sinks and responses take, the guests keep this much of it.
const LEAST_SHARE: f64 = 0.3;
/// Attaching is outside the budget, for up to this many seconds of a core in each such time.
const ATTACH_CREDIT: (f64, f64) = (3.0, 600.0);
const AFTER_CHANGE: Duration = Duration::from_secs(10);
const AFTER_FINDING: Duration = Duration::from_secs(300);
/// The checks leave themselves this much room within their delays.
const HARMLESS_OVERLOAD: f64 = 1.15;
/// How late a worker may be if it does nothing, if it works, and if it searches all RAM for a kernel.
const STUCK_AFTER: [Duration; 3] =
    [Duration::from_secs(20), Duration::from_secs(120), Duration::from_secs(600)];
const LISTING_KEPT: Duration = Duration::from_secs(10);
/// The seconds over which the service's own usage is averaged.
const MEMORY: f64 = 10.0;

pub(crate) struct Pacer {
    hub: Arc<Hub>,
    ledgers: HashMap<String, Ledger>,
    at: Instant,
    own_time: Duration,
    /// The share of a core that is no one guest's.
    overhead: f64,
    /// A bit for each of the last ticks, set if some guest was late.
    lateness: u32,
}

struct Ledger {
    account: Account,
    keeper_time: Duration,
    worker_time: Duration,
    credit: f64,
    was_attaching: bool,
    worked_at: Instant,
}

fn own_time() -> Duration {
    cpu_time(Some(ClockId::CLOCK_PROCESS_CPUTIME_ID))
}

impl Pacer {
    pub fn new(hub: Arc<Hub>) -> Self {
        Self {
            hub,
            ledgers: HashMap::new(),
            at: Instant::now(),
            own_time: own_time(),
            overhead: 0.0,
            lateness: 0,
        }
    }

    pub fn tick(&mut self) {
        let (now, guests, budget) = (Instant::now(), self.hub.guests(), self.hub.config().budget.0);
        let seconds = (now - std::mem::replace(&mut self.at, now)).as_secs_f64().max(0.1);
        let own = own_time();
        let mut overhead = (own - std::mem::replace(&mut self.own_time, own)).as_secs_f64();
        let (mut earlier, mut total) = (std::mem::take(&mut self.ledgers), overhead);
        for guest in &guests {
            let mut ledger = earlier.remove(&guest.key).unwrap_or_else(Ledger::new);
            let (keeper, worker) = ledger.measure(&mut guest.state(), seconds);
            (overhead, total) = (overhead - keeper, total + worker);
            self.ledgers.insert(guest.key.clone(), ledger);
        }
        let blend = |average: f64, used: f64| {
            average + (used.max(0.0) - average * seconds) / MEMORY.max(seconds)
        };
        self.overhead = blend(self.overhead, overhead);
        let available =
            budget.map(|budget| (AIM * budget - self.overhead).max(LEAST_SHARE * budget));
        share(
            &mut Vec::from_iter(self.ledgers.values_mut().map(|ledger| &mut ledger.account)),
            available,
            seconds,
        );

        let is_late =
            |guest: &&Arc<crate::guest::Guest>| pace(&mut guest.state(), &self.ledgers[&guest.key]);
        let late = guests.iter().filter(is_late).count();
        self.lateness = self.lateness << 1 | u32::from(late > 0 && budget.is_some());
        let mut status = lock(&self.hub.status);
        status.usage = blend(status.usage, total);
        let is_behind = if status.is_behind {
            self.lateness != 0
        } else {
            late > 0 && (self.lateness & 0x3ff).count_ones() >= 7
        };
        if std::mem::replace(&mut status.is_behind, is_behind) != is_behind {
            drop(status);
            match budget.filter(|_| is_behind) {
                Some(budget) => self.say_behind(late, budget),
                None => self.hub.tell(
                    "caught-up",
                    None,
                    json!({}),
                    "every check keeps its longest delay again",
                ),
            }
        }
    }

    fn say_behind(&self, late: usize, budget: f64) {
        let accounts = || self.ledgers.values().map(|ledger| &ledger.account);
        let is_budget = accounts().any(|account| account.stretch > account.slowest);
        let needed =
            is_budget.then(|| (accounts().map(Account::floor).sum::<f64>() + self.overhead) / AIM);
        let cause = match needed {
            Some(needed) => format!(
                "the budget of {:.1}% is too small; give it some {:.1}%, or lengthen the delays",
                budget * 100.0,
                needed.max(budget * HARMLESS_OVERLOAD) * 100.0
            ),
            None => "the host is too busy to run their workers in time".into(),
        };
        let words = format!(
            "the checks of {late} of {} guests are past their longest delays: {cause}",
            self.ledgers.len()
        );
        self.hub.tell(
            "behind",
            None,
            json!({"guests": late, "budget": budget, "needed": needed, "message": words}),
            &words,
        );
    }
}

impl Ledger {
    fn new() -> Self {
        Self {
            account: Account::new(1.0),
            keeper_time: Duration::ZERO,
            worker_time: Duration::ZERO,
            credit: ATTACH_CREDIT.0,
            was_attaching: true,
            worked_at: Instant::now(),
        }
    }

    /// Returns the seconds that its keeper and its workers have used since the last time.
    fn measure(&mut self, state: &mut State, seconds: f64) -> (f64, f64) {
        let advance = |last: &mut Duration, now: Duration| {
            now.saturating_sub(std::mem::replace(last, now.max(*last))).as_secs_f64()
        };
        let keeper = advance(
            &mut self.keeper_time,
            cpu_time(state.keeper_clock.filter(|_| !state.has_ended)),
        );
        let worker = advance(
            &mut self.worker_time,
            state.spent + cpu_time(state.worker.as_ref().and_then(|it| it.clock)),
        );
        if worker > 0.0 {
            self.worked_at = Instant::now();
        }
        state.status.totals.cpu_seconds += keeper + worker;
        let is_attaching = state.worker.as_ref().is_none_or(|worker| worker.board.is_attaching());
        let free =
            if is_attaching || self.was_attaching { self.credit.min(keeper + worker) } else { 0.0 };
        self.was_attaching = is_attaching;
        self.credit =
            (self.credit - free + seconds * ATTACH_CREDIT.0 / ATTACH_CREDIT.1).min(ATTACH_CREDIT.0);
        self.account.used = keeper + worker - free;
        self.account.slowest =
            state.worker.as_ref().map_or(self.account.slowest, |worker| worker.tempo.slowest);
        let is_within =
            |time: Option<Instant>, limit| time.is_some_and(|time| time.elapsed() < limit);
        self.account.attend(
            if !state.open.is_empty() || is_within(state.found_at, AFTER_FINDING) {
                Attention::Suspect
            } else if is_within(state.changed_at, AFTER_CHANGE) {
                Attention::Changed
            } else {
                Attention::Idle
            },
        );
        (keeper, worker)
    }
}

/// Tells a worker its pace, and says whether it is late.
fn pace(state: &mut State, Ledger { account, worked_at, .. }: &Ledger) -> bool {
    let before = std::mem::replace(&mut state.stretch, account.stretch);
    state.listing.take_if(|(time, _)| time.elapsed() > LISTING_KEPT);
    state.status.usage = account.usage;
    state.status.is_late = state.worker.as_mut().is_some_and(|worker| {
        worker.board.set_stretch(account.stretch);
        if account.stretch * 2.0 < before {
            worker.order(Order::Sweep);
        }
        let is_attaching = worker.board.is_attaching();
        let ([idle, busy, attaching], late) = (STUCK_AFTER, worker.board.lateness());
        if late.min(worked_at.elapsed()) > idle
            || late > if is_attaching { attaching } else { busy }
        {
            worker.is_stuck = true;
            worker.kill();
        }
        !is_attaching
            && (worker.tempo.overload(account.stretch) > HARMLESS_OVERLOAD
                || has_broken_a_promise(worker))
    });
    state.status.is_late
}

fn has_broken_a_promise(Worker { board, tempo, .. }: &Worker) -> bool {
    board.delays().any(|(check, delay)| {
        tempo.promises().any(|(other, longest)| other == check && delay > longest)
    })
}
