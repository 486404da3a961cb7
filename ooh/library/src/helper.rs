//! Runs code beside the tracker without a write to memory that a method may be watching.
//!
//! Its stack is a shared mapping, which is never protected and always named. It has no thread-local
//! storage of its own, so it must not allocate or panic.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::io::{self, Errno};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::process::{Pid, WaitOptions, waitpid};
use rustix::thread::futex;

const STACK_WORDS: usize = 8192;

/// Zeroed words, which take memory only when they are used.
pub(crate) struct Scratch {
    start: NonNull<u64>,
    words: usize,
}

// SAFETY: it owns its mapping.
unsafe impl Send for Scratch {}

impl Scratch {
    pub fn new(words: usize) -> io::Result<Self> {
        let (rights, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::NORESERVE);
        // SAFETY: the mapping is new.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), words * 8, rights, flags) }?;
        let scratch = Self { start: NonNull::new(start.cast()).ok_or(Errno::NOMEM)?, words };
        // SAFETY: the child of a fork never uses or drops it.
        unsafe { mm::madvise(start, words * 8, Advice::LinuxDontFork) }?;
        Ok(scratch)
    }

    pub fn words(&mut self) -> &mut [u64] {
        // SAFETY: the mapping has this size, and lives as long as the borrow.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.words) }
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the mapping any more.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.words * 8) };
    }
}

/// A process that shares the caller's memory. Unlike a thread, it may trace the caller's other
/// threads, and it finishes its job if the caller is killed.
pub(crate) struct Helper(Scratch);

impl Helper {
    pub fn new() -> io::Result<Self> {
        Scratch::new(STACK_WORDS).map(Self)
    }

    /// The calling thread stays in the kernel until the job is done.
    pub fn run<T>(&mut self, job: &mut impl FnMut() -> io::Result<T>) -> io::Result<T> {
        let mut outcome = Err(Errno::INTR);
        let mut job = || outcome = job();
        let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_FILES | libc::CLONE_UNTRACED;
        // SAFETY: with `CLONE_VFORK`, the job and the stack are not used after the call.
        let pid = unsafe { clone(&raw mut job, &mut self.0, flags, ptr::null_mut()) }?;
        let any_kind = WaitOptions::from_bits_retain(libc::__WALL as u32);
        let _ = io::retry_on_intr(|| waitpid(Some(pid), any_kind));
        outcome
    }
}

/// A thread that the C library does not know of. Dropping it waits for its end.
pub(crate) struct BareThread<F> {
    pub id: Pid,
    /// Its first word holds the id until the kernel has ended the thread.
    stack: Scratch,
    job: NonNull<F>,
}

// SAFETY: only the thread touches the job, until it has ended.
unsafe impl<F: Send> Send for BareThread<F> {}

impl<F: FnMut() + Send + 'static> BareThread<F> {
    pub fn spawn(job: F) -> io::Result<Self> {
        const FLAGS: c_int = libc::CLONE_VM
            | libc::CLONE_FS
            | libc::CLONE_FILES
            | libc::CLONE_SIGHAND
            | libc::CLONE_THREAD
            | libc::CLONE_PARENT_SETTID
            | libc::CLONE_CHILD_CLEARTID;
        let mut stack = Scratch::new(STACK_WORDS)?;
        let (job, word) = (NonNull::from(Box::leak(Box::new(job))), stack.start.as_ptr().cast());
        // SAFETY: the job and the stack are freed only once the thread has ended, or never began.
        unsafe {
            let id = clone(job.as_ptr(), &mut stack, FLAGS, word)
                .inspect_err(|_| drop(Box::from_raw(job.as_ptr())))?;
            Ok(Self { id, stack, job })
        }
    }
}

impl<F> Drop for BareThread<F> {
    fn drop(&mut self) {
        // SAFETY: the word is aligned, and only the kernel writes it.
        let word = unsafe { AtomicU32::from_ptr(self.stack.start.as_ptr().cast()) };
        while let id @ 1.. = word.load(Ordering::Acquire) {
            let _ = futex::wait(word, futex::Flags::empty(), id, None);
        }
        // SAFETY: it came from a box, and the thread has ended.
        drop(unsafe { Box::from_raw(self.job.as_ptr()) });
    }
}

/// Starts a task with all signals blocked, so that it runs no handler of the program's.
///
/// # Safety
///
/// The job, the stack and the word for its id must outlive the task.
unsafe fn clone<F: FnMut()>(
    job: *mut F,
    stack: &mut Scratch,
    flags: c_int,
    id: *mut c_int,
) -> io::Result<Pid> {
    extern "C" fn enter<F: FnMut()>(job: *mut c_void) -> c_int {
        // SAFETY: this is the pointer that `clone` was given.
        unsafe { (*job.cast::<F>())() };
        0
    }
    let (mut all, mut earlier) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    let top = stack.words().as_mut_ptr_range().end.cast();
    // SAFETY: each set is filled before it is read, and the caller vouches for the rest.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), earlier.as_mut_ptr());
        let pid =
            libc::clone(enter::<F>, top, flags, job.cast(), id, ptr::null_mut::<c_void>(), id);
        let pid = Pid::from_raw(pid.max(0)).ok_or_else(last_errno);
        libc::pthread_sigmask(libc::SIG_SETMASK, earlier.as_ptr(), ptr::null_mut());
        pid
    }
}

pub(crate) fn last_errno() -> Errno {
    Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)
}
