//! Takes kprobes out of a copy of some code.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use exoscope_linux::x86::INT3;
use exoscope_linux::{Kprobe, Look};
use exoscope_memory::{ReadError, ReadPlan, VirtAddr};

use crate::checks::patrol::Sample;

/// `brk #4`.
const ARM_BREAK: [u8; 4] = [0x80, 0, 0x20, 0xd4];
const JUMP: u8 = 0xe9;
/// Reading a long table of probes may take a tenth of the time at most.
const REST_PER_READ: u32 = 10;

/// The probes as they were last read in this look, and when they may be read again.
#[derive(Default)]
pub(super) struct Probes(RefCell<Option<(Vec<Kprobe>, Instant)>>);

impl Probes {
    /// A probe is recorded before it is armed and after it is disarmed, so one of two reads has it.
    pub fn sample_without(
        &self,
        look: &Look<'_>,
        start: VirtAddr,
        read: impl FnOnce() -> Result<Vec<u8>, ReadError>,
    ) -> Result<Sample, ReadError> {
        let mut known = self.0.borrow_mut();
        let (earlier, due) = known.get_or_insert_with(|| table(look));
        let was_patching = look.is_patching();
        let bytes = read()?;
        let (is_patching, later) = look.afresh(&mut ReadPlan::default(), |look| {
            (look.is_patching(), (Instant::now() >= *due).then(|| table(look)))
        });
        let mut sample =
            Sample { bytes, is_probed: false, is_patching: was_patching || is_patching };
        for probe in earlier.iter().chain(later.iter().flat_map(|(probes, _)| probes)) {
            if let Some(code) = usize::try_from(probe.site - start)
                .ok()
                .and_then(|offset| sample.bytes.get_mut(offset..))
            {
                sample.is_probed |= remove(probe, code);
            }
        }
        *known = later.or(known.take());
        Ok(sample)
    }
}

fn table(look: &Look<'_>) -> (Vec<Kprobe>, Instant) {
    const SHORT: usize = 256;
    let start = Instant::now();
    let probes = look.kprobes().map(|walk| walk.items).unwrap_or_default();
    let rest = if probes.len() > SHORT { start.elapsed() * REST_PER_READ } else { Duration::ZERO };
    (probes, start + rest)
}

fn remove(probe: &Kprobe, code: &mut [u8]) -> bool {
    if let Some(instruction) =
        code.first_chunk_mut().filter(|word| **word == ARM_BREAK && probe.replaced > 0xff)
    {
        *instruction = probe.replaced.to_le_bytes();
        return true;
    }
    // One that goes through ftrace has saved no byte.
    let Some((first, rest)) =
        code.split_first_mut().filter(|_| (1..=0xff).contains(&probe.replaced))
    else {
        return false;
    };
    let jump = probe.detour.zip(rest.first_chunk_mut()).filter(|((target, _), offset)| {
        **offset == ((*target - (probe.site + 5)) as u32).to_le_bytes()
    });
    match (*first, jump) {
        (INT3 | JUMP, Some(((_, saved), offset))) => *offset = saved,
        (INT3, None) => {}
        _ => return false,
    }
    *first = probe.replaced as u8;
    true
}
