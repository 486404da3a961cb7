//! Starts an emulator that belongs to the lab.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{PTracer, Signal, set_parent_process_death_signal, set_ptracer};
use tempfile::TempDir;

use crate::{Guest, KernelFiles};

/// A folder for an emulator's files.
pub(crate) fn folder() -> Result<TempDir> {
    Ok(tempfile::Builder::new().prefix("exoscope-lab-").tempdir()?)
}

/// Gives QEMU a name that no other has, which later arguments may override, and no devices.
pub(crate) fn name(qemu: &mut Command) -> String {
    static STARTED: AtomicU32 = AtomicU32::new(0);
    let name = format!("lab-{}-{}", std::process::id(), STARTED.fetch_add(1, Ordering::Relaxed));
    qemu.args(["-name", &name, "-nodefaults", "-no-user-config", "-display", "none"]);
    name
}

/// Makes an emulator end with the thread that starts it, and no sooner.
pub(crate) fn tie_to_thread(emulator: &mut Command) {
    // Ctrl-C is for the caller, which may want its guest for a little longer.
    emulator.process_group(0);
    #[allow(unsafe_code)]
    // SAFETY: the closure only makes a system call, which is safe between fork and exec.
    unsafe {
        emulator.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?))
    };
}

/// Starts QEMU, with the guest's shell on its standard streams. It ends with the calling thread.
pub(crate) fn start(
    mut qemu: Command,
    name: String,
    folder: TempDir,
    kernel: Option<KernelFiles>,
) -> Result<Guest> {
    let (monitor, their_monitor) = UnixStream::pair()?;
    qemu.args(["-chardev", &format!("socket,id=lab,fd={}", their_monitor.as_raw_fd())]);
    qemu.args(["-mon", "lab,mode=control"]);
    tie_to_thread(&mut qemu);
    qemu.stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(File::create(folder.path().join("stderr"))?);
    let prepare = move || {
        // Lets the product read private RAM without root under Yama. Fails where Yama is absent.
        let _ = set_ptracer(PTracer::Any);
        Ok(fcntl_setfd(&their_monitor, FdFlags::empty())?)
    };
    #[allow(unsafe_code)]
    // SAFETY: the closure only makes system calls, which is safe between fork and exec.
    unsafe {
        qemu.pre_exec(prepare)
    };
    let child = qemu.spawn().context("cannot run QEMU; `make setup` installs it")?;
    drop(qemu);
    Guest::new(name, child, monitor, folder, kernel)
}
