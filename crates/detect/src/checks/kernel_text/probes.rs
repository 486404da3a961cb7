//! Takes kprobes out of a copy of some code.

use exoscope_linux::{Kprobe, Look};
use exoscope_memory::{ReadError, ReadPlan, VirtAddr};

use crate::checks::patrol::Sample;

const INT3: u8 = 0xcc;
const JUMP: u8 = 0xe9;

/// A probe is recorded before it is armed and after it is disarmed, so one of two reads has it.
pub(super) fn sample_without_probes(
    look: &Look<'_>,
    start: VirtAddr,
    read: impl FnOnce() -> Result<Vec<u8>, ReadError>,
) -> Result<Sample, ReadError> {
    let state = |look: &Look<'_>| {
        (look.is_patching(), look.kprobes().map(|walk| walk.items).unwrap_or_default())
    };
    let (was_patching, earlier) = state(look);
    let bytes = read()?;
    let (is_patching, later) = look.afresh(&mut ReadPlan::default(), state);
    let mut sample = Sample { bytes, is_probed: false, is_patching: was_patching || is_patching };
    for probe in earlier.iter().chain(&later) {
        if let Some(code) = usize::try_from(probe.site - start)
            .ok()
            .and_then(|offset| sample.bytes.get_mut(offset..))
        {
            sample.is_probed |= remove(probe, code);
        }
    }
    Ok(sample)
}

fn remove(probe: &Kprobe, code: &mut [u8]) -> bool {
    // One that goes through ftrace has saved no byte.
    let Some((first, rest)) = code.split_first_mut().filter(|_| probe.first_byte != 0) else {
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
    *first = probe.first_byte;
    true
}
