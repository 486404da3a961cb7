//! A child process that ends a pause or removes breakpoints, so that the guest runs on even if this
//! process is killed.
#![allow(unsafe_code)]

use std::io::{self, Read};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;
use std::{mem, process, ptr, thread};

use exoscope_memory::{Paused, Refusal};
use procfs::process::Process;

/// After this, the child is left to wait for the hypervisor by itself.
const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) struct Guardian<F: Fn() -> bool> {
    /// The child, until the pause has ended, and the socket whose end it waits for.
    child: Option<(libc::pid_t, UnixStream)>,
    resume: F,
    hint: &'static str,
    /// A program that forks has a copy of this in each child, which must end nothing.
    owner: u32,
}

impl<F: Fn() -> bool> Guardian<F> {
    /// Starts the child, before the guest is paused. `hint` says how to resume the guest by hand.
    ///
    /// # Safety
    ///
    /// `resume` runs after a fork. It may take no lock, allocate nothing, and use no descriptor
    /// that is open now but `kept`.
    pub unsafe fn start(
        resume: F,
        kept: Option<RawFd>,
        hint: &'static str,
    ) -> Result<Self, Refusal> {
        // SAFETY: the caller vouches for it.
        let child = unsafe { fork(|| Some(&resume), kept.as_slice()) }?;
        Ok(Self { child: Some(child), resume, hint, owner: process::id() })
    }

    /// The same, where the child needs things of its own. `prepare` gets them, and returns what the
    /// child does in the end. `resume` is for when the child has been killed.
    ///
    /// # Safety
    ///
    /// As above, for `prepare` and its result. They may use the C library's allocator and loader,
    /// which it keeps sound across a fork.
    pub unsafe fn start_prepared<G: FnOnce() -> bool>(
        prepare: impl FnOnce() -> Option<G>,
        resume: F,
        kept: &[RawFd],
        hint: &'static str,
    ) -> Result<Self, Refusal> {
        // SAFETY: the caller vouches for it.
        let child = unsafe { fork(prepare, kept) }?;
        Ok(Self { child: Some(child), resume, hint, owner: process::id() })
    }

    /// Ends the child with nothing resumed, since the guest was not paused after all.
    pub fn dismiss(mut self) {
        if let Some((pid, _socket)) = self.child.take() {
            // SAFETY: the process is our child, and has not been waited for.
            unsafe { libc::kill(pid, libc::SIGKILL) };
            reap(pid);
        }
    }

    fn end(&mut self) -> Result<(), &'static str> {
        let Some((pid, mut socket)) = self.child.take().filter(|_| self.owner == process::id())
        else {
            return Ok(());
        };
        let _ = socket.shutdown(Shutdown::Write);
        let _ = socket.set_read_timeout(Some(PATIENCE));
        let mut answer = [0];
        let has_resumed = match socket.read_exact(&mut answer) {
            Ok(()) => answer == [1],
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                let _ = thread::Builder::new().spawn(move || reap(pid));
                return Err("the guest stays paused until its hypervisor answers");
            }
            // Somebody has killed the child.
            Err(_) => (self.resume)(),
        };
        reap(pid);
        if has_resumed { Ok(()) } else { Err("the hypervisor did not resume the guest") }
    }
}

/// Returns once the child is out of this process's group, and prepared.
unsafe fn fork<G: FnOnce() -> bool>(
    prepare: impl FnOnce() -> Option<G>,
    kept: &[RawFd],
) -> Result<(libc::pid_t, UnixStream), Refusal> {
    let failed = |error: io::Error| Refusal {
        cause: format!("cannot start the process that makes sure of its resuming: {error}"),
        hint: "check the limits on processes and open files".into(),
    };
    let (mut ours, theirs) = UnixStream::pair().map_err(failed)?;
    let status = Process::myself().and_then(|myself| myself.status());
    let descriptors = status.map_err(|error| failed(io::Error::other(error)))?.fdsize as RawFd;
    // SAFETY: zeros are a valid set of signals. The child never returns.
    let pid = unsafe {
        // The child keeps this mask, so only SIGKILL ends it early.
        let (mut all, mut before) = mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let pid = libc::fork();
        if pid == 0 {
            libc::setsid();
            // So that `killall` spares it.
            libc::prctl(libc::PR_SET_NAME, c"guest-guardian".as_ptr());
            // A QMP connection that stayed open here would shut every other client out.
            let socket = theirs.as_raw_fd();
            for other in (0..descriptors).filter(|fd| *fd != socket && !kept.contains(fd)) {
                libc::close(other);
            }
            let _ = catch_unwind(AssertUnwindSafe(|| {
                let Some(resume) = prepare() else { return };
                let mut byte = 0_u8;
                // Other children of the parent's may keep its end of the socket open.
                let parent = libc::syscall(libc::SYS_pidfd_open, libc::getppid(), 0) as RawFd;
                let mut both = [socket, parent].map(|fd| libc::pollfd {
                    fd,
                    events: libc::POLLIN,
                    revents: 0,
                });
                libc::write(socket, (&raw const byte).cast(), 1);
                while libc::poll(both.as_mut_ptr(), 2, -1) < 0
                    && *libc::__errno_location() == libc::EINTR
                {}
                byte = resume().into();
                libc::write(socket, (&raw const byte).cast(), 1);
            }));
            libc::_exit(0);
        }
        let pid = if pid < 0 { Err(io::Error::last_os_error()) } else { Ok(pid) };
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        pid.map_err(failed)?
    };
    drop(theirs);
    ours.read_exact(&mut [0]).inspect_err(|_| reap(pid)).map_err(failed)?;
    Ok((pid, ours))
}

fn reap(pid: libc::pid_t) {
    // SAFETY: no status is asked for.
    unsafe { libc::waitpid(pid, ptr::null_mut(), 0) };
}

impl<F: Fn() -> bool + Send> Paused for Guardian<F> {
    fn resume(mut self: Box<Self>) -> Result<(), Refusal> {
        self.end().map_err(|cause| Refusal { cause: cause.into(), hint: self.hint.into() })
    }
}

impl<F: Fn() -> bool> Drop for Guardian<F> {
    fn drop(&mut self) {
        let _ = self.end();
    }
}
