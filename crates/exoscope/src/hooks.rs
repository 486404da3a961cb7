//! The kernel's tracing hooks.

use exoscope_memory::ReadPlan;

use crate::listing::{self, Draft};
use crate::{Guest, Hook, Listing, Result};

impl Guest {
    /// Each ftrace, kprobe, tracepoint, BPF and live-patch hook, with its owner.
    pub fn hooks(&mut self) -> Result<Listing<Hook>> {
        self.ask(|guest| {
            listing::settle(&guest.opened.source, &guest.kernel, &mut ReadPlan::default(), |look| {
                look.kernel.ensure_described()?;
                let (rows, gaps, limits) = exoscope_detect::hooks(look);
                let is_complete = gaps.is_empty();
                Ok(Draft {
                    listing: Listing { rows, warnings: [gaps, limits].concat() },
                    is_complete,
                })
            })
        })
    }
}
