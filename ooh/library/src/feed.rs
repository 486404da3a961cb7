//! Shares one back end among the trackers of a process, since a reset by one would blind the others,
//! and adds what no back end sees: areas that are new, replaced or shared.

use std::mem;
use std::num::NonZeroU64;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::process::{Pid, getpid};

use crate::backend::{self, Backend};
use crate::error::{Error, ErrorKind, Result};
use crate::forks::PerProcess;
use crate::layout::Layout;
use crate::pages::Pages;
use crate::process::Process;
use crate::{Changes, Lapse, Method};

/// In the child of a fork, the parent's list keeps its back ends from ever being dropped.
static FEEDS: PerProcess<Mutex<Vec<Arc<Feed>>>> = PerProcess::new();

/// One tracker's place at a feed.
pub(crate) struct Subscription {
    feed: Arc<Feed>,
    /// A fork copies a subscription, but its feed's threads and locks stay the parent's.
    owner: Pid,
    seat: usize,
    is_held: bool,
}

struct Feed {
    key: Key,
    state: Mutex<State>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Key {
    tracked: Pid,
    method: Method,
}

struct State {
    /// Given up when the process ends, to free the method for the program that it runs next.
    backend: Option<Box<dyn Backend>>,
    process: Process,
    /// The areas that were there all through the last collection.
    known: Layout,
    /// With the revision and the scope of that collection. To read it costs more than most do.
    last_layout: Option<((NonZeroU64, Pages), Layout)>,
    seats: Vec<Option<Account>>,
}

struct Account {
    scope: Pages,
    pending: Changes,
}

impl Subscription {
    pub fn start(tracked: Pid, method: Method, scope: Pages, is_held: bool) -> Result<Self> {
        let key = Key { tracked, method };
        let mut feeds = lock(FEEDS.get());
        feeds.retain(|feed| feed.key != key || lock(&feed.state).is_alive());
        if !feeds.iter().any(|feed| feed.key == key) {
            let process = Process::open(tracked)?;
            let backend = Some(backend::open(method, &process)?);
            let state = State {
                backend,
                process,
                known: Layout::default(),
                last_layout: None,
                seats: Vec::new(),
            };
            feeds.push(Arc::new(Feed { key, state: Mutex::new(state) }));
        }
        let feed = feeds.iter().find(|feed| feed.key == key).ok_or_else(Error::ended)?.clone();
        let seat = lock(&feed.state).admit(Account { scope, pending: Changes::default() });
        drop(feeds);
        let mut subscription = Self { feed, owner: getpid(), seat, is_held };
        match subscription.collect()?.lapse {
            Some(
                lapse @ (Lapse::NotStopped | Lapse::NoService | Lapse::LogTaken | Lapse::Pinned),
            ) => Err(Error::unavailable(lapse.to_string())),
            _ => Ok(subscription),
        }
    }

    pub fn method(&self) -> Method {
        self.feed.key.method
    }

    pub fn collect(&mut self) -> Result<Changes> {
        if self.owner != getpid() {
            let message = "this tracker was started before a fork, and belongs to the parent";
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        let mut state = lock(&self.feed.state);
        // One tracker's promise says nothing of the memory that another follows.
        let is_held = self.is_held && state.accounts().count() == 1;
        let outcome = state.poll(is_held);
        if outcome.is_err() && state.is_alive() {
            state.accounts().for_each(|own| own.pending.lapse = Some(Lapse::EarlierFailure));
        }
        let present =
            outcome.map_err(|error| state.backend.as_ref().map_or(Error::ended(), |_| error))?;
        let account = state.seats[self.seat].as_mut().ok_or_else(Error::ended)?;
        let Changes { pages, lapse } = mem::take(&mut account.pending);
        let candidates = if lapse.is_some() { &account.scope } else { &pages };
        Ok(Changes { pages: candidates.intersection(&present), lapse })
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        if self.owner != getpid() {
            return;
        }
        let (mut feeds, mut state) = (lock(FEEDS.get()), lock(&self.feed.state));
        state.seats[self.seat] = None;
        if state.accounts().next().is_none() {
            state.backend = None;
            feeds.retain(|feed| !Arc::ptr_eq(feed, &self.feed));
        }
    }
}

impl State {
    fn accounts(&mut self) -> impl Iterator<Item = &mut Account> {
        self.seats.iter_mut().flatten()
    }

    fn admit(&mut self, account: Account) -> usize {
        let seat = self.seats.iter().position(Option::is_none).unwrap_or(self.seats.len());
        self.seats.resize_with(self.seats.len().max(seat + 1), || None);
        self.seats[seat] = Some(account);
        seat
    }

    fn is_alive(&mut self) -> bool {
        if self.process.maps().is_err_and(|error| error.kind() == ErrorKind::Ended) {
            self.backend = None;
        }
        self.backend.is_some()
    }

    /// Adds what has changed to each account, and returns the tracked pages that exist now.
    fn poll(&mut self, is_held: bool) -> Result<Pages> {
        let scope = self.accounts().fold(Pages::default(), |all, own| all.union(&own.scope));
        let backend = self.backend.as_mut().ok_or_else(Error::ended)?;
        let before = backend.needs_layout().then(|| self.process.layout(&scope)).transpose()?;
        let written = backend.collect(before.as_ref().unwrap_or(&Layout::default()), is_held)?;
        let key = backend.revision().map(|revision| (revision, scope.clone()));
        let after = match self.last_layout.take() {
            Some((last_key, layout)) if key.as_ref() == Some(&last_key) => layout,
            _ => self.process.layout(&scope)?,
        };
        // An area that came or went meanwhile may not have been reset, so it stays new.
        let (present, stable) = (after.pages(), before.as_ref().unwrap_or(&after).common(&after));
        self.last_layout = key.map(|key| (key, after));
        let new = present.without(&self.known.common(&stable).pages());
        self.known = stable;
        let changed = written.pages.union(&new);
        for own in self.accounts() {
            own.pending.merge(&Changes { pages: changed.intersection(&own.scope), ..written });
        }
        Ok(present)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
