//! Spares a quiet guest's task list the walk in each sweep.

use std::time::{Duration, Instant};

use exoscope_linux::Activity;

/// An exec moves its counter before it marks its task, so walking goes on for a while after.
const QUIET_BEFORE_LULL: Duration = Duration::from_millis(120);
/// The counters are the guest's word, so the list is walked this often whatever they say.
const LONGEST_LULL: Duration = Duration::from_secs(1);

pub(super) struct Lull {
    is_allowed: bool,
    activity: Option<Activity>,
    changed_at: Instant,
    walked_at: Instant,
}

impl Lull {
    pub fn new(now: Instant, is_allowed: bool) -> Self {
        Self { is_allowed, activity: None, changed_at: now, walked_at: now }
    }

    /// Whether this sweep must walk. With no counters, or with something unsettled, it must.
    pub fn must_walk(
        &mut self,
        activity: Option<Activity>,
        is_settled: bool,
        now: Instant,
    ) -> bool {
        if !self.is_allowed
            || activity.is_none()
            || !is_settled
            || std::mem::replace(&mut self.activity, activity) != activity
        {
            self.changed_at = now;
        }
        let must_walk = self.walked_at < self.changed_at + QUIET_BEFORE_LULL
            || now - self.walked_at >= LONGEST_LULL;
        if must_walk {
            self.walked_at = now;
        }
        must_walk
    }
}
