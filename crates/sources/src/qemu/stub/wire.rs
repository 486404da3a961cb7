//! The client's side of GDB's remote protocol, as QEMU speaks it.
//!
//! A reply is acknowledged only with the next packet, since any byte stops a guest that runs.

use std::fmt::Arguments;
use std::io::{self, ErrorKind, Read, Write};
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use memchr::memchr;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{SendFlags, send};

/// QEMU sends at most 4 KiB at once.
const BUFFER: usize = 16 << 10;
/// Each stop flushes the guest's disks.
pub(super) const PATIENCE: Duration = Duration::from_secs(30);
/// Goes before all that is sent, since somebody may have let the guest run, and QEMU would then
/// swallow a byte. It ignores an interruption while it waits for an acknowledgement.
const INTERRUPT: &[u8] = b"\x03+\x03";
const MIGRATING: [&str; 6] =
    ["setup", "active", "wait-unplug", "pre-switchover", "device", "postcopy-active"];

pub(super) const INTERRUPTED: u8 = 2;
pub(super) const TRAPPED: u8 = 5;
pub(super) const MIGRATED: u8 = 24;

pub(super) struct Wire {
    pub socket: UnixStream,
    pub patience: Duration,
    input: Box<[u8; BUFFER]>,
    unread: Range<usize>,
    output: Vec<u8>,
}

/// The signal and the thread of a reply that says that the guest has stopped.
pub(super) fn stop_reply(packet: &[u8]) -> Option<(u8, u32)> {
    let text = str::from_utf8(packet.strip_prefix(b"T")?).ok()?;
    let (signal, rest) = text.split_once("thread:")?;
    // Once GDB has been there, threads come with their process.
    let thread = rest.split(';').next()?.rsplit('.').next()?;
    Some((u8::from_str_radix(signal, 16).ok()?, u32::from_str_radix(thread, 16).ok()?))
}

impl Wire {
    pub fn new(socket: UnixStream) -> Self {
        let (input, output) = (Box::new([0; BUFFER]), Vec::with_capacity(1024));
        Self { socket, patience: PATIENCE, input, unread: 0..0, output }
    }

    /// Adds a packet to those that [`Self::flush`] sends.
    pub fn queue(&mut self, packet: Arguments<'_>) {
        if self.output.is_empty() {
            self.output.extend(INTERRUPT);
        }
        self.output.push(b'$');
        let start = self.output.len();
        let _ = self.output.write_fmt(packet);
        let sum = self.output[start..].iter().fold(0_u8, |sum, &byte| sum.wrapping_add(byte));
        let _ = write!(self.output, "#{sum:02x}");
    }

    /// One write, so that QEMU gets all of them or none, whenever this process is killed.
    pub fn flush(&mut self) -> io::Result<()> {
        let sent = send(&self.socket, &self.output, SendFlags::NOSIGNAL);
        let is_whole = sent == Ok(self.output.len());
        self.output.clear();
        sent?;
        if is_whole { Ok(()) } else { Err(ErrorKind::WriteZero.into()) }
    }

    /// The next packet among the bytes that have come.
    pub fn take(&mut self) -> Option<Range<usize>> {
        let skipped = memchr(b'$', &self.input[self.unread.clone()]).unwrap_or(self.unread.len());
        self.unread.start += skipped;
        let end = self.unread.start + memchr(b'#', &self.input[self.unread.clone()])?;
        (end + 3 <= self.unread.end)
            .then(|| std::mem::replace(&mut self.unread.start, end + 3) + 1..end)
    }

    pub fn packet(&self, place: Range<usize>) -> &[u8] {
        &self.input[place]
    }

    /// Reads once from a socket that is ready.
    pub fn fill(&mut self) -> io::Result<()> {
        self.input.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        match self.socket.read(&mut self.input[self.unread.end..])? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            more => self.unread.end += more,
        }
        Ok(())
    }

    fn is_ready(&self, within: Duration) -> io::Result<bool> {
        let timeout = within.try_into().map_err(io::Error::other)?;
        let wait = || poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], Some(&timeout));
        Ok(rustix::io::retry_on_intr(wait)? > 0)
    }

    pub fn receive(&mut self) -> io::Result<Range<usize>> {
        let deadline = Instant::now() + self.patience;
        loop {
            if let Some(place) = self.take() {
                return Ok(place);
            }
            let left = deadline.saturating_duration_since(Instant::now());
            if left.is_zero() || !self.is_ready(left)? {
                return Err(ErrorKind::TimedOut.into());
            }
            self.fill()?;
        }
    }

    /// The next reply that is no stop.
    pub fn reply(&mut self) -> io::Result<&[u8]> {
        loop {
            let place = self.receive()?;
            if stop_reply(self.packet(place.clone())).is_none() {
                return Ok(self.packet(place));
            }
        }
    }

    pub fn ask(&mut self, packet: Arguments<'_>) -> io::Result<&[u8]> {
        self.queue(packet);
        self.flush()?;
        self.reply()
    }

    /// Whether the start of a packet has come. It is left to be read.
    pub fn has_packet(&mut self) -> io::Result<bool> {
        if self.is_ready(Duration::ZERO)? {
            self.fill()?;
        }
        Ok(self.input[self.unread.clone()].contains(&b'$'))
    }

    /// Forgets the packets that have come, and says whether a stop was among them.
    pub fn drain(&mut self) -> io::Result<bool> {
        let mut has_stopped = false;
        loop {
            while let Some(place) = self.take() {
                has_stopped |= stop_reply(self.packet(place)).is_some();
            }
            if !self.is_ready(Duration::ZERO)? {
                return Ok(has_stopped);
            }
            self.fill()?;
        }
    }

    /// Stops the guest if it runs, and asks after it. `marker` is a question and the start of its
    /// reply, which no reply that is still on its way may have.
    pub fn survey(&mut self, marker: (&str, &str)) -> io::Result<Survey> {
        for command in ["info status", "info migrate", "info kvm"] {
            self.queue(format_args!("qRcmd,{}", Hex(command.as_bytes())));
        }
        self.queue(format_args!("{}", marker.0));
        self.flush()?;
        let (mut survey, deadline) = (Survey::default(), Instant::now() + self.patience);
        while Instant::now() <= deadline {
            let place = self.receive()?;
            let packet = self.packet(place);
            if packet.starts_with(marker.1.as_bytes()) && packet.len() < 32 {
                return Ok(survey);
            }
            survey.note(packet);
        }
        Err(ErrorKind::TimedOut.into())
    }
}

/// What QEMU says of its guest.
#[derive(Clone, Copy, Default)]
pub(super) struct Survey {
    /// Whether the stub has stopped it, and not somebody else.
    pub is_held_by_stub: bool,
    pub has_kvm: bool,
    pub is_migrating: bool,
    /// Whether it belongs to another host, and so must not run here.
    pub is_handed_over: bool,
}

impl Survey {
    fn note(&mut self, packet: &[u8]) {
        self.is_held_by_stub |= matches!(stop_reply(packet), Some((INTERRUPTED | TRAPPED, _)));
        // The monitor's text comes in whole lines.
        let (Some(digits), mut text) = (packet.strip_prefix(b"O"), [0; 256]) else { return };
        let Some(text) = text.get_mut(..digits.len() / 2) else { return };
        let _ = hex::decode_to_slice(digits, text);
        let text = str::from_utf8(text).unwrap_or_default();
        self.has_kvm |= text.trim_end().ends_with("support: enabled");
        for (_, state) in text.lines().filter_map(|line| line.split_once("tatus:")) {
            match state.trim() {
                "paused (debug)" => self.is_held_by_stub = true,
                state if state.contains("migrate") => self.is_handed_over = true,
                state => self.is_migrating |= MIGRATING.contains(&state),
            }
        }
    }
}

/// Displays as the protocol wants bytes.
pub(super) struct Hex<'a>(pub &'a [u8]);

impl std::fmt::Display for Hex<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_stop_names_its_thread_in_either_spelling() {
        assert_eq!(stop_reply(b"T05thread:0a;"), Some((5, 10)));
        assert_eq!(stop_reply(b"T18thread:p01.02;"), Some((24, 2)));
        assert_eq!(stop_reply(b"OK"), None);
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn packets_are_found_wherever_reads_cut_them(
            packets in prop::collection::vec(("[+x]{0,3}", "[0-9a-fTOK:;]{0,40}"), 1..6),
            piece in 1..30_usize,
        ) {
            let (ours, mut theirs) = UnixStream::pair().unwrap();
            let text: String = packets.iter().map(|(noise, body)| format!("{noise}${body}#00")).collect();
            let (mut wire, mut found) = (Wire::new(ours), Vec::new());
            for part in text.as_bytes().chunks(piece) {
                theirs.write_all(part).unwrap();
                wire.fill().unwrap();
                while let Some(place) = wire.take() {
                    found.push(String::from_utf8(wire.packet(place).into()).unwrap());
                }
            }
            prop_assert_eq!(found, packets.into_iter().map(|packet| packet.1).collect::<Vec<_>>());
        }
    }
}
