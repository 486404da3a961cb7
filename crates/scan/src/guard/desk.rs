//! What a guard has to report, until it is taken.

use std::sync::{Arc, Mutex};

use exoscope_detect::{FileUse, Finding};
use exoscope_hooks::lock;

/// What may wait for a slow reader. A path has up to 4 KiB, and a finding has it several times.
const MAX_NOTICES: usize = 2048;

/// One thing to report.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    /// A file that matches.
    Finding(Finding),
    /// A file that has no verdict.
    Unscanned(Unscanned),
    /// This many more came, for which there was no room.
    Dropped(u64),
}

/// A file that should have been scanned, and was not.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unscanned {
    /// Who wanted which file, and whether it was refused.
    pub used: FileUse,
    /// Why there is no verdict.
    pub reason: String,
}

/// What a guard has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// How often a vCPU has stopped at one of its breakpoints.
    pub hits: u64,
    /// How many uses of files have needed a verdict.
    pub uses: u64,
    /// How many files were read for those. The others had not changed since they were last read.
    pub reads: u64,
    /// How many bytes that was.
    pub bytes: u64,
    /// How many files went to the engines. The others had content that was known.
    pub scans: u64,
    /// How many uses were of a file that matches.
    pub matches: u64,
    /// How many got no verdict.
    pub unscanned: u64,
    /// How many were refused.
    pub denied: u64,
}

/// Shared by the guard of each boot, and its reader.
#[derive(Clone, Default)]
pub struct Desk(Arc<Mutex<Tray>>);

#[derive(Default)]
struct Tray {
    notices: Vec<Notice>,
    dropped: u64,
    counts: Counts,
}

impl Desk {
    /// All that has come since this was last asked.
    pub fn take(&self) -> Vec<Notice> {
        let tray = &mut *lock(&self.0);
        let (mut notices, dropped) =
            (std::mem::take(&mut tray.notices), std::mem::take(&mut tray.dropped));
        notices.extend((dropped > 0).then_some(Notice::Dropped(dropped)));
        notices
    }

    /// The counts over all boots.
    pub fn counts(&self) -> Counts {
        lock(&self.0).counts
    }

    pub(super) fn count(&self, change: impl FnOnce(&mut Counts)) {
        change(&mut lock(&self.0).counts);
    }

    pub(super) fn put(&self, notice: Notice) {
        let mut tray = lock(&self.0);
        // Files that cannot be scanned must not crowd out those that match.
        let room = if matches!(notice, Notice::Finding(_)) { MAX_NOTICES } else { MAX_NOTICES / 2 };
        if tray.notices.len() < room {
            tray.notices.push(notice);
        } else {
            tray.dropped += 1;
        }
    }
}
