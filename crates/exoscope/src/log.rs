//! The kernel's log.

use std::time::SystemTime;

pub use exoscope_linux::LogRecord;

use crate::error::Problem;
use crate::{Guest, Listing, Result};

impl Guest {
    /// The messages that the kernel's log still holds, oldest first, even if the guest cleared it.
    pub fn log(&mut self) -> Result<Listing<LogRecord>> {
        let walk = self.look(|look| Ok(look.log()))?;
        let walk = walk.map_err(|unreadable| Problem::from(unreadable).at(&self.target))?;
        let warnings = Vec::from_iter(walk.damage.map(|damage| damage.in_table("the log")));
        Ok(Listing { rows: walk.items, warnings })
    }

    /// When the guest booted, by its own clock, if that can be read. The log's times count from it.
    pub fn boot_time(&mut self) -> Result<Option<SystemTime>> {
        self.look(|look| Ok(look.time().ok().map(|time| time.booted)))
    }
}
