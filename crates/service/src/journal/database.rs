//! The history on disk, in SQLite. Its tables are a stored format.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rusqlite::types::Value;
use rusqlite::{Connection, OpenFlags, OptionalExtension, Result, Row, params, params_from_iter};

use super::{Change, Entry, OpenFindings, Place, Query};
use crate::config::Filter;
use crate::{Class, Record};

const VERSION: u32 = 1;
const TABLES: &str = "
    CREATE TABLE records (
        seq INTEGER PRIMARY KEY, time INTEGER NOT NULL, vm TEXT NOT NULL, uuid TEXT NOT NULL,
        class INTEGER NOT NULL, level INTEGER, size INTEGER NOT NULL, json TEXT NOT NULL, words TEXT NOT NULL);
    CREATE INDEX by_time ON records (time);
    CREATE INDEX by_guest ON records (vm, class, seq, size);
    CREATE TABLE sinks (name TEXT PRIMARY KEY, seq INTEGER NOT NULL, findings_seq INTEGER NOT NULL);
    CREATE TABLE open (
        machine TEXT NOT NULL, id TEXT NOT NULL, json TEXT NOT NULL, words TEXT NOT NULL,
        PRIMARY KEY (machine, id));";
/// No part of the format: whoever writes makes it if it is missing.
const NOTICES: &str =
    "CREATE INDEX IF NOT EXISTS notices ON records (seq, class, level) WHERE class > 0";
/// With what [`waiting_values`] gives.
const WAITING: &str =
    "seq > ? AND (class < 2 OR seq > ?) AND class >= ? AND (level IS NULL OR level >= ?)";

/// The start of a query's condition. A dead sink asks again and again, and must not read every process's record.
fn records_where(filter: Filter) -> &'static str {
    match filter.class {
        Class::All => "records WHERE",
        _ => "records INDEXED BY notices WHERE class > 0 AND",
    }
}

fn waiting_values(place: Place, filter: Filter) -> impl Iterator<Item = Value> {
    [place.all, place.findings, filter.class as i64, filter.level as i64]
        .into_iter()
        .map(Value::from)
}

pub(super) struct Database(Connection);

/// Records that are to go.
pub(super) enum Cut {
    Before(i64),
    /// A guest's oldest of one class, up to a place.
    Oldest(String, i64, i64),
}

fn record(row: &Row<'_>, first: usize) -> Result<Record> {
    let fields = serde_json::from_str(row.get_ref(first)?.as_str()?).unwrap_or_default();
    Ok(Record { fields, words: row.get(first + 1)? })
}

impl Database {
    pub fn open(path: &Path, writes: bool) -> Result<Self, String> {
        let flags = if writes { OpenFlags::default() } else { OpenFlags::SQLITE_OPEN_READ_ONLY };
        let open = || {
            let connection = Connection::open_with_flags(path, flags - OpenFlags::SQLITE_OPEN_URI)?;
            connection.busy_timeout(Duration::from_secs(5))?;
            let mut version =
                connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
            if writes && version == 0 {
                version = VERSION;
                connection.execute_batch(&format!(
                    "PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL;
                    BEGIN; {TABLES} PRAGMA user_version = {VERSION}; COMMIT;"
                ))?;
            }
            if writes && version == VERSION {
                connection.execute_batch(NOTICES)?;
            }
            connection.execute_batch(
                "PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 4194304; PRAGMA cache_size = -512",
            )?;
            Result::Ok((connection, version))
        };
        match open().map_err(|error: rusqlite::Error| error.to_string())? {
            (connection, VERSION) => Ok(Self(connection)),
            (_, other) => Err(format!("it is of version {other}, but only {VERSION} is known")),
        }
    }

    /// The last place that a record or a sink has had.
    pub fn last_seq(&self) -> Result<i64> {
        let query = "SELECT max(coalesce((SELECT max(seq) FROM records), 0), coalesce((SELECT max(findings_seq) FROM sinks), 0))";
        self.0.query_one(query, [], |row| row.get(0))
    }

    pub fn place_of(&self, sink: &str) -> Result<Option<Place>> {
        let place = |row: &Row<'_>| Ok(Place { all: row.get(0)?, findings: row.get(1)? });
        self.0
            .query_one("SELECT seq, findings_seq FROM sinks WHERE name = ?1", [sink], place)
            .optional()
    }

    pub fn open_findings(&self) -> Result<OpenFindings> {
        let mut query = self.0.prepare("SELECT machine, json, words FROM open")?;
        query.query_map([], |row| Ok((row.get(0)?, record(row, 1)?)))?.collect()
    }

    /// Stores all of this, or none.
    pub fn commit(&mut self, entries: &[Arc<Entry>], places: &[(String, Place)]) -> Result<()> {
        let all = self.0.transaction()?;
        let run = |text: &str, values: &[&dyn rusqlite::ToSql]| {
            all.prepare_cached(text)?.execute(values).map(drop)
        };
        for entry in entries {
            let Entry { seq, time, record, change, .. } = &**entry;
            let (json, words) = (record.json(), &record.words);
            let (class, level) = (record.class() as u8, record.level().map(|level| level as u8));
            run(
                "INSERT OR IGNORE INTO records VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9)",
                params![
                    seq,
                    time,
                    record.text("vm"),
                    record.text("uuid"),
                    class,
                    level,
                    entry.size as i64,
                    json,
                    words
                ],
            )?;
            match change {
                Change::None => {}
                Change::Open(machine) => run(
                    "INSERT OR REPLACE INTO open VALUES (?1, ?2, ?3, ?4)",
                    params![machine, record.text("id"), json, words],
                )?,
                Change::Close(machine) => {
                    run(
                        "DELETE FROM open WHERE machine = ?1 AND id = ?2",
                        params![machine, record.text("id")],
                    )?;
                }
                Change::CloseAll(machine) => {
                    run("DELETE FROM open WHERE machine = ?1", params![machine])?
                }
            }
        }
        for (name, place) in places {
            run(
                "INSERT OR REPLACE INTO sinks VALUES (?1, ?2, ?3)",
                params![name, place.all, place.findings],
            )?;
        }
        all.commit()
    }

    /// The first that a sink takes, after one place and up to another.
    pub fn waiting(
        &self,
        place: Place,
        filter: Filter,
        last: i64,
        limit: usize,
    ) -> Result<Vec<(i64, Record)>> {
        let records_where = records_where(filter);
        let text = format!(
            "SELECT seq, json, words FROM {records_where} {WAITING} AND seq <= ? ORDER BY seq LIMIT ?"
        );
        let values = params_from_iter(
            waiting_values(place, filter).chain([last, limit as i64].map(Value::from)),
        );
        self.0
            .prepare_cached(&text)?
            .query_map(values, |row| Ok((row.get(0)?, record(row, 1)?)))?
            .collect()
    }

    /// How many a sink has yet to take, of all or of those that are to go.
    pub fn count(&self, place: Place, filter: Filter, among: Option<&Cut>) -> Result<u64> {
        let (condition, more) = among.map_or(("1", Vec::new()), Cut::condition);
        let values = waiting_values(place, filter).chain(more);
        let records_where = match among {
            None => records_where(filter),
            Some(Cut::Before(_)) => "records INDEXED BY by_time WHERE",
            Some(Cut::Oldest(..)) => "records WHERE",
        };
        let text = format!("SELECT count(*) FROM {records_where} {WAITING} AND {condition}");
        self.0.query_one(&text, params_from_iter(values), |row| row.get(0)).map(i64::unsigned_abs)
    }

    pub fn remove(&self, cut: &Cut) -> Result<()> {
        let (condition, values) = cut.condition();
        self.0
            .execute(&format!("DELETE FROM records WHERE {condition}"), params_from_iter(values))
            .map(drop)
    }

    fn pages(&self, name: &str) -> Result<u64> {
        self.0.pragma_query_value(None, name, |row| row.get(0)).map(i64::unsigned_abs)
    }

    pub fn bytes(&self) -> Result<u64> {
        Ok((self.pages("page_count")? - self.pages("freelist_count")?) * self.pages("page_size")?)
    }

    /// Gives free pages back to the disk, if the file is larger than it may be.
    pub fn shrink_to(&self, limit: u64) -> Result<()> {
        if self.pages("page_count")? * self.pages("page_size")? > limit {
            self.0
                .prepare("PRAGMA incremental_vacuum")?
                .query_map([], |_| Ok(()))?
                .collect::<Result<()>>()?;
        }
        Ok(())
    }

    /// What to remove so as to free about this many bytes. Whoever takes the most room loses first, so that
    /// one guest cannot push out the others. A finding counts for a sixteenth of a process.
    pub fn cuts(&self, mut wanted: u64) -> Result<Vec<Cut>> {
        let mut groups = self.0.prepare(
            "SELECT vm, class, sum(size) AS bytes FROM records GROUP BY vm, class ORDER BY bytes >> 2 * class DESC",
        )?;
        let groups = groups.query_map([], |row| Ok((row.get(0)?, row.get(1)?, row.get(2)?)))?;
        let groups: Vec<(String, i64, i64)> = groups.collect::<Result<_>>()?;
        let weight = |&(_, class, bytes): &(String, i64, i64)| bytes >> (2 * class);
        let (half, mut cuts) = (groups.first().map_or(0, weight) / 2, Vec::new());
        for (vm, class, bytes) in groups.into_iter().take_while(|group| weight(group) >= half) {
            let (part, mut freed, mut last) = (wanted.min(bytes as u64 / 2).max(1), 0, 0);
            let mut oldest = self.0.prepare(
                "SELECT seq, size FROM records WHERE vm = ?1 AND class = ?2 ORDER BY seq",
            )?;
            let mut rows = oldest.query(params![vm, class])?;
            while freed < part
                && let Some(row) = rows.next()?
            {
                (last, freed) = (row.get(0)?, freed + row.get::<_, i64>(1)? as u64);
            }
            cuts.push(Cut::Oldest(vm, class, last));
            wanted = wanted.saturating_sub(freed);
            if wanted == 0 {
                break;
            }
        }
        Ok(cuts)
    }

    /// Visits records in order, a page at a time, so that a slow reader holds no lock.
    pub fn search(&self, query: &Query, mut visit: impl FnMut(Record) -> bool) -> Result<()> {
        let mut pages = self.0.prepare(
            "SELECT time, seq, json, words FROM records INDEXED BY by_time
            WHERE (time, seq) > (?1, ?2) AND time <= ?3 AND class >= ?4
            AND (?5 IS NULL OR vm = ?5 OR uuid = lower(?5)) ORDER BY time, seq LIMIT 1000",
        )?;
        let millis =
            |time: Option<jiff::Timestamp>, end| time.map_or(end, |time| time.as_millisecond());
        let (mut place, until) = ((millis(query.since, 0), 0), millis(query.until, i64::MAX));
        let class = if query.findings_only { Class::Findings } else { Class::All } as u8;
        loop {
            let page = pages
                .query_map(params![place.0, place.1, until, class, query.guest], |row| {
                    Ok(((row.get(0)?, row.get(1)?), record(row, 2)?))
                })?;
            let page: Vec<((i64, i64), Record)> = page.collect::<Result<_>>()?;
            let Some(&(last, _)) = page.last() else { return Ok(()) };
            if !page.into_iter().all(|(_, record)| visit(record)) {
                return Ok(());
            }
            place = last;
        }
    }
}

impl Cut {
    fn condition(&self) -> (&'static str, Vec<Value>) {
        match self {
            Self::Before(time) => ("time < ?", vec![(*time).into()]),
            Self::Oldest(vm, class, last) => (
                "vm = ? AND class = ? AND seq <= ?",
                vec![vm.clone().into(), (*class).into(), (*last).into()],
            ),
        }
    }
}
