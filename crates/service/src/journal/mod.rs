//! Every record, in order. It is the history, and the spool of each sink, which has a place in it.
//!
//! A record waits in memory until the writer has tried to store it, and only then goes to the sinks. If the
//! disk fails it stays in memory, up to a limit, and still goes to them.

mod database;
#[cfg(test)]
mod tests;
mod writer;

use std::collections::{BTreeMap, VecDeque};
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use jiff::Timestamp;

use self::database::Database;
use crate::config::{Filter, History};
use crate::status::SinkStatus;
use crate::{Class, Error, Record, lock};

const FILE: &str = "history.db";
/// NATS takes a message of 1 MiB.
const MAX_RECORD: usize = 256 << 10;
const MAX_UNSAVED: usize = 16 << 20;
/// With no more than these waiting, a sink gets its records in order.
const HARMLESS_BACKLOG: usize = 16;
/// What a row takes beside its texts.
const ROW: usize = 128;

/// Each with its machine.
pub(crate) type OpenFindings = Vec<(String, Record)>;

/// What a record does to the open findings of a machine.
pub(crate) enum Change {
    None,
    Open(String),
    Close(String),
    CloseAll(String),
}

struct Entry {
    seq: i64,
    time: i64,
    size: usize,
    record: Record,
    change: Change,
}

pub(crate) struct Journal {
    /// Whoever takes both locks takes this one first.
    database: Mutex<Database>,
    queue: Mutex<Queue>,
    for_writer: Condvar,
    for_readers: Condvar,
}

struct Queue {
    unsaved: VecDeque<Arc<Entry>>,
    bytes: usize,
    last_seq: i64,
    /// The last that sinks may have.
    released: i64,
    is_urgent: bool,
    have_sinks_moved: bool,
    is_closed: bool,
    limits: History,
    sinks: BTreeMap<String, Reader>,
    health: Health,
}

struct Reader {
    place: Place,
    filter: Filter,
    status: SinkStatus,
}

/// Up to where a sink has had all that it takes, and up to where its findings. Those overtake a backlog, so
/// that one guest's events cannot hold up another's finding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Place {
    all: i64,
    findings: i64,
}

impl Place {
    fn at(seq: i64) -> Self {
        Self { all: seq, findings: seq }
    }

    fn awaits(self, entry: &Entry, filter: Filter) -> bool {
        let class = entry.record.class();
        entry.seq > if class == Class::Findings { self.findings } else { self.all }
            && filter.takes(class, entry.record.level())
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Health {
    /// Why the last write failed.
    pub problem: Option<String>,
    /// How many records have left memory without reaching the disk.
    pub lost: u64,
    pub bytes: u64,
}

/// Records for a sink.
pub(crate) struct Batch {
    pub records: Vec<Record>,
    /// Whether it has only the findings of a backlog.
    pub overtakes: bool,
    /// Its place once it has had them.
    end: Place,
}

/// Which records to show.
#[derive(Clone, Debug, Default)]
pub struct Query {
    /// A name or a UUID.
    pub guest: Option<String>,
    /// The earliest time.
    pub since: Option<Timestamp>,
    /// The latest.
    pub until: Option<Timestamp>,
    /// Whether to leave out all but findings and their ends.
    pub findings_only: bool,
}

/// Shows `visit` the records in a service's folder, oldest first, for as long as it wants more.
pub fn history(
    state: &Path,
    query: &Query,
    visit: impl FnMut(Record) -> bool,
) -> Result<(), Error> {
    let path = state.join(FILE);
    let failure = |cause: String, hint| {
        Error::new(format!("cannot read the history {}: {cause}", path.display()), hint)
    };
    std::fs::File::open(&path).map_err(|error| {
        let is_denied = error.kind() == std::io::ErrorKind::PermissionDenied;
        failure(
            error.to_string(),
            if is_denied { "run as root" } else { "start the service, or give its --config" },
        )
    })?;
    let search =
        |database: Database| database.search(query, visit).map_err(|error| error.to_string());
    Database::open(&path, false)
        .and_then(search)
        .map_err(|cause| failure(cause, "check that the file is whole"))
}

impl Journal {
    pub fn open(state: &Path, limits: History) -> Result<(Arc<Self>, OpenFindings), Error> {
        let path = state.join(FILE);
        let failure = |cause: String| {
            let hint = "free some space; or, if the file is damaged, move it away";
            Error::new(format!("cannot use the history {}: {cause}", path.display()), hint)
        };
        let database = Database::open(&path, true).map_err(failure)?;
        let known = database.last_seq().and_then(|last| Ok((last, database.open_findings()?)));
        let (last_seq, open) = known.map_err(|error| failure(error.to_string()))?;
        let queue = Queue {
            unsaved: VecDeque::new(),
            bytes: 0,
            last_seq,
            released: last_seq,
            is_urgent: false,
            have_sinks_moved: false,
            is_closed: false,
            limits,
            sinks: BTreeMap::new(),
            health: Health::default(),
        };
        let (for_writer, for_readers) = Default::default();
        let journal = Arc::new(Self {
            database: database.into(),
            queue: queue.into(),
            for_writer,
            for_readers,
        });
        let writer = journal.clone();
        crate::spawn("history", move || writer.write_until_closed())?;
        Ok((journal, open))
    }

    /// Never waits for the disk.
    pub fn push(&self, mut record: Record, change: Change) {
        record.shorten(MAX_RECORD);
        let size = record.json().len() + record.words.len() + ROW;
        let time = record.text("time").parse().map_or(0, |time: Timestamp| time.as_millisecond());
        let (class, level) = (record.class(), record.level());
        let mut queue = lock(&self.queue);
        let takers = queue.sinks.values_mut().filter(|sink| sink.filter.takes(class, level));
        takers.for_each(|sink| sink.status.waiting += 1);
        (queue.last_seq, queue.bytes) = (queue.last_seq + 1, queue.bytes + size);
        let entry = Entry { seq: queue.last_seq, time, size, record, change };
        queue.unsaved.push_back(Arc::new(entry));
        queue.make_room();
        if class > Class::All || queue.bytes > MAX_UNSAVED / 4 {
            queue.is_urgent = true;
            self.for_writer.notify_one();
        }
    }

    /// Waits until the writer has tried to store all that has been pushed.
    pub fn flush(&self) {
        let mut queue = lock(&self.queue);
        let last = queue.last_seq;
        queue.is_urgent = true;
        self.for_writer.notify_one();
        drop(self.for_readers.wait_while(queue, |queue| queue.released < last && !queue.is_closed));
    }

    /// Gives the sinks that work this long to take what waits, and then stores their places.
    pub fn close(&self, patience: Duration) {
        self.flush();
        let is_busy = |sink: &Reader| sink.status.waiting > 0 && sink.status.problem.is_none();
        self.wait(patience, |queue| !queue.sinks.values().any(is_busy)).is_closed = true;
        self.for_writer.notify_one();
        self.save(true);
    }

    fn wait(&self, patience: Duration, is_ready: impl Fn(&Queue) -> bool) -> MutexGuard<'_, Queue> {
        let waited = self
            .for_readers
            .wait_timeout_while(lock(&self.queue), patience, |queue| !is_ready(queue));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    pub fn set_limits(&self, limits: History) {
        lock(&self.queue).limits = limits;
    }

    /// Gives a sink its old place, or else one at the end.
    pub fn enrol(&self, name: &str, filter: Filter) {
        let (database, mut queue) = (lock(&self.database), lock(&self.queue));
        let old = queue.sinks.remove(name);
        let place = old.as_ref().map(|old| old.place).or_else(|| database.place_of(name).ok()?);
        let place = place.unwrap_or(Place::at(queue.last_seq));
        let waiting = database.count(place, filter, None).unwrap_or(0)
            + queue.unsaved_for(place, filter).count() as u64;
        let status = SinkStatus {
            name: name.into(),
            waiting,
            problem: None,
            ..old.map(|old| old.status).unwrap_or_default()
        };
        queue.sinks.insert(name.into(), Reader { place, filter, status });
        // A kill must not make it new again.
        (queue.have_sinks_moved, queue.is_urgent) = (true, true);
        self.for_writer.notify_one();
    }

    /// Returns how many records still waited for it.
    pub fn dismiss(&self, name: &str) -> u64 {
        lock(&self.queue).sinks.remove(name).map_or(0, |sink| sink.status.waiting)
    }

    /// The next records for a sink, if it has been moved on within this time.
    pub fn next_batch(
        &self,
        name: &str,
        limit: usize,
        patience: Duration,
    ) -> Result<Option<Batch>, String> {
        let has_news = |queue: &Queue| {
            queue.sinks.get(name).is_some_and(|sink| sink.place.all < queue.released)
        };
        let queue = self.wait(patience, has_news);
        let Some(sink) = queue.sinks.get(name).filter(|_| has_news(&queue)) else {
            return Ok(None);
        };
        let overtakes = sink.status.waiting > limit.max(HARMLESS_BACKLOG) as u64
            && sink.place.findings < queue.released;
        let (from, place, filter) = match overtakes {
            true => (
                sink.place,
                Place::at(sink.place.findings),
                Filter { class: Class::Findings, ..sink.filter },
            ),
            false => (sink.place, sink.place, sink.filter),
        };
        let released = queue.released;
        let stored = queue.unsaved.front().map_or(released, |first| released.min(first.seq - 1));
        let in_memory = queue.unsaved_for(place, filter).take_while(|entry| entry.seq <= released);
        let in_memory =
            Vec::from_iter(in_memory.take(limit).map(|entry| (entry.seq, entry.record.clone())));
        drop(queue);
        let on_disk = if place.all < stored {
            lock(&self.database).waiting(place, filter, stored, limit)
        } else {
            Ok(Vec::new())
        };
        let mut records = on_disk.map_err(|error| format!("the spool cannot be read: {error}"))?;
        records.extend(in_memory);
        records.truncate(limit);
        let last = records.get(limit - 1).map_or(released, |last| last.0);
        let end = Place {
            all: if overtakes { from.all } else { last },
            findings: last.max(from.findings),
        };
        let records = records.into_iter().map(|(_, record)| record).collect();
        Ok(Some(Batch { records, overtakes, end }))
    }

    /// Moves a sink past a batch, of which it has refused some for good.
    pub fn advance(&self, name: &str, batch: &Batch, refused: u64) {
        let mut queue = lock(&self.queue);
        if let Some(sink) = queue.sinks.get_mut(name).filter(|sink| sink.place != batch.end) {
            let (count, status) = (batch.records.len() as u64, &mut sink.status);
            status.waiting = status.waiting.saturating_sub(count);
            (status.delivered, status.dropped) =
                (status.delivered + count - refused, status.dropped + refused);
            sink.place = batch.end;
            queue.have_sinks_moved |= count > 0;
            self.for_readers.notify_all();
        }
    }

    pub fn note_problem(&self, name: &str, problem: Option<String>) {
        if let Some(sink) = lock(&self.queue).sinks.get_mut(name) {
            sink.status.problem = problem;
        }
    }

    pub fn sinks(&self) -> Vec<SinkStatus> {
        lock(&self.queue).sinks.values().map(|sink| sink.status.clone()).collect()
    }

    pub fn health(&self) -> Health {
        lock(&self.queue).health.clone()
    }

    /// How many records are in memory alone.
    pub fn unsaved(&self) -> usize {
        lock(&self.queue).unsaved.len()
    }
}

impl Queue {
    fn unsaved_for(&self, place: Place, filter: Filter) -> impl Iterator<Item = &Arc<Entry>> {
        let later =
            self.unsaved.range(self.unsaved.partition_point(|entry| entry.seq <= place.all)..);
        later.filter(move |entry| place.awaits(entry, filter))
    }

    /// Past the limit, drops a quarter of what is in memory: the least classes first, and in each the oldest.
    fn make_room(&mut self) {
        if self.bytes <= MAX_UNSAVED {
            return;
        }
        for class in [Class::All, Class::Notices, Class::Findings] {
            self.unsaved.retain(|entry| {
                if self.bytes <= MAX_UNSAVED * 3 / 4 || entry.record.class() != class {
                    return true;
                }
                let waits = |sink: &&mut Reader| sink.place.awaits(entry, sink.filter);
                self.sinks.values_mut().filter(waits).for_each(|sink| sink.lose(1));
                (self.bytes, self.health.lost) = (self.bytes - entry.size, self.health.lost + 1);
                false
            });
        }
    }
}

impl Reader {
    fn lose(&mut self, count: u64) {
        self.status.waiting = self.status.waiting.saturating_sub(count);
        self.status.dropped += count;
    }
}
