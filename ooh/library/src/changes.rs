use std::fmt;
use std::ops::Range;

use crate::PAGE_SIZE;
use crate::pages::Pages;

/// What one collection found.
#[derive(Clone, Debug, Default)]
pub struct Changes {
    pub(crate) pages: Pages,
    pub(crate) lapse: Option<Lapse>,
}

/// Why a collection names every page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Lapse {
    /// More happened than a log has room for.
    Overflow,
    /// The service in dom0 did not answer.
    NoService,
    /// The host needs its log for something else, such as a live migration.
    LogTaken,
    /// The host's log was off for a while, and runs again.
    LogRestarted,
    /// A thread could not be stopped, as when a debugger has it.
    NotStopped,
    /// The process has pinned pages, as for io_uring or RDMA, and protection does not stop writes to those.
    Pinned,
    /// An earlier collection failed midway.
    EarlierFailure,
}

impl Changes {
    /// The addresses of the pages, in order. No two ranges touch.
    pub fn ranges(&self) -> &[Range<u64>] {
        self.pages.ranges()
    }

    /// How many pages there are.
    pub fn pages(&self) -> u64 {
        self.pages.bytes() / PAGE_SIZE
    }

    /// Whether an address lies on one of them.
    pub fn contains(&self, address: u64) -> bool {
        self.pages.covers(&(address..address.saturating_add(1)))
    }

    /// Why these are all the tracked pages, if the method could not tell which have changed.
    pub fn lapse(&self) -> Option<Lapse> {
        self.lapse
    }

    /// Adds a later collection, so that this one tells of the time of both.
    pub fn merge(&mut self, later: &Self) {
        self.pages = self.pages.union(&later.pages);
        self.lapse = later.lapse.or(self.lapse);
    }
}

impl fmt::Display for Lapse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Overflow => "a log overflowed",
            Self::NoService => "the service in dom0 does not answer",
            Self::LogTaken => "the host needs its log, as for a migration",
            Self::LogRestarted => "the host's log was restarted",
            Self::NotStopped => "a thread could not be stopped",
            Self::Pinned => "the process has pinned pages",
            Self::EarlierFailure => "an earlier collection failed",
        })
    }
}
