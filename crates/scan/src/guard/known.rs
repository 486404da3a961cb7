//! The files of one boot whose content is known, or is being read, and has not changed since.

use std::num::NonZero;

use exoscope_linux::{Stamp, Stored};
use exoscope_memory::VirtAddr;
use lru::LruCache;

const MAX_FILES: NonZero<usize> = NonZero::new(1 << 16).unwrap();

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Knowledge {
    /// The job of this number has it.
    Job(u64),
    Sha256([u8; 32]),
}

struct Entry {
    file_system: VirtAddr,
    stamp: Stamp,
    knowledge: Knowledge,
}

/// By each file's `struct address_space`.
pub(super) struct KnownFiles(LruCache<VirtAddr, Entry>);

impl KnownFiles {
    pub fn new() -> Self {
        Self(LruCache::new(MAX_FILES))
    }

    pub fn get(&mut self, file: &Stored) -> Option<Knowledge> {
        let entry = self.0.get(&file.contents)?;
        (Some(entry.stamp) == file.stamp && entry.file_system == file.file_system)
            .then_some(entry.knowledge)
    }

    /// Notes that a job starts to read a file.
    pub fn begin(&mut self, file: &Stored, job: u64) {
        let (file_system, knowledge) = (file.file_system, Knowledge::Job(job));
        match file.stamp {
            Some(stamp) => _ = self.0.put(file.contents, Entry { file_system, stamp, knowledge }),
            None => self.forget(file.contents),
        }
    }

    /// Notes what a job has read, unless the file was forgotten meanwhile.
    pub fn finish(&mut self, contents: VirtAddr, job: u64, sha256: [u8; 32]) {
        if let Some(entry) =
            self.0.peek_mut(&contents).filter(|entry| entry.knowledge == Knowledge::Job(job))
        {
            entry.knowledge = Knowledge::Sha256(sha256);
        }
    }

    pub fn forget(&mut self, contents: VirtAddr) {
        self.0.pop(&contents);
    }

    pub fn forget_file_system(&mut self, file_system: VirtAddr) {
        let own = self.0.iter().filter(|(_, entry)| entry.file_system == file_system);
        for contents in Vec::from_iter(own.map(|(&contents, _)| contents)) {
            self.forget(contents);
        }
    }
}
