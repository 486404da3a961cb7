//! `jiffies` and `struct timekeeper`.

use std::time::{Duration, SystemTime};

use exoscope_memory::VirtAddr;
use exoscope_types::Integer;

use crate::infer::WALL_SECONDS;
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
    to_wall_time: Integer,
    suspended: Integer,
    /// The time since the boot, a fraction to add, and that fraction's shift. Or else the wall's seconds.
    now: Result<[Integer; 3], Integer>,
    settings: Result<Integer, Missing>,
}

impl Layout for TimekeeperLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let (symbols, keeper) = (&kernel.symbols, kernel.structure("timekeeper")?);
        // Until 6.13 the timekeeper lay in a structure with no name, but its twin has a symbol.
        let address = match (symbols.address(WALL_SECONDS), kernel.structure("tk_data")) {
            (Some(seconds), _) => seconds - keeper.offset("xtime_sec")?,
            // Linux 6.17 made `tk_core` the first of an array.
            (None, Ok(data)) => {
                symbols.require("timekeeper_data").or(symbols.require("tk_core"))?
                    + data.offset("timekeeper")?
            }
            (None, Err(_)) => symbols.require("shadow_timekeeper")?,
        };
        let now = match ["tkr_mono.base", "tkr_mono.xtime_nsec", "tkr_mono.shift"]
            .map(|path| keeper.integer(path))
        {
            [Ok(base), Ok(fraction), Ok(shift)] => Ok([base, fraction, shift]),
            _ => Err(keeper.integer("xtime_sec")?),
        };
        Ok(Self {
            address,
            to_wall_time: keeper.integer("offs_real")?,
            suspended: keeper.integer("offs_boot")?,
            now,
            settings: kernel.integer("timekeeper.clock_was_set_seq"),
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
        Ok(self.integer(layout.address, layout.settings.clone()?)?)
    }

    /// The guest's time.
    pub fn time(&self) -> Result<Time, Unreadable> {
        let layout = self.kernel.layout::<TimekeeperLayout>()?;
        let read = |member| self.integer(layout.address, member);
        let suspended = read(layout.suspended)?;
        let booted = Duration::from_nanos(read(layout.to_wall_time)?.saturating_sub(suspended));
        let uptime = match layout.now {
            Ok([base, fraction, shift]) => {
                let fraction = read(fraction)?.unbounded_shr(read(shift)? as u32);
                Duration::from_nanos(read(base)?.wrapping_add(fraction).wrapping_add(suspended))
            }
            Err(seconds) => {
                Duration::from_secs(read(seconds)? & u64::MAX >> 30).saturating_sub(booted)
            }
        };
        Ok(Time { booted: SystemTime::UNIX_EPOCH + booted, uptime })
    }
}
