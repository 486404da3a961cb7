//! Takes a guest from any state that a client of its stub can leave to the one it had before.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use super::StubDoor;
use super::wire::Wire;
use crate::qemu::NAMED_SOCKET_PATIENCE;
use crate::traps::Record;

/// The client never asks this, so the reply cannot be an old one.
const MARKER: (&str, &str) = ("qAttached", "1");
const MAX_THREADS: usize = 8192;
const A_YEAR: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// Removes every breakpoint, and lets the guest run unless somebody else has stopped it.
pub(super) fn undo(door: &StubDoor, socket: &UnixStream) -> io::Result<()> {
    let Some(record) = door.shelf.load()? else { return Ok(()) };
    let mut wire = Wire::new(socket.try_clone()?);
    // A QEMU that has answered before will again, and its guest needs us then.
    wire.patience = if record.listening { A_YEAR } else { NAMED_SOCKET_PATIENCE };
    match detach(&mut wire, &record) {
        Err(error) if error.kind() == ErrorKind::TimedOut && !record.listening => {
            // QEMU may accept this connection when its present client leaves, and stop the guest.
            wire.queue(format_args!("D;1"));
            let _ = wire.flush();
        }
        Err(error) if !has_closed(&error) => return Err(error),
        _ => {}
    }
    if record.socket.is_none() {
        door.stop_stub();
    }
    door.shelf.clear()
}

fn detach(wire: &mut Wire, record: &Record) -> io::Result<()> {
    wire.drain()?;
    let is_ours = wire.survey(MARKER)?.is_held_by_stub || record.paused;
    remove_all(wire, MARKER, &record.patches)?;
    let now = wire.survey(MARKER)?;
    if (is_ours || now.is_held_by_stub) && !now.is_handed_over {
        wire.ask(format_args!("D;1"))?;
    }
    Ok(())
}

/// Removes every breakpoint of a guest that has stopped, and any `int3` that KVM has lost track of.
pub(super) fn remove_all(
    wire: &mut Wire,
    marker: (&str, &str),
    patches: &BTreeMap<u64, u8>,
) -> io::Result<()> {
    let mut threads = Vec::new();
    let mut question = "qfThreadInfo";
    while let Some(thread) = wire
        .ask(format_args!("{question}"))?
        .strip_prefix(b"m")
        .filter(|_| threads.len() < MAX_THREADS)
    {
        threads.push(String::from_utf8_lossy(thread).into_owned());
        question = "qsThreadInfo";
    }
    for thread in threads {
        // QEMU takes this for the start of a session, and under emulation clears one vCPU.
        wire.queue(format_args!("Hc{thread}"));
        wire.queue(format_args!("?"));
        wire.survey(marker)?;
    }
    wire.ask(format_args!("Qqemu.PhyMemMode:1"))?;
    for (address, original) in patches {
        if wire.ask(format_args!("m{address:x},1"))? == b"cc" {
            wire.ask(format_args!("M{address:x},1:{original:02x}"))?;
        }
    }
    wire.ask(format_args!("Qqemu.PhyMemMode:0")).map(drop)
}

pub(super) fn has_closed(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionReset, InvalidInput, NotConnected, UnexpectedEof};
    // A socket that was never connected gives the last two.
    matches!(
        error.kind(),
        UnexpectedEof | BrokenPipe | ConnectionReset | NotConnected | InvalidInput
    )
}
