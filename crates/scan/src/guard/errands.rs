//! What a thread that waits for a file is sent to do: sleep, or read what is not in memory.

use std::ops::Range;
use std::time::Duration;

use exoscope_linux::x86::Errand;
use exoscope_linux::{Look, Stance, Stored};

/// How much the guest reads at a time. A folio that was partly written is filled only by a read that
/// covers its gap, even one beyond the file's end, and none is larger.
pub(super) const BATCH: u64 = 2 << 20;
/// Where it is only asked to read ahead, that is in this many parts, each as long as any disk takes at once.
const PARTS: usize = 8;
const PART: u64 = 128 << 10;
/// After this many reads by one thread that bring no page, there will be none.
const MAX_READS: u32 = 4;
/// The same, where the guest is only asked to read ahead.
const MAX_STALL: Duration = Duration::from_secs(5);
pub(super) const SHORTEST_NAP: Duration = Duration::from_micros(200);
const LONGEST_NAP: Duration = Duration::from_millis(100);

pub(super) fn nap(time: Duration) -> Errand {
    Errand::Sleep(time.clamp(SHORTEST_NAP, LONGEST_NAP))
}

/// A thread that can be sent to read the file that it wants.
pub(super) struct Fetcher {
    file: Stored,
    stance: Stance,
    /// The offset from which it last read, and how often. Only its own reads are sure to be over.
    reads: (u64, u32),
}

impl Fetcher {
    pub fn new(file: Stored, stance: Stance) -> Self {
        Self { file, stance, reads: (0, 0) }
    }

    /// How it brings in the start of what has been missing for this long, or why it cannot.
    pub fn fetch(
        &mut self,
        look: &Look<'_>,
        missing: Range<u64>,
        waited: Duration,
    ) -> Result<Vec<Errand>, String> {
        let (file, offset) = (self.file.file, missing.start);
        let earlier = if self.reads.0 == offset { self.reads.1 } else { 0 };
        self.reads = (offset, earlier + 1);
        match look.files().ok().and_then(|files| files.reader(&self.file, self.stance)) {
            Some(reader) if earlier < MAX_READS => {
                Ok(vec![Errand::Read { file, part: (offset, BATCH), reader }])
            }
            None if self.stance == Stance::Opening => {
                Err("it is not in memory, and this kernel cannot read it before it is open".into())
            }
            None if waited <= MAX_STALL => {
                let may_lock = self.stance == Stance::Free;
                let starts = missing.step_by(PART as usize).take(PARTS);
                let ahead =
                    starts.map(|start| Errand::ReadAhead { file, part: (start, PART), may_lock });
                Ok(ahead.chain([nap(waited / 2)]).collect())
            }
            _ => Err(format!(
                "the guest does not bring byte {offset} into memory, as when its disk fails"
            )),
        }
    }
}
