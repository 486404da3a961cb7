//! The keeper itself.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use anyhow::Context;
use exoscope_ooh::{Changes, Options, Tracker};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use rustix::rand::{GetRandomFlags, getrandom};

use super::{Answer, Mark, Request, receive, send};
use crate::{Failure, Report};

/// A checkpoint's parent may be any of so many before it, as when some have failed.
const REMEMBERED: usize = 16;
/// For a client that stalls.
const PATIENCE: Duration = Duration::from_secs(10);

struct History {
    tracker: Tracker,
    /// It reads as empty once the process runs another program.
    maps: File,
    last: Mark,
    /// The latest collections, the newest first.
    collections: VecDeque<Changes>,
}

/// Serves the socket that is its standard input, in the background, until the process ends.
pub fn keep(pid: u32) -> anyhow::Result<()> {
    leave_caller()?;
    let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    let address = listener.local_addr()?;
    let process = i32::try_from(pid).ok().and_then(Pid::from_raw).context("no process id")?;
    let (process, mut history) = (pidfd_open(process, PidfdFlags::empty()).ok(), None);
    let mut last_words = None;
    while let Some(stream) = next_client(&listener, process.as_ref())? {
        let answer = match receive(&stream) {
            Ok(Request::Prepare) => History::ensure(&mut history, pid).map(|_| None),
            Ok(Request::Checkpoint { since }) => checkpoint(&mut history, pid, since),
            Ok(Request::Forget) => {
                history = None;
                Ok(None)
            }
            Err(error) => Err(Failure::of("read the request")(error)),
        };
        if history.is_none() {
            last_words = Some((stream, answer));
            break;
        }
        let _ = send(&stream, &answer);
    }
    // The socket goes first, so that the client's next request starts a new keeper.
    address.as_pathname().map(fs::remove_file).transpose()?;
    last_words.map_or(Ok(()), |(stream, answer)| send(&stream, &answer))
}

/// Whoever waits for the caller's output must not wait for the keeper too.
#[allow(unsafe_code)]
fn leave_caller() -> anyhow::Result<()> {
    // SAFETY: this program has opened nothing yet.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
    Ok(nix::unistd::daemon(false, true)?)
}

fn next_client(
    listener: &UnixListener,
    process: Option<&OwnedFd>,
) -> io::Result<Option<UnixStream>> {
    let mut files = vec![PollFd::new(listener, PollFlags::IN)];
    files.extend(process.map(|process| PollFd::new(process, PollFlags::IN)));
    rustix::io::retry_on_intr(|| poll(&mut files, None))?;
    if files[0].revents().is_empty() {
        return Ok(None);
    }
    let (stream, _) = listener.accept()?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.set_write_timeout(Some(PATIENCE))?;
    Ok(Some(stream))
}

/// A checkpoint does not fail for want of a method. It is a full one then.
fn checkpoint(history: &mut Option<History>, pid: u32, since: Option<Mark>) -> Answer {
    match History::ensure(history, pid).and_then(|history| history.since(since)) {
        Ok((report, mark)) => Ok(Some((report, Some(mark)))),
        Err(failure) if [libc::ESRCH, libc::EINVAL].contains(&failure.errno) => Err(failure),
        Err(failure) => Ok(Some((everything("none", &failure.message), None))),
    }
}

fn everything(method: &str, cause: &str) -> Report {
    let ranges = vec![[0, !(exoscope_ooh::PAGE_SIZE - 1)]];
    Report { ranges, lapse: Some(cause.into()), method: method.into() }
}

impl History {
    fn ensure(slot: &mut Option<Self>, pid: u32) -> Result<&mut Self, Failure> {
        let living =
            slot.take().filter(|own| own.maps.read_at(&mut [0], 0).is_ok_and(|length| length > 0));
        Ok(slot.insert(living.map_or_else(|| Self::start(pid), Ok)?))
    }

    /// The process may run now, since no checkpoint can refer to the time before the first.
    fn start(pid: u32) -> Result<Self, Failure> {
        let maps = File::open(format!("/proc/{pid}/maps"));
        let tracker = Options::new().pid(pid).held(true).start()?;
        let mut number = [0; 16];
        getrandom(&mut number, GetRandomFlags::empty()).map_err(Failure::of("draw a number"))?;
        Ok(Self {
            tracker,
            maps: maps.map_err(Failure::of("open the process's maps"))?,
            last: Mark { tracker: u128::from_ne_bytes(number), collection: 0 },
            collections: VecDeque::new(),
        })
    }

    fn since(&mut self, mark: Option<Mark>) -> Result<(Report, Mark), Failure> {
        self.collections.push_front(self.tracker.collect()?);
        self.collections.truncate(REMEMBERED);
        self.last.collection += 1;
        let own = mark.filter(|mark| mark.tracker == self.last.tracker);
        let age = own.and_then(|mark| self.last.collection.checked_sub(mark.collection));
        let method = self.tracker.method();
        let report = match age
            .map(|age| age as usize)
            .filter(|age| (1..=self.collections.len()).contains(age))
        {
            Some(age) => {
                let mut changes = Changes::default();
                self.collections.range(..age).rev().for_each(|later| changes.merge(later));
                Report::new(&changes, method)
            }
            None if mark.is_none() => everything(method.name(), "no parent has a mark"),
            None => everything(method.name(), "the parent's mark is too old, or another tracker's"),
        };
        Ok((report, self.last))
    }
}
