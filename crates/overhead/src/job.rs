//! A command of this host's, in a session of its own. So Ctrl-C does not reach it, it cannot stop to
//! ask the terminal for a password, and all that it starts can be ended.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{ChildStdin, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group, set_parent_process_death_signal, setsid};

use crate::error::quoted;

/// A longer line comes in pieces.
const MAX_LINE: u64 = 1 << 20;
const MAX_QUEUED: usize = 64;
/// A program that it left in the background may hold its output open for good.
const LAST_WORDS: Duration = Duration::from_millis(250);

/// Dropping it kills whatever is left of it.
pub(crate) struct Job {
    group: Pid,
    input: Option<ChildStdin>,
    messages: Receiver<Message>,
    open_streams: usize,
    ended: Option<(Instant, ExitStatus)>,
    /// The last line of its standard error.
    complaint: String,
}

enum Message {
    Output(Instant, String),
    Complaint(String),
    Closed,
    Ended(Instant, ExitStatus),
}

/// What a job did next.
pub(crate) enum Happening {
    /// It printed this line, at this time.
    Line(Instant, String),
    /// It ended at this time, and all its lines have been given.
    Ended(Instant, ExitStatus),
    /// Nothing, by the deadline.
    Nothing,
}

impl Job {
    pub fn shell(line: &str) -> io::Result<Self> {
        Self::start(Command::new("sh").args(["-c", line]))
    }

    /// Starts one that would never end by itself. It gets SIGINT if this thread is killed.
    pub fn tied(command: &mut Command) -> io::Result<Self> {
        #[allow(unsafe_code)]
        // SAFETY: the closure makes one system call, which is safe between fork and exec.
        Self::start(unsafe {
            command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::INT))?))
        })
    }

    pub fn start(command: &mut Command) -> io::Result<Self> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        #[allow(unsafe_code)]
        // SAFETY: the closure makes one system call, which is safe between fork and exec.
        let mut child = unsafe { command.pre_exec(|| Ok(setsid().map(drop)?)) }.spawn()?;
        let (sender, messages) = mpsc::sync_channel(MAX_QUEUED);
        let output = |line| Message::Output(Instant::now(), line);
        forward(child.stdout.take().expect("it is piped"), sender.clone(), output);
        forward(child.stderr.take().expect("it is piped"), sender.clone(), Message::Complaint);
        let (group, input) = (Pid::from_child(&child), child.stdin.take());
        thread::spawn(move || {
            child.wait().map(|status| sender.send(Message::Ended(Instant::now(), status)).is_ok())
        });
        Ok(Self { group, input, messages, open_streams: 2, ended: None, complaint: String::new() })
    }

    /// The id of its process, and of its session.
    pub fn id(&self) -> i32 {
        self.group.as_raw_pid()
    }

    /// A job that no longer reads has ended, or soon will, and [`Self::next`] tells that.
    pub fn send_line(&mut self) {
        let _ = self.input.as_mut().map(|input| input.write_all(b"\n"));
    }

    pub fn close_input(&mut self) {
        self.input = None;
    }

    pub fn signal(&self, signal: Signal) {
        let _ = kill_process_group(self.group, signal);
    }

    pub fn next(&mut self, deadline: Instant) -> Happening {
        loop {
            let limit = match self.ended {
                Some((at, status)) if self.open_streams == 0 || at.elapsed() >= LAST_WORDS * 20 => {
                    return Happening::Ended(at, status);
                }
                Some(_) => LAST_WORDS,
                None if Instant::now() >= deadline => return Happening::Nothing,
                None => deadline - Instant::now(),
            };
            match self.messages.recv_timeout(limit) {
                Ok(Message::Output(at, line)) => return Happening::Line(at, line),
                Ok(Message::Complaint(line)) if line.trim().is_empty() => {}
                Ok(Message::Complaint(line)) => self.complaint = line,
                Ok(Message::Closed) => self.open_streams -= 1,
                Ok(Message::Ended(at, status)) => self.ended = Some((at, status)),
                Err(_) if self.ended.is_some() => self.open_streams = 0,
                Err(_) => return Happening::Nothing,
            }
        }
    }

    /// Passes over its output until it ends, unless that takes longer than this.
    pub fn wait(&mut self, patience: Duration) -> Option<ExitStatus> {
        let deadline = Instant::now() + patience;
        loop {
            match self.next(deadline) {
                Happening::Line(..) => {}
                Happening::Ended(_, status) => return Some(status),
                Happening::Nothing => return None,
            }
        }
    }

    /// Says how it ended, with its last complaint.
    pub fn epitaph(&self, status: ExitStatus) -> String {
        match self.complaint.trim() {
            "" => format!("it ended with {status}"),
            complaint => format!("it ended with {status}, after {}", quoted(complaint)),
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
    }
}

fn forward(
    stream: impl Read + Send + 'static,
    sender: SyncSender<Message>,
    wrap: fn(String) -> Message,
) {
    thread::spawn(move || {
        let (mut stream, mut line) = (BufReader::new(stream), Vec::new());
        while matches!(stream.by_ref().take(MAX_LINE).read_until(b'\n', &mut line), Ok(1..)) {
            sender.send(wrap(String::from_utf8_lossy(line.trim_ascii_end()).into_owned())).ok()?;
            line.clear();
        }
        sender.send(Message::Closed).ok()
    });
}
