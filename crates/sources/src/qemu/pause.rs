//! Holds a guest still through QMP. The socket is left free for others meanwhile.

use std::path::PathBuf;

use exoscope_memory::{Pause, Paused, Refusal};
use rustix::io::{Errno, read};
use rustix::net::{
    AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType, connect, send, socket_with,
};
use rustix::process::{Pid, test_kill_process};
use serde_json::json;

use super::NAMED_SOCKET_PATIENCE;
use super::qmp::Qmp;
use crate::OpenError;
use crate::guardian::Guardian;

const RESUME: &[u8] = br#"{"execute": "qmp_capabilities"} {"execute": "cont", "id": "resumed"}"#;
const BY_HAND: &str =
    "close any other client of its QMP socket; `cont` in QEMU's monitor resumes it";

pub(super) struct Stop {
    pub socket: PathBuf,
    pub pid: i32,
}

impl Pause for Stop {
    fn pause(&self) -> Result<Option<Box<dyn Paused>>, Refusal> {
        let address = SocketAddrUnix::new(&self.socket)
            .map_err(|error| OpenError::of_path(&error.into(), "socket"))?;
        let mut qmp = Qmp::connect(&self.socket, NAMED_SOCKET_PATIENCE)?;
        if qmp.execute("query-status", json!({}))?["running"] == false {
            return Ok(None);
        }
        let pid = Pid::from_raw(self.pid);
        // Once this QEMU has ended, another may take its path over.
        let has_ended = move || pid.is_none_or(|pid| test_kill_process(pid) == Err(Errno::SRCH));
        #[allow(unsafe_code)]
        // SAFETY: both functions make only system calls, on a socket of their own.
        let guardian = unsafe {
            Guardian::start(move || has_ended() || resume(&address) == Ok(true), None, BY_HAND)
        }?;
        let stopped = qmp.execute("stop", json!({}));
        // QEMU may have obeyed and not answered in time. The guardian then needs the socket.
        drop(qmp);
        stopped?;
        Ok(Some(Box::new(guardian)))
    }

    fn impose(&self) -> Result<(), Refusal> {
        Qmp::connect(&self.socket, NAMED_SOCKET_PATIENCE)?.execute("stop", json!({}))?;
        Ok(())
    }

    fn lift(&self) -> Result<(), Refusal> {
        Qmp::connect(&self.socket, NAMED_SOCKET_PATIENCE)?.execute("cont", json!({}))?;
        Ok(())
    }
}

/// Waits for as long as another client holds the socket. It allocates nothing, so it parses nothing.
fn resume(address: &SocketAddrUnix) -> Result<bool, Errno> {
    let socket = socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    connect(&socket, address)?;
    send(&socket, RESUME, SendFlags::NOSIGNAL)?;
    let (mut replies, mut len) = ([0; 16 << 10], 0);
    let has = |replies: &[u8], word: &[u8]| replies.windows(word.len()).any(|part| part == word);
    while !has(&replies[..len], br#""resumed""#) {
        match read(&socket, &mut replies[len..])? {
            0 => return Ok(false),
            more => len += more,
        }
    }
    Ok(has(&replies[..len], br#""RESUME""#) || !has(&replies[..len], br#""error""#))
}
