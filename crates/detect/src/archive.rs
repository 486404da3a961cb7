//! Keeps baselines outside the watcher, so that they take none of its memory and outlive it.
//!
//! Entries are a stored format. Each is a `postcard` of plain tuples, or a block of LZ4.

use std::sync::Arc;

use exoscope_linux::{Kernel, TaskId};
use exoscope_memory::{Buffer, VirtAddr};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Finding;

const VERSION: u32 = 1;
const BOOT: &str = "boot";

/// The entries of one machine.
pub trait Archive: Send + Sync {
    /// One entry.
    fn get(&self, key: &str) -> Option<Vec<u8>>;

    /// Says whether there was room for it.
    fn put(&self, key: &str, bytes: &[u8]) -> bool;

    /// Removes each entry whose key starts with this.
    fn remove(&self, prefix: &str);

    /// Whether an earlier watch has reported the finding of this id, and not its end.
    fn is_open(&self, finding: &str) -> bool;

    /// The same bytes, in memory that the watchers of other guests share.
    fn share(&self, bytes: &[u8]) -> Option<Buffer>;
}

/// An archive whose entries belong to the boot that is being watched.
#[derive(Clone)]
pub(crate) struct Notebook {
    pub archive: Arc<dyn Archive>,
    boot: String,
}

impl Notebook {
    /// Drops the entries unless they are of this boot, at this time or an earlier one.
    pub fn open(archive: Arc<dyn Archive>, kernel: &Kernel, ticks: u64) -> Self {
        // A kernel that has no secret cannot be told from its next boot.
        let is_unique = kernel.continues(kernel);
        let boot = Finding::id_of(format_args!("{:?}", kernel.boot_identity()));
        let notebook = Self { archive, boot };
        let is_continued = |(version, boot, then): StoredBoot| {
            is_unique && version == VERSION && boot == notebook.boot && then <= ticks
        };
        if !notebook.read(BOOT).is_some_and(is_continued) {
            notebook.archive.remove("");
        }
        notebook.note_time(ticks);
        notebook
    }

    pub fn note_time(&self, ticks: u64) {
        self.write(BOOT, &(VERSION, &self.boot, ticks));
    }

    pub fn read<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        postcard::from_bytes(&self.archive.get(key)?).ok()
    }

    pub fn write(&self, key: &str, value: &impl Serialize) {
        if let Ok(bytes) = postcard::to_stdvec(value) {
            self.archive.put(key, &bytes);
        }
    }
}

/// The version, the boot, and its clock.
type StoredBoot = (u32, String, u64);
/// A module's address and base.
pub(crate) type StoredModule = (u64, u64);
/// A task, and the fields of its `Credentials`.
pub(crate) type StoredCredentials = (StoredTask, [u32; 3], u32, u64, u64, bool, VirtAddr);
/// A task's address, pid, start and count of execs.
pub(crate) type StoredTask = (VirtAddr, u32, u64, u64);

pub(crate) fn store_task(task: &TaskId) -> StoredTask {
    (task.address, task.pid, task.start_time, task.execs)
}

pub(crate) fn restore_task((address, pid, start_time, execs): StoredTask) -> TaskId {
    TaskId { address, pid, start_time, execs, in_exec: false }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;
    use std::ops::Range;

    use super::*;

    fn read<T: DeserializeOwned>(bytes: &[u8]) -> T {
        let (value, rest) = postcard::take_from_bytes(bytes).unwrap();
        assert_eq!(rest, [0; 0]);
        value
    }

    #[test]
    fn entries_of_the_first_version_are_read() {
        assert_eq!(read::<StoredBoot>(b"\x01\x02id\xac\x02"), (VERSION, "id".into(), 300));
        assert_eq!(read::<Vec<StoredModule>>(&[1, 2, 3]), [(2, 3)]);
        let (task, at) = ((VirtAddr(2), 3, 4, 5), VirtAddr);
        assert_eq!(read::<Vec<StoredTask>>(&[1, 2, 3, 4, 5]), [task]);
        assert_eq!(
            read::<Vec<StoredCredentials>>(&[1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 1, 12]),
            [(task, [6, 7, 8], 9, 10, 11, true, at(12))]
        );
        assert_eq!(read::<HashMap<VirtAddr, VirtAddr>>(&[1, 2, 3]), [(at(2), at(3))].into());
        assert_eq!(read::<Vec<Range<VirtAddr>>>(&[2, 2, 3, 4, 5]), [at(2)..at(3), at(4)..at(5)]);
    }
}
