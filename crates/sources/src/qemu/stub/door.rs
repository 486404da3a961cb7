//! Finds or starts a guest's GDB stub.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use exoscope_memory::Refusal;
use rustix::net::sockopt::socket_peercred;
use serde_json::{Value, json};

use super::Stub;
use crate::qemu::qmp::{Qmp, connect_within};
use crate::qemu::{NAMED_SOCKET_PATIENCE, QemuProcess};
use crate::traps::{Shelf, taken};

/// The name of the device that we give QEMU.
const DEVICE: &str = "exoscope-stub";

/// The way to a QEMU guest's breakpoints.
#[derive(Clone)]
pub struct StubDoor {
    pub(crate) pid: i32,
    pub(crate) shelf: Shelf,
    /// A QMP socket that was free.
    qmp: Option<PathBuf>,
    /// The socket of a stub that the command line starts.
    socket: Option<PathBuf>,
    /// How this guest's manager gives it a stub.
    setting: String,
}

impl StubDoor {
    pub(crate) fn new(process: &QemuProcess, qmp: Option<&Path>) -> Self {
        let (pid, guest) = (process.pid(), process.vm());
        let option = |path: &str| format!("unix:{path},server=on,wait=off");
        let setting = match guest.hypervisor {
            "libvirt" => format!(
                "with `virsh edit`, add this to <domain>, and restart the guest: <commandline \
                xmlns='http://libvirt.org/schemas/domain/qemu/1.0'><arg value='-gdb'/><arg value='{}'/></commandline>",
                option(&format!(
                    "/var/lib/libvirt/qemu/{}.gdb",
                    guest.uuid.as_deref().unwrap_or("guest")
                ))
            ),
            _ => format!(
                "start QEMU with `-gdb {}`, or with a QMP socket that no other client holds",
                option("PATH")
            ),
        };
        let shelf = Shelf::of(&process.key());
        Self { pid, shelf, qmp: qmp.map(Into::into), socket: process.stub_socket(), setting }
    }

    /// Fails unless a stub can be had without a socket being named.
    pub fn ensure_reachable(&self) -> Result<(), Refusal> {
        if self.qmp.is_some() || self.socket.is_some() {
            return Ok(());
        }
        Err(Refusal::new("it has no GDB stub, and no free QMP socket to start one", &self.setting))
    }

    /// Connects, and removes whatever breakpoints an earlier client has left.
    pub fn open(&self, socket: Option<&Path>) -> Result<Stub, Refusal> {
        let claim = self.shelf.claim()?;
        let left = self.shelf.load().map_err(|error| self.shelf.trouble(&error))?;
        let earlier = left.as_ref().and_then(|record| record.socket.as_deref());
        let socket = socket.or(self.socket.as_deref()).or(earlier).map(Path::to_owned);
        if socket.is_none() {
            self.ensure_reachable()?;
        }
        Stub::start(self, claim, socket, left.unwrap_or_default())
    }

    /// Connects to a stub that is there, which stops the guest.
    pub(super) fn connect(&self, socket: &UnixStream, path: &Path) -> Result<(), Refusal> {
        connect_within(socket, path, NAMED_SOCKET_PATIENCE).map_err(|error| {
            match error.kind() {
                io::ErrorKind::WouldBlock => busy(),
                _ => Refusal::new(
                    format!("cannot connect to the Unix socket {}: {error}", path.display()),
                    format!("a stub on TCP cannot be used; {}", self.setting),
                ),
            }
        })?;
        let peer = socket_peercred(socket).ok().map(|peer| peer.pid.as_raw_pid());
        peer.filter(|&pid| pid != self.pid).and_then(QemuProcess::new).map_or(Ok(()), |other| {
            let cause = format!("{} belongs to the guest {}", path.display(), other.vm().name);
            Err(Refusal::new(cause, "give this guest's own socket"))
        })
    }

    /// From QEMU 8.1 on, the stub does not say whether connecting to it has stopped the guest.
    pub(super) fn is_known_to_be_stopped(&self) -> bool {
        let status =
            self.qmp().ok().and_then(|mut qmp| qmp.execute("query-status", json!({})).ok());
        status.is_some_and(|status| status["running"] == false)
    }

    fn qmp(&self) -> Result<Qmp, Refusal> {
        let path = self
            .qmp
            .as_ref()
            .ok_or_else(|| Refusal::new("it has no free QMP socket", &self.setting))?;
        Ok(Qmp::connect(path, NAMED_SOCKET_PATIENCE)?)
    }

    /// Starting a stub would end one that is there.
    pub(super) fn ensure_no_stub(&self) -> Result<(), Refusal> {
        let devices = self.qmp()?.execute("query-chardev", json!({}))?;
        let mut devices = devices.as_array().into_iter().flatten();
        let is_connected = |device: &Value| {
            device["filename"].as_str().is_some_and(|name| !name.starts_with("disconnected"))
        };
        if devices.clone().any(|device| device["label"] == DEVICE && is_connected(device)) {
            return Err(taken());
        }
        let found = devices.find(|device| device["label"] == "gdb");
        let has_option =
            QemuProcess::new(self.pid).is_some_and(|process| process.has_stub_option());
        if found.is_none() && !has_option {
            return Ok(());
        }
        Err(Refusal::new(
            "it has a GDB stub already",
            "name its Unix socket with --gdb; if it has none, end it with `gdbserver none` in the monitor",
        ))
    }

    /// Starts a stub on one end of a pair of sockets, which no other process can reach.
    pub(super) fn start_stub(&self, theirs: UnixStream) -> Result<(), Refusal> {
        let mut qmp = self.qmp()?;
        qmp.human("gdbserver none")?;
        let _ = qmp.execute("chardev-remove", json!({"id": DEVICE}));
        qmp.give(DEVICE, theirs.as_fd())?;
        let address = json!({"type": "fd", "data": {"str": DEVICE}});
        let backend = json!({"type": "socket", "data": {"addr": address, "server": false}});
        qmp.execute("chardev-add", json!({"id": DEVICE, "backend": backend}))?;
        match qmp.human(&format!("gdbserver chardev:{DEVICE}"))? {
            reply if reply.contains("Waiting") => Ok(()),
            reply => Err(Refusal::new(
                format!("QEMU starts no GDB stub: {}", reply.trim()),
                &self.setting,
            )),
        }
    }

    /// A stub that stays does no harm, since nothing can connect to it.
    pub(super) fn stop_stub(&self) {
        if let Ok(mut qmp) = self.qmp() {
            let _ = qmp.human("gdbserver none");
            let _ = qmp.execute("chardev-remove", json!({"id": DEVICE}));
        }
    }
}

pub(super) fn busy() -> Refusal {
    Refusal::new(
        "its GDB stub does not answer: a debugger holds it, or the socket is of another kind",
        "detach the debugger; --gdb takes the socket of QEMU's -gdb option",
    )
}
