//! Arithmetic with its flags, and the conditions that test them.

use iced_x86::ConditionCode;

const CARRY: u64 = 1;
const PARITY: u64 = 1 << 2;
const ADJUST: u64 = 1 << 4;
const ZERO: u64 = 1 << 6;
const SIGN: u64 = 1 << 7;
const OVERFLOW: u64 = 1 << 11;
pub(super) const STATUS: u64 = CARRY | PARITY | ADJUST | ZERO | SIGN | OVERFLOW;
pub(super) const TRAP: u64 = 1 << 8;
pub(super) const RESUME: u64 = 1 << 16;
pub(super) const ALIGNMENT_CHECK: u64 = 1 << 18;

#[derive(Clone, Copy, Debug)]
pub(super) enum Operation {
    Add,
    Subtract,
    Compare,
    And,
    Test,
    Or,
    Xor,
}

impl Operation {
    pub fn keeps_result(self) -> bool {
        !matches!(self, Self::Compare | Self::Test)
    }

    /// Returns the result, and sets the status flags.
    pub fn apply(self, left: u64, right: u64, is_wide: bool, rflags: &mut u64) -> u64 {
        // In the upper half, 32-bit numbers carry and overflow as 64-bit ones do.
        let shift = if is_wide { 0 } else { 32 };
        let (a, b) = (left << shift, right << shift);
        let adjust = |result: u64| ((a ^ b ^ result) >> shift) & ADJUST != 0;
        let (result, carry, overflow, adjust) = match self {
            Self::Add => {
                let (sum, carry) = a.overflowing_add(b);
                (sum, carry, (a as i64).overflowing_add(b as i64).1, adjust(sum))
            }
            Self::Subtract | Self::Compare => {
                let (rest, borrow) = a.overflowing_sub(b);
                (rest, borrow, (a as i64).overflowing_sub(b as i64).1, adjust(rest))
            }
            Self::And | Self::Test => (a & b, false, false, false),
            Self::Or => (a | b, false, false, false),
            Self::Xor => (a ^ b, false, false, false),
        };
        let flag = |flag, is_set| if is_set { flag } else { 0 };
        *rflags = (*rflags & !STATUS)
            | flag(CARRY, carry)
            | flag(PARITY, ((result >> shift) as u8).count_ones().is_multiple_of(2))
            | flag(ADJUST, adjust)
            | flag(ZERO, result == 0)
            | flag(SIGN, (result as i64) < 0)
            | flag(OVERFLOW, overflow);
        result >> shift
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Condition(pub ConditionCode);

impl Condition {
    pub fn holds(self, rflags: u64) -> bool {
        let any = |flags| rflags & flags != 0;
        let is_less = any(SIGN) != any(OVERFLOW);
        match self.0 {
            ConditionCode::None => true,
            ConditionCode::o => any(OVERFLOW),
            ConditionCode::no => !any(OVERFLOW),
            ConditionCode::b => any(CARRY),
            ConditionCode::ae => !any(CARRY),
            ConditionCode::e => any(ZERO),
            ConditionCode::ne => !any(ZERO),
            ConditionCode::be => any(CARRY | ZERO),
            ConditionCode::a => !any(CARRY | ZERO),
            ConditionCode::s => any(SIGN),
            ConditionCode::ns => !any(SIGN),
            ConditionCode::p => any(PARITY),
            ConditionCode::np => !any(PARITY),
            ConditionCode::l => is_less,
            ConditionCode::ge => !is_less,
            ConditionCode::le => is_less || any(ZERO),
            ConditionCode::g => !is_less && !any(ZERO),
        }
    }
}
