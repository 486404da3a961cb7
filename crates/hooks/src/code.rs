//! The instruction beneath a breakpoint.

use exoscope_memory::x86_64::INT3;
use exoscope_memory::{PAGE_SIZE, PageTables, View, VirtAddr};
use iced_x86::{CpuidFeature, Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic};

use crate::skip::Skip;

/// No instruction is longer.
pub(crate) const LONGEST: usize = 15;
/// How many starting points vote on where instructions begin.
const VOTERS: usize = 16;

#[derive(Clone, Copy)]
pub(crate) struct Code {
    /// It, and whatever follows.
    pub bytes: [u8; 16],
    pub instruction: Instruction,
    pub skip: Option<Skip>,
}

impl Code {
    pub fn new(bytes: [u8; 16], is_64_bit: bool) -> Self {
        let bits = if is_64_bit { 64 } else { 32 };
        let instruction = Decoder::new(bits, &bytes, DecoderOptions::NONE).decode();
        Self { bytes, instruction, skip: is_64_bit.then(|| Skip::new(&instruction)).flatten() }
    }

    /// Fails unless all of it is in memory.
    pub fn read(
        view: &View<'_>,
        tables: PageTables,
        at: VirtAddr,
        is_64_bit: bool,
    ) -> Option<Self> {
        let mut bytes = [0; 16];
        let len = read_some(view, tables, at, &mut bytes);
        Some(Self::new(bytes, is_64_bit)).filter(|code| len >= code.instruction.len().max(1))
    }

    /// Whether the guest has a breakpoint of its own there.
    pub fn is_int3(&self) -> bool {
        self.bytes[0] == INT3
    }

    /// Why no method can see it run exactly once.
    pub fn obstacle(&self) -> Option<&'static str> {
        let instruction = &self.instruction;
        let repeats = instruction.has_rep_prefix() || instruction.has_repne_prefix();
        match instruction.mnemonic() {
            Mnemonic::INVALID => Some("there is no valid instruction"),
            Mnemonic::Hlt | Mnemonic::Mwait | Mnemonic::Mwaitx => {
                Some("the instruction waits for an interrupt")
            }
            _ if repeats && instruction.is_string_instruction() => {
                Some("the instruction repeats itself")
            }
            _ => None,
        }
    }

    /// Whether it is of the kinds that Xen's emulator has always known.
    pub fn is_ordinary(&self) -> bool {
        use CpuidFeature::*;
        let instruction = &self.instruction;
        let is_old = |feature: &CpuidFeature| {
            matches!(
                feature,
                INTEL8086
                    | INTEL186
                    | INTEL386
                    | INTEL486
                    | X64
                    | CMOV
                    | CX8
                    | MULTIBYTENOP
                    | PAUSE
                    | CET_IBT
                    | SSE
                    | SSE2
                    | AVX
                    | AVX2
            )
        };
        let leaves_segment = instruction.is_call_far_indirect()
            || instruction.is_jmp_far_indirect()
            || matches!(
                instruction.flow_control(),
                FlowControl::Interrupt | FlowControl::Exception
            )
            || instruction.flow_control() == FlowControl::Return
                && instruction.mnemonic() != Mnemonic::Ret;
        instruction.cpuid_features().iter().all(is_old)
            && !instruction.is_privileged()
            && !leaves_segment
    }
}

/// Reads as far as the pages are there, and returns how many bytes that was.
pub(crate) fn read_some(
    view: &View<'_>,
    tables: PageTables,
    at: VirtAddr,
    into: &mut [u8],
) -> usize {
    let mut done = 0;
    while done < into.len() {
        let at = at + done as u64;
        let end = into.len().min(done + (PAGE_SIZE - at.page_offset()) as usize);
        if tables
            .reach(view, at)
            .and_then(|reach| view.read(reach.at, &mut into[done..end]))
            .is_err()
        {
            break;
        }
        done = end;
    }
    done
}

/// Whether decoding from the start of `bytes` comes to `offset`, unless it meets no instruction.
pub(crate) fn leads_to(bytes: &[u8], offset: usize) -> Option<bool> {
    let mut decoder = Decoder::new(64, bytes, DecoderOptions::NONE);
    while decoder.position() < offset {
        if decoder.decode().is_invalid() {
            return None;
        }
    }
    Some(decoder.position() == offset)
}

/// The same where no instruction is known to start. Decodings from different bytes soon fall into
/// step with the true one, so they vote.
pub(crate) fn seems_a_start(bytes: &[u8], offset: usize) -> bool {
    let votes =
        (0..VOTERS.min(offset / 2)).filter_map(|start| leads_to(&bytes[start..], offset - start));
    let lead: i32 = votes.map(|is_start| if is_start { 1 } else { -1 }).sum();
    // Zeros between functions decode as instructions of two bytes.
    lead >= 0 || bytes[..offset].ends_with(&[0; 5])
}

/// Whether these bytes end with a call.
pub(crate) fn ends_with_call(bytes: &[u8]) -> bool {
    (0..bytes.len()).any(|start| {
        let instruction = Decoder::new(64, &bytes[start..], DecoderOptions::NONE).decode();
        instruction.mnemonic() == Mnemonic::Call && start + instruction.len() == bytes.len()
    })
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    /// The oracle is binutils, on this host's own `ls`.
    #[test]
    fn the_vote_finds_where_a_real_programs_instructions_start() {
        let listing =
            Command::new("objdump").args(["-d", "-j.text", "--insn-width=15", "/bin/ls"]).output();
        let (mut bytes, mut starts) = (Vec::new(), Vec::new());
        for line in String::from_utf8(listing.unwrap().stdout).unwrap().lines() {
            let Some(digits) = line.split('\t').nth(1) else { continue };
            starts.push(bytes.len());
            bytes.extend(
                digits.split_whitespace().map(|byte| u8::from_str_radix(byte, 16).unwrap()),
            );
        }
        let offsets = crate::site::LOOK_BACK..(bytes.len() - LONGEST).min(20_000);
        let mut wrong = [0, 0];
        for offset in offsets.clone() {
            let is_start = starts.binary_search(&offset).is_ok();
            let around = &bytes[offset - crate::site::LOOK_BACK..offset + LONGEST];
            wrong[usize::from(is_start)] +=
                usize::from(seems_a_start(around, crate::site::LOOK_BACK) != is_start);
        }
        println!("of {} bytes, wrongly accepted and refused: {wrong:?}", offsets.len());
        assert!(
            offsets.len() > 10_000 && wrong.iter().all(|&count| count < offsets.len() / 1000),
            "{wrong:?}"
        );
    }
}
