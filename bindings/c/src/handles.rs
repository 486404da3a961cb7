//! A handle is a number and no pointer, so one that is closed or made up is only an error.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::Duration;

use crate::failure::{Failure, Outcome, Status, guard, status};
use crate::instance::Instance;

const SLOTS: usize = 4096;
/// How long a listener stands back for those who have queued.
const TURN: Duration = Duration::from_millis(1);

/// `vmi_instance_t`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Handle(usize);

type Slot = Option<(Handle, Box<Instance>)>;

static TABLE: [Mutex<Slot>; SLOTS] = [const { Mutex::new(None) }; SLOTS];

/// For each slot, how many threads want it. A mutex by itself would let a listener keep it for ever.
static QUEUES: [AtomicUsize; SLOTS] = [const { AtomicUsize::new(0) }; SLOTS];

thread_local! {
    static IS_WAITING: Cell<bool> = const { Cell::new(false) };
}

#[cold]
fn closed() -> Failure {
    Failure::quiet("the instance is null, or has been destroyed")
}

impl Handle {
    pub const NULL: Self = Self(0);

    pub fn new(instance: Instance) -> Outcome<Self> {
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        for _ in 0..SLOTS {
            let handle = Self(NEXT.fetch_add(1, Ordering::Relaxed));
            if let Ok(mut slot) = TABLE[handle.0 % SLOTS].try_lock()
                && slot.is_none()
            {
                *slot = Some((handle, Box::new(instance)));
                return Ok(handle);
            }
        }
        Err(Failure::loud(format!("the limit of {SLOTS} instances is reached; destroy some")))
    }

    #[inline(always)]
    fn slot(self) -> Outcome<MutexGuard<'static, Slot>> {
        match TABLE[self.0 % SLOTS].try_lock() {
            Ok(slot) => Ok(slot),
            Err(TryLockError::Poisoned(poisoned)) => Ok(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => self.queue(),
        }
    }

    #[cold]
    fn queue(self) -> Outcome<MutexGuard<'static, Slot>> {
        if IS_WAITING.get() {
            return Err(Failure::loud(
                "a signal's handler cannot use the instance; have it set a flag",
            ));
        }
        QUEUES[self.0 % SLOTS].fetch_add(1, Ordering::SeqCst);
        let slot = TABLE[self.0 % SLOTS].lock().unwrap_or_else(PoisonError::into_inner);
        QUEUES[self.0 % SLOTS].fetch_sub(1, Ordering::SeqCst);
        Ok(slot)
    }

    /// As [`Self::with`], for a job that waits. Those who have queued come first.
    pub fn with_while_waiting<T>(
        self,
        job: impl FnOnce(&mut Instance) -> Outcome<T>,
    ) -> Outcome<T> {
        if QUEUES[self.0 % SLOTS].load(Ordering::SeqCst) > 0 {
            std::thread::sleep(TURN);
        }
        self.with(|instance| {
            IS_WAITING.set(true);
            let outcome = job(instance);
            IS_WAITING.set(false);
            outcome
        })
    }

    /// Lends the instance. The job must not call the program back.
    #[inline(always)]
    pub fn with<T>(self, job: impl FnOnce(&mut Instance) -> Outcome<T>) -> Outcome<T> {
        match &mut *self.slot()? {
            Some((handle, instance)) if *handle == self => job(instance),
            _ => Err(closed()),
        }
    }

    /// The same as the whole of a call.
    #[inline(always)]
    pub fn call<T>(self, job: impl FnOnce(&mut Instance) -> Outcome<T>) -> Option<T> {
        guard(
            #[inline(always)]
            || self.with(job),
        )
    }

    #[inline(always)]
    pub fn status(self, job: impl FnOnce(&mut Instance) -> Outcome) -> Status {
        status(self.call(job))
    }

    pub fn take(self) -> Outcome<Instance> {
        self.slot()?.take_if(|slot| slot.0 == self).map(|slot| *slot.1).ok_or_else(closed)
    }
}
