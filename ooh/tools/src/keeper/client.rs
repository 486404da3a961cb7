//! Asks a keeper, and starts it if there is none.

use std::fs::{self, DirBuilder, File};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, io};

use anyhow::{Context, ensure};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use rustix::process::geteuid;

use super::{Answer, Mark, PROTOCOL, Request, receive, send};
use crate::{Failure, Report};

/// Longer than any collection takes.
const PATIENCE: Duration = Duration::from_secs(120);

pub(crate) fn prepare(pid: u32) -> Result<(), Failure> {
    ask(pid, &Request::Prepare)?;
    let mut descendants = children(pid);
    while let Some(pid) = descendants.pop() {
        // It may have ended. If not, its checkpoint tries again, and says why that fails.
        let _ = ask(pid, &Request::Prepare);
        descendants.extend(children(pid));
    }
    Ok(())
}

pub(crate) fn checkpoint(
    pid: u32,
    parent: Option<BorrowedFd<'_>>,
    images: BorrowedFd<'_>,
) -> Result<Report, Failure> {
    let since = parent.and_then(|parent| Mark::read(parent, pid));
    let answer = ask(pid, &Request::Checkpoint { since })?;
    let (report, mark) = answer.ok_or("it sent no pages").map_err(Failure::of("ask the keeper"))?;
    Mark::write(mark, images, pid).map_err(Failure::of("write the checkpoint's mark"))?;
    Ok(report)
}

/// Ends the keeper of a process. Says whether it had one.
pub fn forget(pid: u32) -> Result<bool, Failure> {
    match UnixStream::connect(socket(pid)?) {
        Ok(stream) => exchange(&stream, &Request::Forget).map(|_| true),
        Err(_) => Ok(false),
    }
}

fn children(pid: u32) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok());
    lists
        .collect::<Vec<_>>()
        .join(" ")
        .split_whitespace()
        .filter_map(|pid| pid.parse().ok())
        .collect()
}

fn ask(pid: u32, request: &Request) -> Answer {
    let socket = socket(pid)?;
    let stream = UnixStream::connect(&socket).or_else(|_| start_keeper(pid, &socket));
    exchange(
        &stream.map_err(|error| Failure::of("start `exoscope-ooh keep`")(format!("{error:#}")))?,
        request,
    )
}

fn exchange(stream: &UnixStream, request: &Request) -> Answer {
    let talk = || {
        stream.set_read_timeout(Some(PATIENCE))?;
        send(stream, request)?;
        receive(stream)
    };
    talk().map_err(Failure::of("ask the keeper"))?
}

fn socket(pid: u32) -> Result<PathBuf, Failure> {
    let own_folder = || {
        let base = match env::var_os("XDG_RUNTIME_DIR") {
            _ if geteuid().is_root() => PathBuf::from("/run"),
            base => base.context("XDG_RUNTIME_DIR is not set")?.into(),
        };
        let folder = base.join("exoscope-ooh");
        let named = || folder.display().to_string();
        DirBuilder::new().recursive(true).mode(0o700).create(&folder).with_context(named)?;
        let found = fs::symlink_metadata(&folder).with_context(named)?;
        ensure!(
            found.uid() == geteuid().as_raw() && found.mode() & 0o77 == 0,
            "others may use {}",
            named()
        );
        Ok(folder)
    };
    let folder = own_folder()
        .map_err(|error| Failure::of("make a folder for the keeper")(format!("{error:#}")))?;
    // Containers may share the folder, and each has its own ids.
    let namespace =
        fs::metadata("/proc/self/ns/pid").map_err(Failure::of("find the PID namespace"))?;
    Ok(folder.join(format!("{}-{pid}.{PROTOCOL}", namespace.ino())))
}

/// The socket listens before the keeper starts, so nobody has to wait for it to appear.
fn start_keeper(pid: u32, socket: &Path) -> anyhow::Result<UnixStream> {
    let folder = File::open(socket.parent().context("the socket has no folder")?)?;
    folder.lock()?;
    if let Ok(stream) = UnixStream::connect(socket) {
        return Ok(stream);
    }
    let _ = fs::remove_file(socket);
    let listener = OwnedFd::from(UnixListener::bind(socket)?);
    let stream = UnixStream::connect(socket)?;
    let mut keeper = Command::new("exoscope-ooh");
    keeper
        .args(["keep", &pid.to_string()])
        .stdin(listener)
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    // CRIU takes the end of any child that it sees for a crash.
    let mask = SigSet::from(Signal::SIGCHLD).thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let status = keeper.status();
    mask.thread_set_mask()?;
    match status {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            anyhow::bail!("it is not on the PATH")
        }
        _ => Ok(stream),
    }
}
