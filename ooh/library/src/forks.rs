//! What the child of a fork must not share with its parent. No lock is taken across a fork, since a
//! collector holds one of its own while it calls this library.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr;
use std::sync::Once;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicPtr, AtomicU64};

use rustix::process::{Pid, getpid};

/// A bit for each descriptor, up to the most that Linux allows by default.
static PARENTS: [AtomicU64; (1 << 20) / 64] = [const { AtomicU64::new(0) }; _];

/// A descriptor that is closed in the child, which never uses or drops its parent's back ends. Left open, it
/// would keep pages protected, a method claimed or the host's log on after the tracker has gone.
pub(crate) struct ParentOnly(OwnedFd);

impl ParentOnly {
    pub fn new(file: OwnedFd) -> Self {
        static HANDLER: Once = Once::new();
        // SAFETY: the handler only makes calls that are safe after a fork.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(close_all)) });
        let own = Self(file);
        own.note(|word, bit| word.fetch_or(bit, SeqCst));
        own
    }

    fn note(&self, change: impl FnOnce(&AtomicU64, u64) -> u64) {
        let number = self.0.as_raw_fd() as usize;
        if let Some(word) = PARENTS.get(number / 64) {
            change(word, 1 << (number % 64));
        }
    }
}

impl AsFd for ParentOnly {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for ParentOnly {
    fn drop(&mut self) {
        self.note(|word, bit| word.fetch_and(!bit, SeqCst));
    }
}

extern "C" fn close_all() {
    for (first, word) in (0..).step_by(64).zip(&PARENTS).filter(|(_, word)| word.load(SeqCst) != 0)
    {
        let bits = word.swap(0, SeqCst);
        for number in (0..64).filter(|bit| bits >> bit & 1 == 1) {
            // SAFETY: its owner is never used or dropped in this process.
            unsafe { libc::close(first + number) };
        }
    }
}

/// A value of which each process makes its own. The parent's is left untouched, locked or not.
pub(crate) struct PerProcess<T>(AtomicPtr<(Pid, T)>);

impl<T: Default + Sync> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    pub fn get(&'static self) -> &'static T {
        loop {
            let current = self.0.load(SeqCst);
            // SAFETY: it is null, or was leaked below.
            match unsafe { current.as_ref() } {
                Some((pid, value)) if *pid == getpid() => return value,
                _ => {
                    _ = self.0.compare_exchange(
                        current,
                        Box::leak(Box::new((getpid(), T::default()))),
                        SeqCst,
                        SeqCst,
                    )
                }
            }
        }
    }
}
