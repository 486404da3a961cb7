//! `x64_sys_call`, whose branches have taken the place of the table of system calls.

use exoscope_linux::{Calls, SyscallTable};
use exoscope_memory::VirtAddr;
use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};

use super::Flaw;
use crate::checks::places::Places;

/// A binary search among 500 calls takes some 30 instructions.
const MAX_STEPS: usize = 4096;

/// The first call that is led astray, if the dispatcher lies in this code.
pub(super) fn flaws(places: &Places<'_, '_>, start: VirtAddr, code: &[u8]) -> Option<Flaw> {
    let (look, symbols) = (places.look, &places.look.kernel.symbols);
    let entry = look.syscall_dispatcher().filter(|&entry| entry - start < code.len() as u64)?;
    let code = &code[(entry - start) as usize..];
    let code = &code[..code.len().min((symbols.after(entry)? - entry) as usize)];
    let table = SyscallTable::find(look.kernel, "sys_call_table").ok()?.entries(look).ok()?;
    table.iter().enumerate().find_map(|(number, &listed)| {
        let (at, target) = follow(entry, code, number as u32)?;
        let target = look.entered_at(target);
        // Where the table is what was changed, its own check says so.
        let name = (target != listed)
            .then(|| Calls::X86_64.functions(symbols, number).next())
            .flatten()
            .map(|function| function.0);
        let is_right = target == listed
            || name.as_deref().map_or_else(
                || symbols.is_at("__x64_sys_ni_syscall", target),
                |name| symbols.is_at(name, target),
            );
        let call = Calls::X86_64.name(number).map(|call| format!(" ({call})")).unwrap_or_default();
        (!is_right).then(|| Flaw {
            at,
            reason: "dispatch",
            words: format!("sends system call {number}{call} to {}", places.name(target)),
            target: Some(target),
        })
    })
}

/// The branch by which a call's number leaves the dispatcher, and its target.
fn follow(entry: VirtAddr, code: &[u8], number: u32) -> Option<(VirtAddr, VirtAddr)> {
    let mut decoder = Decoder::with_ip(64, code, entry.0, DecoderOptions::NONE);
    let mut compared = None;
    for _ in 0..MAX_STEPS {
        let instruction = decoder.decode();
        let is_taken = match instruction.mnemonic() {
            Mnemonic::Cmp | Mnemonic::Test => {
                compared = operand(&instruction).map(|operand| number.cmp(&operand));
                continue;
            }
            // Before any comparison, that is ftrace's site.
            Mnemonic::Call => compared.is_some(),
            Mnemonic::Jmp => true,
            Mnemonic::Je => compared?.is_eq(),
            Mnemonic::Jne => compared?.is_ne(),
            Mnemonic::Ja | Mnemonic::Jg => compared?.is_gt(),
            Mnemonic::Jae | Mnemonic::Jge => compared?.is_ge(),
            Mnemonic::Jb | Mnemonic::Jl => compared?.is_lt(),
            Mnemonic::Jbe | Mnemonic::Jle => compared?.is_le(),
            Mnemonic::Nop | Mnemonic::Endbr64 | Mnemonic::Push | Mnemonic::Pop => false,
            Mnemonic::Mov
                if !matches!(instruction.op0_register(), Register::ESI | Register::RSI) =>
            {
                false
            }
            // A jump table lies in the read-only data, which has its own check.
            _ => return None,
        };
        if is_taken {
            let target = VirtAddr(
                (instruction.op0_kind() == OpKind::NearBranch64)
                    .then(|| instruction.near_branch64())?,
            );
            if target - entry >= code.len() as u64 {
                return Some((VirtAddr(instruction.ip()), target));
            }
            decoder.set_position((target - entry) as usize).ok()?;
            decoder.set_ip(target.0);
        }
    }
    None
}

/// What the number, which is the second argument, is compared with.
fn operand(instruction: &Instruction) -> Option<u32> {
    match (instruction.mnemonic(), instruction.op0_register(), instruction.op1_register()) {
        (Mnemonic::Test, Register::ESI, Register::ESI) => Some(0),
        (Mnemonic::Cmp, Register::ESI, _) => {
            instruction.try_immediate(1).ok().map(|value| value as u32)
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const ENTRY: VirtAddr = VirtAddr(0xffff_ffff_8100_0000);

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_chain_of_comparisons_leads_each_number_to_its_branch(numbers in prop::collection::hash_set(0_u32..1000, 1..50)) {
            // `cmp $number, %esi`, and a `je` to 64 KiB further on.
            let link = |number: &u32| [&[0x81, 0xfe][..], &number.to_le_bytes(), &[0x0f, 0x84, 0, 0, 1, 0]].concat();
            let code: Vec<u8> = numbers.iter().flat_map(link).collect();
            for (start, &number) in (0..).step_by(12).map(|offset| ENTRY + offset).zip(&numbers) {
                prop_assert_eq!(follow(ENTRY, &code, number), Some((start + 6, start + 12 + 0x10000)));
            }
            prop_assert_eq!(follow(ENTRY, &code, 1000), None);
        }

        #[test]
        fn any_code_is_left_by_a_branch_within_it(code in prop::collection::vec(prop_oneof![any::<u8>(), Just(0xeb), Just(0xfe)], 0..64)) {
            prop_assert!(follow(ENTRY, &code, 0).is_none_or(|(at, _)| at - ENTRY < code.len() as u64));
        }
    }
}
