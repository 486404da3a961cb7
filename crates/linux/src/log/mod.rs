//! The log buffer.

mod buffer;
mod ring;
#[cfg(test)]
mod tests;

use std::time::Duration;

use self::ring::{Ring, RingLayout};
use crate::{GuestText, Look, Unreadable, Walk};

/// One message in the kernel's log.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LogRecord {
    /// How many messages came before it in this boot.
    pub sequence: u64,
    /// How long after the boot it was written, by the scheduler's clock.
    pub logged_after: Duration,
    /// Its syslog level, from 0 for an emergency to 7 for debugging.
    pub level: u8,
    /// Its syslog facility. The kernel's is 0, which no program can use.
    pub facility: u8,
    /// Its text, which may have several lines, without the last line's end.
    pub text: GuestText,
}

impl Look<'_> {
    /// The messages that the log still holds, oldest first. Damage costs the oldest ones.
    pub fn log(&self) -> Result<Walk<LogRecord>, Unreadable> {
        self.log_tail(usize::MAX)
    }

    /// The last `count` of them, from Linux 5.10 at a cost that does not grow with the log.
    pub fn log_tail(&self, count: usize) -> Result<Walk<LogRecord>, Unreadable> {
        if buffer::is_used(self.kernel) {
            let mut walk = buffer::read(self)?;
            walk.items.drain(..walk.items.len().saturating_sub(count));
            return Ok(walk);
        }
        let pointer = self.kernel.symbols.require("prb")?;
        let layout = RingLayout::resolve(self.kernel)?;
        let read = |at, into: &mut [u8]| self.space.read(at, into);
        Ok(Ring::open(&layout, &read, pointer)?.last(count))
    }
}
