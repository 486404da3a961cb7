//! Takes a guest from any state that a client of its stub can leave to the one it had before.

use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use super::StubDoor;
use super::wire::Wire;
use crate::qemu::NAMED_SOCKET_PATIENCE;

/// The client never asks this, so the reply cannot be an old one.
const MARKER: (&str, &str) = ("qAttached", "1");
const A_YEAR: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// Removes every breakpoint, and lets the guest run unless somebody else has stopped it.
pub(super) fn undo(door: &StubDoor, socket: &UnixStream) -> io::Result<()> {
    let Some(record) = door.shelf.load()? else { return Ok(()) };
    let mut wire = Wire::new(socket.try_clone()?);
    // A QEMU that has answered before will again, and its guest needs us then.
    wire.patience = if record.listening { A_YEAR } else { NAMED_SOCKET_PATIENCE };
    match detach(&mut wire, record.paused) {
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

fn detach(wire: &mut Wire, have_paused: bool) -> io::Result<()> {
    wire.drain()?;
    let is_ours = wire.survey(MARKER)?.is_held_by_stub || have_paused;
    remove_all(wire, MARKER)?;
    let now = wire.survey(MARKER)?;
    if (is_ours || now.is_held_by_stub) && !now.is_handed_over {
        wire.queue(format_args!("D;1"));
        wire.flush()?;
        wire.reply()?;
    }
    Ok(())
}

/// QEMU takes this question for the start of a new session. Its reply looks like a stop.
pub(super) fn remove_all(wire: &mut Wire, marker: (&str, &str)) -> io::Result<()> {
    wire.queue(format_args!("?"));
    wire.survey(marker).map(drop)
}

pub(super) fn has_closed(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionReset, InvalidInput, NotConnected, UnexpectedEof};
    // A socket that was never connected gives the last two.
    matches!(
        error.kind(),
        UnexpectedEof | BrokenPipe | ConnectionReset | NotConnected | InvalidInput
    )
}
