//! Which instructions are accepted, and what each comes down to.

use iced_x86::{Code, CodeSize, Instruction, Mnemonic, OpKind, Register};

use super::Action;
use super::flags::{Condition, Operation};
use super::operand::{Place, Source, Target};

pub(super) fn action(instruction: &Instruction) -> Option<Action> {
    let code = instruction.code();
    if instruction.code_size() != CodeSize::Code64
        || instruction.has_lock_prefix()
        || instruction.has_repne_prefix()
        || (instruction.has_rep_prefix() && code != Code::Retnq)
    {
        return None;
    }
    let distance = || instruction.near_branch64().wrapping_sub(instruction.next_ip()) as i32;
    let branch = |length, action| is_plain(instruction, length).then_some(action);
    let jump_if = || Action::JumpIf(Condition(instruction.condition_code()), distance());
    match code {
        Code::Nopw | Code::Nopd | Code::Nopq => Some(Action::Nothing),
        Code::Nop_rm16 | Code::Nop_rm32 | Code::Nop_rm64 => {
            Place::of(instruction).map(|_| Action::Nothing)
        }
        Code::Endbr64 => Some(Action::EndBranch),
        Code::Retnq => branch(1, Action::Return),
        Code::Call_rel32_64 => branch(5, Action::Call(distance())),
        Code::Jmp_rel8_64 => branch(2, Action::Jump(distance())),
        Code::Jmp_rel32_64 => branch(5, Action::Jump(distance())),
        _ if code.is_jcc_short() => branch(2, jump_if()),
        _ if code.is_jcc_near() => branch(6, jump_if()),
        Code::Push_r64 | Code::Push_rm64 | Code::Pushq_imm8 | Code::Pushq_imm32 => {
            Source::of(instruction, 0).map(Action::Push)
        }
        Code::Pop_r64 | Code::Pop_rm64 => Target::of(instruction).map(Action::Pop),
        Code::Lea_r32_m | Code::Lea_r64_m => {
            Some(Action::Locate(Target::of(instruction)?, Place::of(instruction)?))
        }
        Code::Mov_r32_rm32
        | Code::Mov_r64_rm64
        | Code::Mov_rm32_r32
        | Code::Mov_rm64_r64
        | Code::Mov_r32_imm32
        | Code::Mov_r64_imm64
        | Code::Mov_rm32_imm32
        | Code::Mov_rm64_imm32
        | Code::Movzx_r32_rm8
        | Code::Movzx_r64_rm8
        | Code::Movzx_r32_rm16
        | Code::Movzx_r64_rm16 => copy(instruction, false),
        Code::Movsx_r32_rm8
        | Code::Movsx_r64_rm8
        | Code::Movsx_r32_rm16
        | Code::Movsx_r64_rm16
        | Code::Movsxd_r64_rm32 => copy(instruction, true),
        _ => compute(instruction),
    }
}

/// Whether a branch has no prefix but a segment or `repz`. AMD obeys an operand size there and
/// Intel does not, and the decoder leaves no trace of one but the length.
fn is_plain(instruction: &Instruction, length: usize) -> bool {
    let prefixes = [instruction.has_segment_prefix(), instruction.has_rep_prefix()];
    instruction.len() == length + prefixes.into_iter().map(usize::from).sum::<usize>()
}

fn copy(instruction: &Instruction, is_signed: bool) -> Option<Action> {
    let to = Target::of(instruction)?;
    if instruction.op1_kind() == OpKind::Memory {
        let bytes = instruction.memory_size().size() as u8;
        return Some(Action::Load { to, from: Place::of(instruction)?, bytes, is_signed });
    }
    let from = Source::of(instruction, 1)?;
    if instruction.mnemonic() == Mnemonic::Mov {
        return Some(Action::Move(to, from));
    }
    let register = instruction.op1_register();
    let shift = if (Register::AH..=Register::BH).contains(&register) { 8 } else { 0 };
    Some(Action::Extend { to, from, shift, bytes: register.size() as u8, is_signed })
}

fn compute(instruction: &Instruction) -> Option<Action> {
    let operation = match instruction.mnemonic() {
        Mnemonic::Add => Operation::Add,
        Mnemonic::Sub => Operation::Subtract,
        Mnemonic::Cmp => Operation::Compare,
        Mnemonic::And => Operation::And,
        Mnemonic::Test => Operation::Test,
        Mnemonic::Or => Operation::Or,
        Mnemonic::Xor => Operation::Xor,
        _ => return None,
    };
    // Intel does not document this second encoding.
    if matches!(instruction.code(), Code::Test_rm32_imm32_F7r1 | Code::Test_rm64_imm32_F7r1) {
        return None;
    }
    Some(Action::Compute(operation, Target::of(instruction)?, Source::of(instruction, 1)?))
}
