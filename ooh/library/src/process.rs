//! The tracked process, through files that stay bound to one run of one program.

use std::os::fd::OwnedFd;

use rustix::buffer::spare_capacity;
use rustix::fs::{self, FlockOperation, Mode, OFlags, SeekFrom};
use rustix::io::{self, Errno};
use rustix::process::{Pid, getpid};

use crate::error::{Error, ErrorKind, Result};
use crate::forks::ParentOnly;
use crate::layout::Layout;
use crate::pages::Pages;

pub(crate) struct Process {
    pub pid: Pid,
    /// Whether it is the one that tracks.
    pub is_own: bool,
    folder: OwnedFd,
    /// It reads as empty once the memory that it was opened on has gone.
    maps: OwnedFd,
}

/// The sole use of a method on a process, among all that use this library.
pub(crate) struct Claim(ParentOnly);

impl Process {
    pub fn open(pid: Pid) -> Result<Self> {
        let own = fs::readlink("/proc/self", Vec::new());
        if !own.is_ok_and(|own| own.as_bytes() == getpid().to_string().as_bytes()) {
            return Err(Error::unavailable("/proc is not mounted, or is another PID namespace's"));
        }
        let path = format!("/proc/{pid}");
        let folder = fs::open(&path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        let folder = folder.map_err(|errno| match errno {
            Errno::NOENT => Error::new(ErrorKind::Ended, format!("there is no process {pid}")),
            _ => Error::of(&format!("open {path}"))(errno),
        })?;
        let maps = open_in(&folder, pid, "maps", OFlags::RDONLY)?;
        let process = Self { pid, is_own: pid == getpid(), folder, maps };
        // Each thread has a folder too, in which a claim would exclude nobody.
        match process.status("Tgid:")? {
            Some(leader) if leader != pid.as_raw_pid() => Err(Error::new(
                ErrorKind::Invalid,
                format!("{pid} is a thread; its process is {leader}"),
            )),
            _ => Ok(process),
        }
    }

    pub fn file(&self, name: &str, access: OFlags) -> Result<OwnedFd> {
        open_in(&self.folder, self.pid, name, access)
    }

    pub fn status(&self, key: &str) -> Result<Option<i32>> {
        number_in(&self.file("status", OFlags::RDONLY)?, key)
    }

    pub fn maps(&self) -> Result<Vec<u8>> {
        Some(read_all(&self.maps)?).filter(|maps| !maps.is_empty()).ok_or_else(Error::ended)
    }

    pub fn layout(&self, scope: &Pages) -> Result<Layout> {
        Layout::parse(&self.maps()?, scope).ok_or_else(|| {
            Error::new(ErrorKind::System, format!("/proc/{}/maps has a strange line", self.pid))
        })
    }

    /// Locks one of its files, which stands for a method.
    pub fn claim(&self, name: &str) -> Result<Claim> {
        let file = ParentOnly::new(self.file(name, OFlags::RDONLY)?);
        match fs::flock(&file, FlockOperation::NonBlockingLockExclusive) {
            Ok(()) => Ok(Claim(file)),
            Err(Errno::WOULDBLOCK) => {
                Err(Error::new(ErrorKind::Busy, "another process tracks it in this way"))
            }
            Err(errno) => Err(Error::of("lock a file of the process")(errno)),
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // A child that is being spawned would otherwise keep the lock for a moment.
        let _ = fs::flock(&self.0, FlockOperation::Unlock);
    }
}

fn open_in(folder: &OwnedFd, pid: Pid, name: &str, access: OFlags) -> Result<OwnedFd> {
    fs::openat(folder, name, access | OFlags::CLOEXEC, Mode::empty()).map_err(|errno| match errno {
        Errno::NOENT if fs::statat(folder, "stat", fs::AtFlags::empty()).is_err() => Error::ended(),
        _ => Error::of(&format!("open /proc/{pid}/{name}"))(errno),
    })
}

/// Whether a `status` counts pages that the kernel or a device may write past the page tables.
pub(crate) fn has_pins(status: &OwnedFd) -> Result<bool> {
    Ok(number_in(status, "VmPin:")?.is_some_and(|size| size > 0))
}

/// The number on one line of a `status`.
fn number_in(status: &OwnedFd, key: &str) -> Result<Option<i32>> {
    let status = read_all(status)?;
    let text = String::from_utf8_lossy(&status);
    Ok(text
        .lines()
        .find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok()))
}

fn read_all(file: &OwnedFd) -> Result<Vec<u8>> {
    let failed = Error::of("read a file of the process");
    fs::seek(file, SeekFrom::Start(0)).map_err(&failed)?;
    let mut bytes = Vec::new();
    loop {
        bytes.reserve(8192);
        if io::retry_on_intr(|| io::read(file, spare_capacity(&mut bytes))).map_err(&failed)? == 0 {
            return Ok(bytes);
        }
    }
}
