//! Waits for lines from a child process.

use std::io::{BufRead, BufReader, Read};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

/// Only a failure waits this long: an emulated guest on a busy host can be very slow.
pub(crate) const PATIENCE: Duration = Duration::from_secs(90);

/// The lines of a stream, which a thread drains so that the writer never blocks.
pub struct Lines {
    receiver: Receiver<String>,
    pub(crate) patience: Duration,
}

impl Lines {
    /// Starts to drain the stream.
    pub fn new(stream: impl Read + Send + 'static) -> Self {
        let (sender, receiver) = mpsc::channel();
        thread::spawn(move || {
            for line in BufReader::new(stream).split(b'\n').map_while(Result::ok) {
                if sender.send(String::from_utf8_lossy(&line).into_owned()).is_err() {
                    break;
                }
            }
        });
        Self { receiver, patience: PATIENCE }
    }

    /// For a stream that is slower than most.
    pub(crate) fn with_patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// The lines up to and including the first that `is_last` accepts.
    pub fn until(&self, is_last: impl FnMut(&str) -> bool) -> Result<Vec<String>> {
        self.within(self.patience, is_last)
    }

    pub(crate) fn within(
        &self,
        patience: Duration,
        mut is_last: impl FnMut(&str) -> bool,
    ) -> Result<Vec<String>> {
        let deadline = Instant::now() + patience;
        let mut lines = Vec::new();
        loop {
            let line = match self.receiver.recv_timeout(deadline - Instant::now()) {
                Ok(line) => line,
                Err(problem) => {
                    let timed_out = problem == RecvTimeoutError::Timeout;
                    let what = if timed_out { "the line never came" } else { "the output ended" };
                    bail!("{what}, after: {:#?}", &lines[lines.len().saturating_sub(20)..]);
                }
            };
            let done = is_last(&line);
            lines.push(line);
            if done {
                return Ok(lines);
            }
        }
    }

    /// The lines up to the end of the stream.
    pub fn rest(&self) -> Result<Vec<String>> {
        let mut lines = Vec::new();
        loop {
            match self.receiver.recv_timeout(self.patience) {
                Ok(line) => lines.push(line),
                Err(RecvTimeoutError::Disconnected) => return Ok(lines),
                Err(RecvTimeoutError::Timeout) => bail!("the output never ended"),
            }
        }
    }
}

/// Waits for each line for as long as it takes.
impl IntoIterator for Lines {
    type Item = String;
    type IntoIter = mpsc::IntoIter<String>;

    fn into_iter(self) -> Self::IntoIter {
        self.receiver.into_iter()
    }
}
