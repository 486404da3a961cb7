//! Stops threads, and has one make a system call. Nothing here allocates while it traces.
#![allow(unsafe_code)]

mod hold;
mod inject;

use std::ffi::{c_int, c_long, c_uint};
use std::mem::MaybeUninit;
use std::thread;
use std::time::{Duration, Instant};

use rustix::io::{self, Errno};
use rustix::process::{PTracer, Pid, WaitId, WaitIdOptions, set_ptracer, waitid};

pub(crate) use self::hold::{SPARED, while_stopped};
pub(crate) use self::inject::descriptor_from;
use crate::helper::{Helper, last_errno};

/// How long a thread may take to stop. One that waits for a disk or a server takes longer.
const PATIENCE: Duration = Duration::from_secs(2);

/// Runs a job that traces `pid`, from wherever Yama allows that. It may be tried twice.
fn as_tracer<T: Send>(
    helper: &mut Helper,
    pid: Pid,
    is_own: bool,
    mut job: impl FnMut() -> io::Result<T> + Send,
) -> io::Result<T> {
    match helper.run(&mut job) {
        Err(Errno::PERM) if is_own && set_ptracer(PTracer::ProcessID(pid)).is_ok() => {
            let outcome = helper.run(&mut job);
            let _ = set_ptracer(PTracer::None);
            outcome
        }
        // The caller may be an ancestor of the process, which its helper is not.
        Err(Errno::PERM) if !is_own => thread::scope(|scope| {
            let tracer = thread::Builder::new().spawn_scoped(scope, job);
            tracer.map_err(|_| Errno::AGAIN)?.join().unwrap_or(Err(Errno::IO))
        }),
        outcome => outcome,
    }
}

/// A thread, which may be traced by the caller.
#[derive(Clone, Copy)]
struct Tracee(Pid);

/// Why a tracee stands still.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stop {
    /// It was told to, or job control stopped it.
    Interrupt,
    SystemCall,
    /// It is about to get this signal.
    Signal(c_int),
}

impl Tracee {
    /// # Safety
    ///
    /// Whatever memory the request reads or writes in the caller must be valid for it.
    unsafe fn request(self, request: c_uint, address: u64, data: u64) -> io::Result<()> {
        let (request, id) = (c_long::from(request), c_long::from(self.0.as_raw_pid()));
        // SAFETY: the caller vouches for the arguments.
        match unsafe { libc::syscall(libc::SYS_ptrace, request, id, address, data) } {
            -1 => Err(last_errno()),
            _ => Ok(()),
        }
    }

    /// For requests whose data is a number.
    fn order(self, request: c_uint, data: c_int) -> io::Result<()> {
        // SAFETY: no caller's request touches memory.
        unsafe { self.request(request, 0, data as u64) }
    }

    /// For requests that fill a `T` of plain numbers.
    fn ask<T>(self, request: c_uint, address: u64) -> io::Result<T> {
        let mut answer = MaybeUninit::<T>::zeroed();
        // SAFETY: each caller names the type that its request writes, and any bytes are one.
        unsafe {
            self.request(request, address, answer.as_mut_ptr() as u64)?;
            Ok(answer.assume_init())
        }
    }

    fn seize(self) -> io::Result<()> {
        self.order(libc::PTRACE_SEIZE, libc::PTRACE_O_TRACESYSGOOD)?;
        self.order(libc::PTRACE_INTERRUPT, 0)
    }

    fn stop(self) -> Option<Stop> {
        let info: libc::siginfo_t = self.ask(libc::PTRACE_GETSIGINFO, 0).ok()?;
        Some(match info.si_code {
            code if code >> 8 == libc::PTRACE_EVENT_STOP => Stop::Interrupt,
            code if info.si_signo == libc::SIGTRAP && code == libc::SIGTRAP | 0x80 => {
                Stop::SystemCall
            }
            _ => Stop::Signal(info.si_signo),
        })
    }

    /// Whether it is traced by the caller, and has not exited.
    fn is_ours(self) -> bool {
        // Its status is left for its parent.
        let flags = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let only_ours = WaitIdOptions::from_bits_retain((libc::__WALL | libc::__WNOTHREAD) as u32);
        let status = waitid(WaitId::Pid(self.0), flags | only_ours);
        status.is_ok_and(|status| status.is_none_or(|status| status.trapped() || status.stopped()))
    }

    /// Polls, since a wait has no deadline and another thread of the caller's may take its report.
    fn await_stop(self, deadline: Instant) -> io::Result<Stop> {
        for round in 0.. {
            match self.stop() {
                Some(stop) => return Ok(stop),
                None if !self.is_ours() => return Err(Errno::SRCH),
                None if Instant::now() > deadline => break,
                None if round < 20 => thread::yield_now(),
                None => thread::sleep(Duration::from_micros(100)),
            }
        }
        Err(Errno::TIMEDOUT)
    }

    /// The signal that it is about to get, or 0.
    fn signal(self) -> c_int {
        if let Some(Stop::Signal(signal)) = self.stop() { signal } else { 0 }
    }

    /// One that has not stopped yet is let go when its tracer ends.
    fn release(self) {
        let _ = self.order(libc::PTRACE_DETACH, self.signal());
    }
}
