//! A kernel that has panicked.

use exoscope_linux::{GuestText, Look, Unreadable};

use super::{Check, Observation, Pace};
use crate::{CheckName, Finding};

const PREFIX: &[u8] = b"Kernel panic - not syncing: ";
/// After its message, a panic may print the stack of each CPU.
const RECORDS_SINCE: usize = 4096;

#[derive(Default)]
pub(super) struct GuestPanic {
    message: Option<GuestText>,
}

impl Check for GuestPanic {
    fn run(&mut self, look: &Look<'_>) -> Result<Observation, Unreadable> {
        if !look.has_panicked()? {
            self.message = None;
        } else if self.message.is_none() {
            // The next boot's zeros name a CPU too, so the message is the proof.
            let log = look.log_tail(RECORDS_SINCE)?.items;
            let mut own = log.iter().rev().filter(|record| record.facility == 0);
            self.message = own.find_map(|record| {
                record.text.as_bytes().strip_prefix(PREFIX).map(GuestText::from)
            });
        }
        let suspects = self.message.iter().map(|message| {
            let summary = format!("the kernel has panicked: {message}");
            let evidence = "panic_cpu names a CPU, and the log has that message; `exoscope dmesg` shows what led to it";
            Finding::new(look.kernel, CheckName::GuestPanic, "", summary, evidence.into()).text("message", message.clone())
        });
        Ok(Observation { suspects: suspects.collect(), ..Observation::default() })
    }

    /// A guest may restart at once.
    fn pace(&self) -> Pace {
        Pace::EverySweep
    }
}
