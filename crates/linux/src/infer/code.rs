//! The addresses and offsets that a function's instructions hold.

use std::collections::BTreeSet;

use exoscope_memory::Architecture;
use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};

/// No member that is wanted lies further into its structure.
const MAX_OFFSET: u64 = 16 << 10;
/// Below this, a constant is no variable's address, not even a per-CPU one's.
const MIN_ADDRESS: u64 = 4096;

#[derive(Debug, Default)]
pub(super) struct Clues {
    pub addresses: BTreeSet<u64>,
    /// Those of the addresses that are read or written, and not only computed.
    pub accessed: BTreeSet<u64>,
    pub offsets: BTreeSet<u64>,
    /// Each single bit that is set in memory: the offset of its byte, and its number there.
    pub bits: BTreeSet<(u64, u32)>,
}

impl Clues {
    /// Adds those of some code, which lies at `start`.
    pub fn gather(&mut self, architecture: Architecture, start: u64, code: &[u8]) {
        match architecture {
            Architecture::Arm64 => self.arm64(start, code),
            _ => {
                let bits = 8 * architecture.pointer_size() as u32;
                let steps = Decoder::with_ip(bits, code, start, DecoderOptions::NONE);
                steps.into_iter().for_each(|step| self.x86(&step, u64::MAX >> (64 - bits)));
            }
        }
    }

    fn address(&mut self, address: u64) {
        self.addresses.extend((address >= MIN_ADDRESS).then_some(address));
    }

    fn offset(&mut self, offset: u64) {
        self.offsets.extend((offset < MAX_OFFSET).then_some(offset));
    }

    fn bit(&mut self, offset: u64, mask: u64) {
        let bit = mask.trailing_zeros();
        self.bits.extend(
            mask.is_power_of_two().then(|| (offset.wrapping_add((bit / 8).into()), bit % 8)),
        );
    }

    fn x86(&mut self, step: &Instruction, width: u64) {
        let (place, base) = (step.memory_displacement64() & width, step.memory_base());
        let is_on_stack = |register| matches!(register, Register::RSP | Register::ESP);
        for operand in 0..step.op_count() {
            if let Ok(value) = step.try_immediate(operand) {
                self.address(value & width);
                match (step.mnemonic(), step.op0_kind()) {
                    (Mnemonic::Add, OpKind::Register) if !is_on_stack(step.op0_register()) => {
                        self.offset(value)
                    }
                    (Mnemonic::Or, OpKind::Memory) => self.bit(place, value),
                    _ => {}
                }
            } else if step.op_kind(operand) == OpKind::Memory
                && step.mnemonic() != Mnemonic::Nop
                && !is_on_stack(base)
                && !matches!(step.segment_prefix(), Register::FS | Register::GS)
            {
                self.address(place);
                self.accessed.extend((step.mnemonic() != Mnemonic::Lea).then_some(place));
                if !matches!(base, Register::None | Register::RIP) {
                    self.offset(place);
                }
            }
        }
    }

    /// An address takes two or three instructions here, so registers are followed, in a straight line.
    fn arm64(&mut self, start: u64, code: &[u8]) {
        const STACK: usize = 31;
        let mut registers = [Held::Offset(0); 32];
        for (index, &bytes) in (0_u64..).zip(code.as_chunks().0) {
            let step = u32::from_le_bytes(bytes);
            let field = |low: u32, len: u32| u64::from(step >> low & ((1 << len) - 1));
            let signed = |value: u64, len: u32| ((value << (64 - len)) as i64 >> (64 - len)) as u64;
            let (target, base) = (field(0, 5) as usize, field(5, 5) as usize);
            let from = if base == STACK { Held::Other } else { registers[base] };
            let is_load = field(22, 2) != 0;
            let mut access = |offset: u64| {
                let place = self.reach(from, offset);
                if let Held::Address(address) = place {
                    self.accessed.insert(address);
                }
                place.loaded()
            };
            let result = match step {
                // adrp
                _ if step & 0x9f00_0000 == 0x9000_0000 => {
                    let page = start.wrapping_add(4 * index) & !0xfff;
                    Held::Address(
                        page.wrapping_add(signed(field(5, 19) << 2 | field(29, 2), 21) << 12),
                    )
                }
                // add, of a constant
                _ if step & 0xff80_0000 == 0x9100_0000 => {
                    self.reach(from, field(10, 12) << (12 * field(22, 1)))
                }
                // mov
                _ if step & 0xffe0_ffe0 == 0xaa00_03e0 => registers[field(16, 5) as usize],
                // orr, of one bit
                _ if step & 0xffc0_fc00 == 0x3200_0000 => {
                    if let Held::Loaded(offset) = from {
                        self.bit(offset, 1_u32.rotate_right(field(16, 6) as u32).into());
                    }
                    Held::Offset(0)
                }
                // Loads and stores: with a scaled offset, with an unscaled one, and of pairs.
                _ if step & 0x3f00_0000 == 0x3900_0000 => {
                    let loaded = access(field(10, 12) << field(30, 2));
                    if is_load { loaded } else { continue }
                }
                _ if step & 0x3f00_0000 == 0x3800_0000 => {
                    let loaded = access(if field(10, 2) == 1 || field(21, 1) == 1 {
                        0
                    } else {
                        signed(field(12, 9), 9)
                    });
                    if is_load { loaded } else { continue }
                }
                _ if step & 0x3e00_0000 == 0x2800_0000 => {
                    let size = 4 << field(31, 1);
                    let first = signed(field(15, 7), 7).wrapping_mul(size);
                    access(first.wrapping_add(size));
                    let loaded = access(first);
                    if field(22, 1) == 0 {
                        continue;
                    }
                    registers[field(10, 5) as usize] = Held::Offset(0);
                    loaded
                }
                // bl
                _ if step & 0xfc00_0000 == 0x9400_0000 => {
                    registers[..19].fill(Held::Offset(0));
                    continue;
                }
                // Other sums, and mrs.
                _ if step & 0x1c00_0000 == 0x1000_0000
                    || step & 0x0e00_0000 == 0x0a00_0000 && step & 0x1fe0_0010 != 0x1a40_0000
                    || step >> 20 == 0xd53 =>
                {
                    Held::Offset(0)
                }
                _ => continue,
            };
            registers[target] = result;
        }
    }

    /// Notes what lies this far behind what a register holds.
    fn reach(&mut self, base: Held, offset: u64) -> Held {
        match base {
            Held::Address(address) => {
                self.address(address.wrapping_add(offset));
                Held::Address(address.wrapping_add(offset))
            }
            Held::Offset(known) => {
                // The register may have been filled on another path.
                self.offset(offset);
                self.offset(known.wrapping_add(offset));
                Held::Offset(known.wrapping_add(offset))
            }
            Held::Loaded(_) => self.reach(Held::Offset(0), offset),
            Held::Other => base,
        }
    }
}

/// What is known of a register.
#[derive(Clone, Copy)]
enum Held {
    Address(u64),
    /// Some pointer, plus this.
    Offset(u64),
    /// The member at this offset.
    Loaded(u64),
    /// A place on the stack.
    Other,
}

impl Held {
    fn loaded(self) -> Self {
        if let Self::Offset(offset) = self { Self::Loaded(offset) } else { Self::Offset(0) }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn clues(architecture: Architecture, start: u64, code: &[u8]) -> Clues {
        let mut clues = Clues::default();
        clues.gather(architecture, start, code);
        clues
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn an_address_that_is_built_in_steps_is_found(pages in 0_u32..1 << 18, low in 0_u32..4096, member in 0_u32..512, register in 0_u32..29) {
            let adrp = 0x9000_0000 | (pages & 3) << 29 | pages >> 2 << 5 | register;
            let add = 0x9100_0000 | low << 10 | register << 5 | register;
            let load = 0xf940_0000 | member << 10 | register << 5;
            let found = clues(Architecture::Arm64, 0xffff_8000_0001_0ff0, [adrp, add, load].map(u32::to_le_bytes).as_flattened());
            let base = 0xffff_8000_0001_0000 + u64::from(pages << 12 | low);
            prop_assert_eq!(found.addresses, [base, base + u64::from(8 * member)].into());
        }

        #[test]
        fn a_member_and_its_bit_are_found(offset in 0_u32..4096, bit in 0_u32..7) {
            // `orb $bit, offset(%rax)`
            let code = [&[0x80, 0x88][..], &offset.to_le_bytes(), &[1 << bit]].concat();
            let found = clues(Architecture::X86_64, 0, &code);
            prop_assert_eq!((found.offsets, found.bits), ([offset.into()].into(), [(offset.into(), bit)].into()));
        }

        #[test]
        fn any_code_gives_no_more_clues_than_it_has_bytes(code: Vec<u8>, start: u64) {
            for architecture in [Architecture::X86_64, Architecture::X86, Architecture::Arm64] {
                let found = clues(architecture, start, &code);
                prop_assert!(found.addresses.len().max(found.offsets.len()) <= code.len());
            }
        }
    }
}
