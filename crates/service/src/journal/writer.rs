//! Stores what is in memory, and keeps the history within its limits.

use std::sync::PoisonError;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::Journal;
use super::database::{Cut, Database};
use crate::lock;

/// How long a process's start or a sink's place may wait for the disk.
const LINGER: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(2);
const BETWEEN_EXPIRIES: Duration = Duration::from_secs(60);

impl Journal {
    pub(super) fn write_until_closed(&self) {
        let (mut failed_at, mut expired_at) = (None::<Instant>, None::<Instant>);
        loop {
            let waited = self.for_writer.wait_timeout_while(lock(&self.queue), LINGER, |queue| {
                !queue.is_urgent && !queue.is_closed
            });
            let queue = waited.unwrap_or_else(PoisonError::into_inner).0;
            if queue.is_closed {
                return;
            }
            drop(queue);
            if failed_at.is_some_and(|then| then.elapsed() < RETRY) {
                self.save(false);
            } else {
                failed_at = (!self.save(true)).then(Instant::now);
            }
            if expired_at.is_none_or(|then| then.elapsed() >= BETWEEN_EXPIRIES) {
                expired_at = Some(Instant::now());
                self.expire();
            }
        }
    }

    pub(super) fn expire(&self) {
        let keep = lock(&self.queue).limits.keep.0;
        let oldest = Timestamp::now().as_millisecond() - keep.as_millis() as i64;
        // A disk that fails shows at the next record.
        let _ = self.remove(&lock(&self.database), &Cut::Before(oldest));
    }

    /// Lets the sinks have what has been pushed, after a try at storing it. Says whether the disk works.
    pub(super) fn save(&self, tries_disk: bool) -> bool {
        let mut database = lock(&self.database);
        let mut queue = lock(&self.queue);
        let (last, limit) = (queue.last_seq, queue.limits.size.0);
        queue.is_urgent = false;
        if tries_disk && (queue.have_sinks_moved || !queue.unsaved.is_empty()) {
            queue.have_sinks_moved = false;
            let entries = Vec::from_iter(queue.unsaved.iter().cloned());
            let places =
                Vec::from_iter(queue.sinks.iter().map(|(name, sink)| (name.clone(), sink.place)));
            drop(queue);
            let stored = database.commit(&entries, &places);
            queue = lock(&self.queue);
            while stored.is_ok()
                && let Some(entry) = queue.unsaved.pop_front_if(|entry| entry.seq <= last)
            {
                queue.bytes -= entry.size;
            }
            queue.have_sinks_moved |= stored.is_err();
            drop(queue);
            let outcome = stored.and_then(|()| self.trim(&database, limit));
            queue = lock(&self.queue);
            queue.health.bytes = *outcome.as_ref().unwrap_or(&queue.health.bytes);
            queue.health.problem = outcome.err().map(|error| error.to_string());
        }
        if std::mem::replace(&mut queue.released, last) != last {
            self.for_readers.notify_all();
        }
        queue.health.problem.is_none()
    }

    /// Past the limit, frees a tenth. Returns the size.
    fn trim(&self, database: &Database, limit: u64) -> rusqlite::Result<u64> {
        let mut bytes = database.bytes()?;
        let goal = if bytes > limit { limit / 10 * 9 } else { return Ok(bytes) };
        while bytes > goal {
            let cuts = database.cuts(bytes - goal)?;
            if cuts.is_empty() {
                break;
            }
            cuts.iter().try_for_each(|cut| self.remove(database, cut))?;
            bytes = database.bytes()?;
        }
        database.shrink_to(limit + limit / 10).map(|()| bytes)
    }

    /// Counts what each sink will now never get.
    fn remove(&self, database: &Database, cut: &Cut) -> rusqlite::Result<()> {
        let queue = lock(&self.queue);
        let behind = queue.sinks.iter().filter(|(_, sink)| sink.status.waiting > 0);
        let behind =
            Vec::from_iter(behind.map(|(name, sink)| (name.clone(), sink.place, sink.filter)));
        drop(queue);
        let count = |(name, place, filter)| Ok((name, database.count(place, filter, Some(cut))?));
        let losses: Vec<(String, u64)> =
            behind.into_iter().map(count).collect::<rusqlite::Result<_>>()?;
        database.remove(cut)?;
        for (name, count) in losses {
            lock(&self.queue).sinks.get_mut(&name).into_iter().for_each(|sink| sink.lose(count));
        }
        Ok(())
    }
}
