//! A brief QMP connection. A socket serves one client at a time, and others need theirs.

use std::io::{self, BufRead, BufReader, IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::cmsg_space;
use rustix::net::sockopt::socket_peercred;
use rustix::net::{
    AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix,
    SocketFlags, SocketType, connect, sendmsg, socket_with,
};
use serde_json::{Value, json};

use crate::OpenError;

/// Once QEMU has greeted us, this is how long the whole conversation may take.
const CONVERSATION: Duration = Duration::from_secs(5);
/// The registers of 1,024 vCPUs take about 6 MiB.
const MAX_MESSAGE: u64 = 16 << 20;

const QMP_OPTION: &str = "QEMU makes a QMP socket with `-qmp unix:PATH,server=on,wait=off`; \
    or give the guest's name, which needs no socket";

pub(super) struct Qmp {
    stream: BufReader<TimedStream>,
}

/// A deadline for all reads together, which a peer cannot extend by sending a byte at a time.
struct TimedStream {
    socket: UnixStream,
    deadline: Instant,
}

impl Read for TimedStream {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let left =
            self.deadline.checked_duration_since(Instant::now()).filter(|left| !left.is_zero());
        self.socket.set_read_timeout(Some(left.ok_or(io::ErrorKind::WouldBlock)?))?;
        self.socket.read(into)
    }
}

impl Qmp {
    /// Connects, and waits `patience` for the greeting. Nothing is sent to a peer that gives none.
    pub fn connect(path: &Path, patience: Duration) -> Result<Self, OpenError> {
        let deadline = Instant::now() + patience;
        let socket = unconnected().map_err(failure)?;
        connect_within(&socket, path, patience).map_err(failure)?;
        let mut qmp = Self { stream: BufReader::new(TimedStream { socket, deadline }) };
        if qmp.receive()?.get("QMP").is_none() {
            return Err(not_qmp());
        }
        qmp.stream.get_mut().deadline = Instant::now() + CONVERSATION;
        qmp.execute("qmp_capabilities", json!({}))?;
        Ok(qmp)
    }

    /// The process that made the socket, which may be QEMU's manager.
    pub fn peer(&self) -> Option<i32> {
        Some(socket_peercred(&self.stream.get_ref().socket).ok()?.pid.as_raw_pid())
    }

    pub fn execute(&mut self, command: &str, arguments: Value) -> Result<Value, OpenError> {
        let request = format!("{}\n", json!({"execute": command, "arguments": arguments}));
        self.stream.get_mut().socket.write_all(request.as_bytes()).map_err(failure)?;
        self.outcome(command)
    }

    /// Hands QEMU a descriptor, which later commands know by this name.
    pub fn give(&mut self, name: &str, descriptor: BorrowedFd<'_>) -> Result<(), OpenError> {
        let request = json!({"execute": "getfd", "arguments": {"fdname": name}}).to_string();
        let (descriptors, mut room) =
            ([descriptor], [MaybeUninit::uninit(); cmsg_space!(ScmRights(1))]);
        let mut control = SendAncillaryBuffer::new(&mut room);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        let (socket, text) = (&self.stream.get_ref().socket, [IoSlice::new(request.as_bytes())]);
        sendmsg(socket, &text, &mut control, SendFlags::NOSIGNAL)
            .map_err(|error| failure(error.into()))?;
        self.outcome("getfd").map(drop)
    }

    fn outcome(&mut self, command: &str) -> Result<Value, OpenError> {
        loop {
            let mut message = self.receive()?;
            if let Some(result) = message.get_mut("return") {
                return Ok(result.take());
            }
            if let Some(error) = message.get("error") {
                let cause = format!("QEMU refused `{command}`: {}", error["desc"]);
                return Err(OpenError::unusable(
                    cause,
                    "give the guest's name, which needs no socket",
                ));
            }
        }
    }

    /// Runs a command of the human monitor, for what QMP has no command of its own.
    pub fn human(&mut self, line: &str) -> Result<String, OpenError> {
        let reply = self.execute("human-monitor-command", json!({"command-line": line}))?;
        Ok(reply.as_str().unwrap_or_default().to_owned())
    }

    /// A message takes several lines on a `-qmp-pretty` socket.
    fn receive(&mut self) -> Result<Value, OpenError> {
        if self.stream.fill_buf().map_err(failure)?.is_empty() {
            return Err(failure(io::ErrorKind::UnexpectedEof.into()));
        }
        let mut messages =
            serde_json::Deserializer::from_reader((&mut self.stream).take(MAX_MESSAGE)).into_iter();
        match messages.next() {
            Some(Ok(message)) => Ok(message),
            Some(Err(error)) if error.is_io() => Err(failure(error.into())),
            Some(Err(_)) => Err(not_qmp()),
            None => Err(failure(io::ErrorKind::UnexpectedEof.into())),
        }
    }
}

pub(super) fn unconnected() -> io::Result<UnixStream> {
    Ok(socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?.into())
}

/// Connecting blocks while the listener's backlog is full, but heeds the timeout for writes.
pub(super) fn connect_within(
    socket: &UnixStream,
    path: &Path,
    patience: Duration,
) -> io::Result<()> {
    socket.set_write_timeout(Some(patience))?;
    Ok(connect(socket, &SocketAddrUnix::new(path)?)?)
}

fn not_qmp() -> OpenError {
    OpenError::unusable("the socket does not speak QMP", QMP_OPTION)
}

fn failure(error: io::Error) -> OpenError {
    use io::ErrorKind::{
        BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof, WouldBlock,
    };
    match error.kind() {
        WouldBlock => OpenError::unusable(
            "the socket did not answer; another client may hold it, or it is not QMP",
            "close the other client, or give the guest's name, which needs no socket",
        ),
        ConnectionRefused => {
            OpenError::not_found("nothing listens on a socket at this path", QMP_OPTION)
        }
        UnexpectedEof | BrokenPipe | ConnectionReset => {
            OpenError::unusable("the socket closed; QEMU has ended, or it is not QMP", QMP_OPTION)
        }
        _ => OpenError::of_path(&error, "socket"),
    }
}
