//! Keeps a borrower and its lender on one processor while they take turns.
//!
//! Linux would wake each on an idle one, and that costs several times what a small batch does.

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// One thread's place. Dropping it frees the thread.
#[derive(Default)]
pub(super) struct Seat(Option<Taken>);

struct Taken {
    cpu: usize,
    allowed: CpuSet,
}

impl Seat {
    pub fn cpu(&self) -> Option<usize> {
        self.0.as_ref().map(|taken| taken.cpu)
    }

    /// Moves this thread there, if it may run there. A failure only costs time.
    pub fn take(&mut self, cpu: usize) {
        if self.cpu() == Some(cpu) || cpu >= CpuSet::MAX_CPU {
            return;
        }
        let allowed =
            self.0.as_ref().map(|taken| taken.allowed).or_else(|| sched_getaffinity(None).ok());
        if let Some(allowed) = allowed.filter(|allowed| allowed.is_set(cpu)) {
            let mut only = CpuSet::new();
            only.set(cpu);
            let _ = sched_setaffinity(None, &only);
            self.0 = Some(Taken { cpu, allowed });
        }
    }

    pub fn leave(&mut self) {
        if let Some(Taken { allowed, .. }) = self.0.take() {
            let _ = sched_setaffinity(None, &allowed);
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.leave();
    }
}
