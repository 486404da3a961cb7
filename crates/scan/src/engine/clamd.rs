//! ClamAV's daemon, on a Unix socket. It is sent each file's bytes.

use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use clamav_client::TransportProtocol;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, connect, socket_with};

use super::{Answer, Engine, EngineError, Session};

const CHUNK: usize = 64 << 10;
const PATIENCE: Duration = Duration::from_secs(5);
/// How long a daemon that has let a scan time out gets for a sign of life, before each further file.
const PATIENCE_AFTER_SILENCE: Duration = Duration::from_millis(100);

pub(crate) struct Clamd {
    socket: PathBuf,
    was_silent: AtomicBool,
}

struct Impatient<'a>(&'a Path, Duration);

impl TransportProtocol for Impatient<'_> {
    type Stream = UnixStream;

    fn connect(&self) -> io::Result<UnixStream> {
        let stream = UnixStream::from(socket_with(
            AddressFamily::UNIX,
            SocketType::STREAM,
            SocketFlags::CLOEXEC,
            None,
        )?);
        stream.set_read_timeout(Some(self.1))?;
        stream.set_write_timeout(Some(self.1))?;
        // The second of those also bounds the wait for a daemon whose queue is full.
        connect(&stream, &SocketAddrUnix::new(self.0)?)?;
        Ok(stream)
    }
}

impl Clamd {
    pub fn new(socket: PathBuf) -> Self {
        Self { socket, was_silent: AtomicBool::new(false) }
    }

    pub fn ping(&self) -> Result<(), EngineError> {
        let (socket, hint) =
            (&self.socket, "start clamd, and give the LocalSocket of its clamd.conf");
        match clamav_client::ping(Impatient(socket, PATIENCE)) {
            Ok(reply) if reply == clamav_client::PONG => Ok(()),
            Ok(_) => Err(EngineError::new(socket, "what answers there is not clamd", hint)),
            Err(error) => Err(EngineError::new(socket, explain(&error), hint)),
        }
    }

    /// What changes with each update of its official signatures.
    pub fn version(&self) -> Option<Vec<u8>> {
        clamav_client::get_version(Impatient(&self.socket, PATIENCE)).ok()
    }
}

impl Engine for Clamd {
    fn session(&self) -> Session<'_> {
        Box::new(|bytes, timeout| {
            if self.was_silent.load(Ordering::Relaxed) {
                clamav_client::ping(Impatient(&self.socket, PATIENCE_AFTER_SILENCE))
                    .map_err(|_| "clamd has stopped answering")?;
            }
            // Linux ends such a wait up to an eighth late, and the next file must know of it.
            let timeout = timeout.mul_f64(0.8);
            let reply =
                clamav_client::scan_buffer(bytes, Impatient(&self.socket, timeout), Some(CHUNK));
            let is_silent =
                reply.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
            self.was_silent.store(is_silent, Ordering::Relaxed);
            parse(&reply.map_err(|error| explain(&error))?)
        })
    }
}

fn explain(error: &io::Error) -> String {
    match error.kind() {
        ErrorKind::WouldBlock => "clamd does not answer in time".into(),
        ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => {
            "clamd has hung up, as it does on a file above its StreamMaxLength".into()
        }
        _ => format!("clamd cannot be reached: {error}"),
    }
}

/// Only `OK` is clean.
fn parse(reply: &[u8]) -> Answer {
    let reply = String::from_utf8_lossy(reply);
    let reply = reply.trim_end_matches('\0');
    match reply.strip_prefix("stream: ").map(|rest| (rest, rest.strip_suffix(" FOUND"))) {
        Some(("OK", _)) => Ok(Vec::new()),
        Some((_, Some(name))) if !name.starts_with("Heuristics.Limits.Exceeded") => {
            Ok(vec![name.into()])
        }
        _ => Err(format!("clamd says \"{reply}\"")),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_limit_that_was_met_is_neither_clean_nor_a_match() {
        assert_eq!(parse(b"stream: Lab.OK FOUND\0"), Ok(vec!["Lab.OK".into()]));
        assert!(parse(b"stream: Heuristics.Limits.Exceeded.MaxFileSize FOUND\0").is_err());
        assert!(parse(b"INSTREAM size limit exceeded. ERROR\0").is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn no_other_reply_is_clean(reply in "(stream: |OK| FOUND| ERROR|x|\0){0,5}") {
            let is_clean = parse(reply.as_bytes()) == Ok(Vec::new());
            prop_assert_eq!(is_clean, reply.trim_end_matches('\0') == "stream: OK");
        }
    }
}
