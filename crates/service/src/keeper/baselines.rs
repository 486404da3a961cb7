//! One machine's baselines, in a file of their own. What the entries mean is its worker's affair.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use rusqlite::{Connection, Result, params};

const FOLDER: &str = "baselines";
const VERSION: u32 = 1;
/// A baseline is of no use once the host has gone down, so nothing waits for the disk. The limit is 512 MiB.
const SETTINGS: &str = "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = TRUNCATE;
    PRAGMA synchronous = OFF; PRAGMA cache_size = -64; PRAGMA max_page_count = 131072;";

pub(super) struct Baselines {
    connection: Connection,
    path: Option<PathBuf>,
}

impl Baselines {
    /// With no folder, they last as long as this value. A file that cannot be used is replaced.
    pub fn open(state: Option<&Path>, machine: &str) -> Result<Self> {
        let path = state.map(|state| state.join(FOLDER).join(machine));
        let open = || {
            path.as_deref()
                .and_then(Path::parent)
                .inspect(|folder| drop(fs::create_dir_all(folder)));
            let connection = Connection::open(path.as_deref().unwrap_or(Path::new("")))?;
            connection.execute_batch(SETTINGS)?;
            if connection.pragma_query_value(None, "user_version", |row| row.get::<_, u32>(0))?
                != VERSION
            {
                connection.execute_batch(&format!(
                    "BEGIN; CREATE TABLE entries (key TEXT PRIMARY KEY, bytes BLOB NOT NULL);
                    PRAGMA user_version = {VERSION}; COMMIT;"
                ))?;
            }
            Ok(connection)
        };
        let afresh = |_: rusqlite::Error| {
            path.as_deref().inspect(|path| remove(path));
            open()
        };
        Ok(Self { connection: open().or_else(afresh)?, path })
    }

    pub fn get(&self, key: &str) -> Option<Vec<u8>> {
        let mut query =
            self.connection.prepare_cached("SELECT bytes FROM entries WHERE key = ?1").ok()?;
        query.query_one([key], |row| row.get(0)).ok()
    }

    pub fn put(&self, key: &str, bytes: &[u8]) -> Result<()> {
        let mut insert =
            self.connection.prepare_cached("INSERT OR REPLACE INTO entries VALUES (?1, ?2)")?;
        insert.execute(params![key, bytes]).map(drop)
    }

    pub fn remove(&self, prefix: &str) -> Result<()> {
        let keys = [prefix, &format!("{prefix}{}", char::MAX)];
        self.connection.execute("DELETE FROM entries WHERE key >= ?1 AND key < ?2", keys).map(drop)
    }

    pub fn discard(self) {
        drop(self.connection);
        self.path.inspect(|path| remove(path));
    }
}

fn remove(path: &Path) {
    let _ = fs::remove_file(path);
    let _ = fs::remove_file(format!("{}-journal", path.display()));
}

/// Removes those of every machine but these.
pub(crate) fn discard_others(state: &Path, machines: &HashSet<String>) {
    for entry in fs::read_dir(state.join(FOLDER)).into_iter().flatten().flatten() {
        if !machines.contains(entry.file_name().to_string_lossy().trim_end_matches("-journal")) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_of_the_first_version_opens_whole_and_a_damaged_one_is_replaced() {
        let state = tempfile::tempdir().unwrap();
        let folder = state.path().join("baselines");
        fs::create_dir(&folder).unwrap();
        let first = "CREATE TABLE entries (key TEXT PRIMARY KEY, bytes BLOB NOT NULL);
            INSERT INTO entries VALUES ('boot', x'0102'); PRAGMA user_version = 1;";
        Connection::open(folder.join("old")).unwrap().execute_batch(first).unwrap();
        fs::write(folder.join("damaged"), [7; 4096]).unwrap();
        let [old, damaged] =
            ["old", "damaged"].map(|name| Baselines::open(Some(state.path()), name).unwrap());
        assert_eq!((old.get("boot"), damaged.get("boot")), (Some(vec![1, 2]), None));
        damaged.put("boot", &[3]).unwrap();
        assert_eq!(damaged.get("boot"), Some(vec![3]));
    }
}
