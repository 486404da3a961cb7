//! The instructions that the kernel writes at its sites.

use exoscope_linux::Kernel;
use exoscope_memory::{Architecture, VirtAddr};

/// The instructions that stand in for a call of these functions.
const INLINED: [(&[u8], &[&str]); 4] = [
    (&[0x2e, 0x2e, 0x2e, 0x31, 0xc0], &["__static_call_return0"]),
    (&[0x66, 0x66, 0x48, 0x31, 0xc0], &["__static_call_return0"]),
    (&[0x67, 0x48, 0x0f, 0xb9, 0x3a], &["__WARN_trap"]),
    (&[0x3e, 0x3e, 0xc6, 0x07, 0x00], &["__raw_callee_save___native_queued_spin_unlock"]),
];
const ARM_NOP: u32 = 0xd503_201f;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Form {
    Nop,
    Call(VirtAddr),
    /// With or without a condition.
    Jump(VirtAddr),
    Return,
    Inlined(&'static [&'static str]),
    /// What covers a site while its other bytes are written.
    Trap,
}

/// The form at the start of some code, and its length.
pub(super) fn form(kernel: &Kernel, at: VirtAddr, code: &[u8]) -> Option<(Form, usize)> {
    if kernel.architecture() == Architecture::Arm64 {
        return arm64(at, u32::from_le_bytes(*code.first_chunk()?)).map(|form| (form, 4));
    }
    let target = |len: u64, offset: [u8; 4]| {
        kernel.wrap(at + len + i64::from(i32::from_le_bytes(offset)) as u64)
    };
    Some(match *code {
        [0x66, 0x90, ..] => (Form::Nop, 2),
        [0x0f, 0x1f, 0x44, 0, 0, ..] | [0x66, 0x66, 0x66, 0x66, 0x90, ..] => (Form::Nop, 5),
        [0x89, 0xf6, ..] if kernel.word() == 4 => (Form::Nop, 2),
        [0x3e, 0x8d, 0x74, 0x26, 0, ..] if kernel.word() == 4 => (Form::Nop, 5),
        // Before Linux 5.13 an AMD processor got a no-op of its own.
        [0x3e, 0x8d, 0x44, 0x20, 0, ..] if kernel.word() == 4 => (Form::Nop, 5),
        [0xeb, offset, ..] => (Form::Jump(at + 2 + i64::from(offset as i8) as u64), 2),
        // Before Linux 3.12 a jump label began as a jump to the next instruction.
        [0xe9, 0, 0, 0, 0, ..] if kernel.is_before((3, 12)) => (Form::Nop, 5),
        [0xe8, a, b, c, d, ..] => (Form::Call(target(5, [a, b, c, d])), 5),
        [0xe9, a, b, c, d, ..] => (Form::Jump(target(5, [a, b, c, d])), 5),
        [0x0f, 0x80..=0x8f, a, b, c, d, ..] => (Form::Jump(target(6, [a, b, c, d])), 6),
        [0xc3, 0xcc | 0x90, 0xcc | 0x90, 0xcc | 0x90, 0xcc | 0x90, ..] => (Form::Return, 5),
        [0xcc, ..] => (Form::Trap, code.len().min(6)),
        _ => (Form::Inlined(INLINED.iter().find(|known| code.starts_with(known.0))?.1), 5),
    })
}

pub(super) fn arm64(at: VirtAddr, instruction: u32) -> Option<Form> {
    let target = at + i64::from((instruction << 6) as i32 >> 4) as u64;
    match instruction >> 26 {
        0b000101 => Some(Form::Jump(target)),
        0b100101 => Some(Form::Call(target)),
        _ => (instruction == ARM_NOP).then_some(Form::Nop),
    }
}

/// Copies a site into other code, so that it makes no difference. No site grows.
pub(super) fn cover(kernel: &Kernel, live: &[u8], other: &mut [u8]) {
    let len = |code| form(kernel, VirtAddr(0), code).map(|(_, len)| len);
    if let Some(len) = len(live).min(len(other)) {
        other[..len].copy_from_slice(&live[..len]);
    }
}
