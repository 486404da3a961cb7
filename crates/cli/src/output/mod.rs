//! Results on standard output, and diagnostics on standard error.

mod call;
pub mod diagnostics;
mod guard;
pub mod json;
pub mod record;
pub mod table;
pub mod units;

use std::io::{self, Write};

use exoscope::GuestText;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Table,
    Json,
}

/// Writes whole lines in one piece, so that those of several guests do not mix. Styles are dropped
/// unless the output is a terminal that wants them.
pub fn print(lines: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    if anstream::AutoStream::choice(&stdout) == anstream::ColorChoice::Never
        && lines.contains('\x1b')
    {
        stdout.write_all(anstream::adapter::strip_str(lines).to_string().as_bytes())?;
    } else {
        stdout.write_all(lines.as_bytes())?;
    }
    stdout.flush()
}

/// Text from outside, such as a guest's name on the host, made harmless for a terminal.
pub fn escaped(text: &str) -> String {
    GuestText::from(text).to_string()
}

/// Whether the reader has gone. A guest should not be stopped at calls until the next one shows that.
pub fn is_closed() -> bool {
    let stdout = io::stdout();
    let mut watched = [PollFd::new(&stdout, PollFlags::empty())];
    poll(&mut watched, Some(&Timespec::default())) == Ok(1)
}
