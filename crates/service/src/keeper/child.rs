//! Starts a worker, and lends it a guest for as long as it runs.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{self, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use exoscope_sources::{Lender, Opened, Wire};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::config::Config;
use crate::protocol::{Job, Report, Task};
use crate::worker::find_user;
use crate::{Error, WORKER_ARGUMENT};

/// A worker. Dropping it ends it, and so does the end of the thread that started it.
pub(super) struct Child {
    pub process: process::Child,
    pub wire: Wire,
    pub lender: Lender,
    pub pooled_bytes: u64,
}

pub(super) enum News {
    Report(Report),
    /// It has taken or returned a loan.
    Loan,
    None,
}

impl Child {
    pub fn start(
        config: &Config,
        (target, opened): (OsString, Opened),
        task: Task,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<Self, Error> {
        let user = find_user(config.user.as_ref().map(|user| &*user.0))
            .map_err(|cause| Error::new(cause, "mend the configuration"))?;
        let start = || {
            let ((wire, their_wire), (loan, their_loan)) =
                (UnixStream::pair()?, UnixStream::pair()?);
            let lender = Lender::new(Wire(loan), target, opened)?;
            // This is the program that runs now, even if an upgrade has replaced its file.
            let mut command = Command::new("/proc/self/exe");
            command.arg0("exoscope").arg(WORKER_ARGUMENT).env_clear().process_group(0);
            command.envs(std::env::var_os("LD_LIBRARY_PATH").map(|path| ("LD_LIBRARY_PATH", path)));
            command.stdin(Stdio::piped()).stdout(OwnedFd::from(their_wire)).stderr(Stdio::null());
            let child =
                Self { process: command.spawn()?, wire: Wire(wire), lender, pooled_bytes: 0 };
            child
                .process
                .stdin
                .iter()
                .try_for_each(|orders| rustix::io::ioctl_fionbio(orders, true))?;
            child.wire.send(&Job { user, task }, &[&[their_loan.as_fd()], descriptors].concat())?;
            Ok(child)
        };
        start().map_err(cannot_start)
    }

    /// Serves its reads until there is something to tell. An error means that it has ended, or should.
    pub fn next(&mut self, patience: Option<Duration>) -> io::Result<News> {
        let deadline = patience.map(|patience| Instant::now() + patience);
        loop {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let timeout = left.and_then(|left| left.try_into().ok());
            let mut watched =
                [PollFd::new(&self.wire, PollFlags::IN), PollFd::new(&self.lender, PollFlags::IN)];
            if left == Some(Duration::ZERO)
                || rustix::io::retry_on_intr(|| poll(&mut watched, timeout.as_ref()))? == 0
            {
                return Ok(News::None);
            }
            // Its last words come before the end of its loan.
            if !watched[0].revents().is_empty() {
                return self.wire.receive().map(News::Report);
            }
            match self.lender.serve() {
                Ok(false) => {}
                Ok(true) => return Ok(News::Loan),
                Err(error) if error.kind() == io::ErrorKind::InvalidData => return Err(error),
                Err(_) => return self.wire.receive().map(News::Report),
            }
        }
    }

    /// Ends it after this time, unless the result has been dropped by then. It may stop in mid-message.
    pub fn kill_after(&self, patience: Duration) -> Result<Sender<()>, String> {
        let process = pidfd_open(Pid::from_child(&self.process), PidfdFlags::empty())
            .map_err(|error| error.to_string())?;
        let (guard, dropped) = mpsc::channel();
        let watch = move || {
            if dropped.recv_timeout(patience) == Err(RecvTimeoutError::Timeout) {
                let _ = pidfd_send_signal(&process, Signal::KILL);
            }
        };
        crate::spawn("watchdog", watch).map(|()| guard).map_err(|error| error.message)
    }

    /// Why it has ended without a word.
    pub fn cause_of_end(&mut self, error: &io::Error) -> Error {
        let _ = self.process.kill();
        let cause = match self.process.wait() {
            Ok(status) if error.kind() != io::ErrorKind::InvalidData => {
                format!("its worker has ended ({status})")
            }
            _ => format!("its worker has broken the rules: {error}"),
        };
        Error::new(
            cause,
            "unless the host ran out of memory, suspect the guest, and report this as a bug",
        )
    }
}

pub(super) fn cannot_start(error: io::Error) -> Error {
    Error::new(
        format!("its worker cannot be started: {error}"),
        "check the limits on files, tasks and memory",
    )
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
