//! A guest under stock QEMU. Its RAM comes from QEMU's process; its monitor, if one is free, only
//! says where that RAM lies, and gives registers and the run state.

mod backing;
mod command_line;
mod guess;
pub(crate) mod libvirt;
mod monitor;
mod pause;
mod process;
mod qmp;
mod registers;
mod stub;
mod threads;

use std::path::Path;
use std::time::Duration;

use exoscope_memory::Source;

use self::monitor::Monitor;
use self::pause::Stop;
pub(crate) use self::process::{QemuProcess, exited, processes};
use self::qmp::Qmp;
pub use self::stub::{Kind, Stub, StubDoor};
pub(crate) use self::threads::cpu_clocks;
use crate::ram::Layout;
use crate::traps::unpatch;
use crate::{Door, OpenError, Opened};

/// How long to wait for a socket that the user named, and for one that is merely worth a try.
const NAMED_SOCKET_PATIENCE: Duration = Duration::from_secs(3);
const FOUND_SOCKET_PATIENCE: Duration = Duration::from_millis(250);

pub(crate) fn open_socket(socket: &Path) -> Result<Opened, OpenError> {
    let mut qmp = Qmp::connect(socket, NAMED_SOCKET_PATIENCE)?;
    let process = QemuProcess::behind(&mut qmp)?;
    assemble(&process, Some((socket, monitor::layout(&mut qmp)?)))
}

pub(crate) fn open_pid(pid: &str) -> Result<Opened, OpenError> {
    let process = pid.parse().ok().and_then(QemuProcess::new).ok_or_else(|| {
        OpenError::not_found(
            "no QEMU has this process id",
            "`exoscope vms` lists the running guests",
        )
    })?;
    let sockets = process.qmp_sockets();
    let ask = |socket: &Path| {
        let mut qmp = Qmp::connect(socket, FOUND_SOCKET_PATIENCE).ok()?;
        // A later QEMU may have taken the path over.
        QemuProcess::behind(&mut qmp).ok().filter(|behind| behind.pid() == process.pid())?;
        monitor::layout(&mut qmp).ok()
    };
    assemble(&process, sockets.iter().find_map(|socket| Some((socket.as_path(), ask(socket)?))))
}

fn assemble(process: &QemuProcess, monitor: Option<(&Path, Layout)>) -> Result<Opened, OpenError> {
    let machine = process.command_line.merged(&["machine", "M"], "type");
    if ["confidential-guest-support", "memory-encryption"]
        .iter()
        .any(|key| machine.get(key).is_some())
    {
        return Err(OpenError::unusable(
            "it is a confidential guest, whose memory is encrypted",
            "the host cannot read it; take an image inside it, with AVML or LiME",
        ));
    }
    let presence = process.presence()?;
    let maps = process.maps()?;
    let layouts: Vec<Layout> = match &monitor {
        Some((_, layout)) => vec![layout.clone()],
        None => guess::layouts(&process.command_line, &maps)?,
    };
    let files = backing::shared(process, &maps, &layouts);
    let (memories, kind) = match &files {
        Some(files) => (files.memories(), "shared RAM"),
        None => (backing::private(process, layouts)?, "private RAM"),
    };
    let route = if monitor.is_some() { "with QMP" } else { "without QMP" };
    let description = format!("QEMU (pid {}), {kind}, {route}", process.pid());
    let guest = process.vm();
    let mut source = Source::new(guest.name, description, memories);
    source.uuid = guest.uuid;
    source.presence = Some(Box::new(presence));
    source.cpu_clocks = cpu_clocks(process);
    let door = StubDoor::new(process, monitor.as_ref().map(|monitor| monitor.0));
    if let Some((socket, _)) = monitor {
        source.registers = Some(Box::new(Monitor::new(socket)));
        source.pause = Some(Box::new(Stop { socket: socket.to_owned(), pid: process.pid() }));
        source.run_state = Some(Box::new(Monitor::new(socket)));
    }
    Ok(Opened {
        source: unpatch(source, &door.shelf),
        door: Some(Door::Qemu(door)),
        file: None,
        files,
    })
}
