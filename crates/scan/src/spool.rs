//! The copy of a file that engines get, and the bound on all such copies together.

use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use memmap2::{Mmap, UncheckedAdvice};
use sha2::{Digest, Sha256};

const BUDGET: u64 = 96 << 20;
/// A larger copy lies in a temporary file.
const MAX_IN_MEMORY: u64 = 16 << 20;
/// What one of those counts as. It also leaves this much for small files.
const WINDOW: u64 = 24 << 20;
/// What each copy's bookkeeping counts as.
const OVERHEAD: u64 = 8 << 10;
const BETWEEN_TRIMS: Duration = Duration::from_millis(5);

/// How many bytes all copies take.
#[derive(Clone, Default)]
pub(crate) struct Budget(Arc<AtomicU64>);

struct Share(Budget, u64);

pub(crate) struct Spool {
    store: Store,
    hasher: Sha256,
    pub len: u64,
    _share: Share,
}

enum Store {
    Memory(Vec<u8>),
    File(File),
}

impl Drop for Share {
    fn drop(&mut self) {
        self.0.0.fetch_sub(self.1, Ordering::Relaxed);
    }
}

impl Budget {
    /// Room for this many bytes, unless other copies must go first.
    pub fn spool(&self, size: u64) -> Option<io::Result<Spool>> {
        let is_small = size <= MAX_IN_MEMORY;
        let (cost, limit) =
            if is_small { (size + OVERHEAD, BUDGET) } else { (WINDOW, BUDGET - WINDOW) };
        let take = |used| Some(used + cost).filter(|&used| used <= limit);
        self.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take).ok()?;
        let _share = Share(self.clone(), cost);
        let store = if is_small {
            Ok(Store::Memory(Vec::with_capacity(size as usize)))
        } else {
            tempfile::tempfile().map(Store::File)
        };
        Some(store.map(|store| Spool { store, hasher: Sha256::new(), len: 0, _share }))
    }
}

impl Spool {
    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.hasher.update(bytes);
        self.len += bytes.len() as u64;
        match &mut self.store {
            Store::Memory(kept) => kept.write_all(bytes),
            Store::File(file) => file.write_all(bytes),
        }
    }

    pub fn sha256(&self) -> [u8; 32] {
        self.hasher.clone().finalize().into()
    }

    /// Lends all of its bytes at once. Few of a file's are in this process at any time.
    #[allow(unsafe_code)]
    pub fn lend<T>(&self, job: impl FnOnce(&[u8]) -> T) -> io::Result<T> {
        let file = match &self.store {
            Store::Memory(bytes) => return Ok(job(bytes)),
            Store::File(file) => file,
        };
        // SAFETY: the file has no name, and is no longer written.
        let mapped = &unsafe { Mmap::map(file) }?;
        thread::scope(|scope| {
            let (_is_lent, returned) = mpsc::channel::<()>();
            thread::Builder::new().spawn_scoped(scope, move || {
                while returned.recv_timeout(BETWEEN_TRIMS) == Err(RecvTimeoutError::Timeout) {
                    // SAFETY: the pages of a shared mapping come back as they were.
                    let _ = unsafe { mapped.unchecked_advise(UncheckedAdvice::DontNeed) };
                }
            })?;
            Ok(job(mapped))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_files_leave_room_for_small_ones_and_all_room_comes_back() {
        let budget = Budget::default();
        for _ in 0..2 {
            let fill = |size| Vec::from_iter(std::iter::from_fn(|| budget.spool(size)));
            let (large, small) = (fill(1 << 40), fill(1 << 20));
            assert_eq!((large.len(), small.len()), (3, 23));
        }
    }
}
