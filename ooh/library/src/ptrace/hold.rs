//! Keeps every thread of a process still.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Instant;

use rustix::fs::{self, Mode, OFlags, RawDir, SeekFrom};
use rustix::io::{self, Errno};
use rustix::process::Pid;
use rustix::thread::gettid;

use super::{PATIENCE, Tracee, as_tracer};
use crate::helper::Helper;

/// A thread of this process that writes no private memory, and that the others may be waiting for.
pub(crate) static SPARED: AtomicI32 = AtomicI32::new(0);

/// Runs a job in the helper while the threads in the folder `tasks` stand still.
pub(crate) fn while_stopped<T: Send>(
    helper: &mut Helper,
    (pid, is_own, tasks): (Pid, bool, &OwnedFd),
    job: &mut (impl FnMut() -> T + Send),
) -> io::Result<T> {
    let spared =
        if is_own { [gettid().as_raw_pid(), SPARED.load(Ordering::SeqCst)] } else { [0; 2] };
    as_tracer(helper, pid, is_own, || {
        let outcome = stop_all(tasks, spared).map(|()| job());
        let _ = each_thread(tasks, spared, |thread, _| {
            thread.release();
            Ok(())
        });
        outcome
    })
}

/// A thread may start others until it stops, so the list is read until it shows none that runs.
fn stop_all(tasks: &OwnedFd, spared: [i32; 2]) -> io::Result<()> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let mut is_still = true;
        each_thread(tasks, spared, |thread, name| {
            if thread.stop().is_some() || is_zombie(tasks, name) {
                return Ok(());
            }
            is_still = false;
            match thread.seize().and_then(|()| thread.await_stop(deadline)) {
                Err(Errno::PERM) if is_zombie(tasks, name) => Ok(()),
                Ok(_) | Err(Errno::SRCH) => Ok(()),
                Err(errno) => Err(errno),
            }
        })?;
        if is_still {
            return Ok(());
        } else if Instant::now() > deadline {
            return Err(Errno::TIMEDOUT);
        }
    }
}

fn each_thread(
    tasks: &OwnedFd,
    spared: [i32; 2],
    mut visit: impl FnMut(Tracee, &CStr) -> io::Result<()>,
) -> io::Result<()> {
    fs::seek(tasks, SeekFrom::Start(0))?;
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut entries = RawDir::new(tasks, &mut buffer);
    while let Some(entry) = entries.next().transpose()? {
        let id = entry.file_name().to_str().ok().and_then(|name| name.parse().ok());
        if let Some(id) = id.filter(|id| !spared.contains(id)).and_then(Pid::from_raw) {
            visit(Tracee(id), entry.file_name())?;
        }
    }
    Ok(())
}

/// Also if it has gone.
fn is_zombie(tasks: &OwnedFd, name: &CStr) -> bool {
    let mut line = [0; 128];
    let open = |folder: &OwnedFd, name| fs::openat(folder, name, OFlags::CLOEXEC, Mode::empty());
    let stat = open(tasks, name).and_then(|folder| open(&folder, c"stat"));
    match stat.and_then(|stat| io::read(stat, &mut line)) {
        // The state follows the name, which may hold brackets itself.
        Ok(_) => matches!(line.rsplit(|&byte| byte == b')').next(), Some([b' ', b'Z' | b'X', ..])),
        Err(errno) => matches!(errno, Errno::NOENT | Errno::SRCH),
    }
}
