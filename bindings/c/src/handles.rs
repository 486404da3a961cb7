//! A handle is a number and no pointer, so one that is closed or made up is only an error.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::failure::{Failure, Outcome, Status, guard, status};
use crate::instance::Instance;

const SLOTS: usize = 4096;

/// `vmi_instance_t`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Handle(usize);

type Slot = Option<(Handle, Box<Instance>)>;

static TABLE: [Mutex<Slot>; SLOTS] = [const { Mutex::new(None) }; SLOTS];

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
    fn slot(self) -> MutexGuard<'static, Slot> {
        TABLE[self.0 % SLOTS].lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Lends the instance. The job must not call the program back.
    #[inline(always)]
    pub fn with<T>(self, job: impl FnOnce(&mut Instance) -> Outcome<T>) -> Outcome<T> {
        match &mut *self.slot() {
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
        self.slot().take_if(|slot| slot.0 == self).map(|slot| *slot.1).ok_or_else(closed)
    }
}
