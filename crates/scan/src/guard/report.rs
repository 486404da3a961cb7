//! Turns an outcome into a decision, and into at most one notice for each process.

use std::hash::BuildHasher;
use std::num::NonZero;
use std::time::{Duration, Instant};

use exoscope_detect::{FileUse, malware_in_file};
use foldhash::fast::RandomState;
use lru::LruCache;

use super::job::Outcome;
use super::{Desk, Notice, Policy, Unscanned};

const MAX_RECENT: NonZero<usize> = NonZero::new(4096).unwrap();
/// One use can pass several checkpoints, and a program may try again and again.
const SILENCE: Duration = Duration::from_secs(60);

pub(super) struct Reporter {
    desk: Desk,
    boot: [u64; 2],
    recent: LruCache<u64, Instant>,
    hasher: RandomState,
}

impl Outcome {
    pub fn is_clean(&self) -> bool {
        matches!(self, Self::Verdict(_, rules) if rules.is_empty())
    }

    pub fn is_refused(&self, policy: &Policy) -> bool {
        policy.deny
            && match self {
                Self::Verdict(..) => !self.is_clean(),
                Self::Unscanned(_) => policy.fail_closed,
            }
    }
}

impl Reporter {
    pub fn new(desk: Desk, boot: [u64; 2]) -> Self {
        Self { desk, boot, recent: LruCache::new(MAX_RECENT), hasher: RandomState::default() }
    }

    pub fn report(&mut self, used: FileUse, outcome: &Outcome) {
        let sha256 = match outcome {
            _ if outcome.is_clean() => return,
            Outcome::Verdict(sha256, _) => Some(sha256),
            Outcome::Unscanned(_) => None,
        };
        self.desk.count(|counts| {
            *if sha256.is_some() { &mut counts.matches } else { &mut counts.unscanned } += 1;
            counts.denied += u64::from(used.denied);
        });
        let key = self.hasher.hash_one((used.caller.pid, &used.path, sha256, used.denied));
        if self.recent.get(&key).is_some_and(|then| then.elapsed() < SILENCE) {
            return;
        }
        self.recent.put(key, Instant::now());
        self.desk.put(match outcome {
            Outcome::Verdict(sha256, rules) => {
                Notice::Finding(malware_in_file(self.boot, &used, rules, sha256))
            }
            Outcome::Unscanned(reason) => {
                Notice::Unscanned(Unscanned { used, reason: reason.clone() })
            }
        });
    }
}
