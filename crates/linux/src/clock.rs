//! `jiffies` and `struct timekeeper`.

use std::time::{Duration, SystemTime};

use exoscope_memory::VirtAddr;
use exoscope_types::Integer;

use crate::kernel::Layout;
use crate::{Kernel, Look, Missing, Unreadable};

/// The guest's time at its last timer tick, by its own clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Time {
    /// When it booted.
    pub booted: SystemTime,
    /// How long ago that was.
    pub uptime: Duration,
}

struct Jiffies(VirtAddr);

impl Layout for Jiffies {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        kernel.symbols.require("jiffies_64").map(Self)
    }
}

struct TimekeeperLayout {
    address: VirtAddr,
    monotonic: Integer,
    fraction: Integer,
    fraction_shift: Integer,
    to_wall_time: Integer,
    suspended: Integer,
    settings: Integer,
}

impl Layout for TimekeeperLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let symbols = &kernel.symbols;
        // Until 6.13 the timekeeper lay in a structure with no name, but its twin has a symbol.
        let address = match kernel.structure("tk_data") {
            // Linux 6.17 made `tk_core` the first of an array.
            Ok(data) => {
                symbols.require("timekeeper_data").or(symbols.require("tk_core"))?
                    + data.offset("timekeeper")?
            }
            Err(_) => symbols.require("shadow_timekeeper")?,
        };
        let keeper = kernel.structure("timekeeper")?;
        Ok(Self {
            address,
            monotonic: keeper.integer("tkr_mono.base")?,
            fraction: keeper.integer("tkr_mono.xtime_nsec")?,
            fraction_shift: keeper.integer("tkr_mono.shift")?,
            to_wall_time: keeper.integer("offs_real")?,
            suspended: keeper.integer("offs_boot")?,
            settings: keeper.integer("clock_was_set_seq")?,
        })
    }
}

impl Look<'_> {
    /// The count of timer ticks. An idle guest may leave it alone for a few seconds.
    pub fn ticks(&self) -> Result<u64, Unreadable> {
        Ok(self.space.word(self.kernel.layout::<Jiffies>()?.0)?)
    }

    /// How often the guest's clock has been set.
    pub(crate) fn clock_settings(&self) -> Result<u64, Unreadable> {
        let layout = self.kernel.layout::<TimekeeperLayout>()?;
        Ok(self.integer(layout.address, layout.settings)?)
    }

    /// The guest's time.
    pub fn time(&self) -> Result<Time, Unreadable> {
        let layout = self.kernel.layout::<TimekeeperLayout>()?;
        let read = |member| self.integer(layout.address, member);
        let fraction = read(layout.fraction)?.unbounded_shr(read(layout.fraction_shift)? as u32);
        let suspended = read(layout.suspended)?;
        Ok(Time {
            booted: SystemTime::UNIX_EPOCH
                + Duration::from_nanos(read(layout.to_wall_time)?.saturating_sub(suspended)),
            uptime: Duration::from_nanos(
                read(layout.monotonic)?.wrapping_add(fraction).wrapping_add(suspended),
            ),
        })
    }
}
