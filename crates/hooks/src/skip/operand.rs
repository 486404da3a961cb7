//! The operands of a digested instruction.

use exoscope_memory::x86_64::Context;
use iced_x86::{Instruction, OpKind, Register};

/// A place in [`Context::general`].
#[derive(Clone, Copy, Debug)]
pub(super) struct General(u8);

impl General {
    /// The 64-bit register that holds one of any size.
    fn holding(register: Register) -> Option<Self> {
        register.is_gpr().then(|| Self(register.full_register().number() as u8))
    }

    /// The mask saves a bounds check.
    #[inline]
    fn index(self) -> usize {
        usize::from(self.0 & 15)
    }
}

/// A 32-bit or 64-bit register that takes a result.
#[derive(Clone, Copy, Debug)]
pub(super) struct Target {
    register: General,
    pub is_wide: bool,
}

impl Target {
    /// The first operand, if it is such a register.
    pub fn of(instruction: &Instruction) -> Option<Self> {
        let register = instruction.op0_register();
        if instruction.op0_kind() != OpKind::Register || register.size() < 4 {
            return None;
        }
        Some(Self { register: General::holding(register)?, is_wide: register.is_gpr64() })
    }

    #[inline]
    pub fn get(self, context: &Context) -> u64 {
        context.general[self.register.index()]
    }

    /// A 32-bit result clears the upper half.
    #[inline]
    pub fn set(self, context: &mut Context, value: u64) {
        context.general[self.register.index()] =
            if self.is_wide { value } else { (value as u32).into() };
    }
}

/// A whole register or an immediate.
#[derive(Clone, Copy, Debug)]
pub(super) enum Source {
    Register(General),
    Immediate(u64),
}

impl Source {
    pub fn of(instruction: &Instruction, operand: u32) -> Option<Self> {
        match instruction.op_kind(operand) {
            OpKind::Register => {
                General::holding(instruction.op_register(operand)).map(Self::Register)
            }
            _ => instruction.try_immediate(operand).ok().map(Self::Immediate),
        }
    }

    #[inline]
    pub fn get(self, context: &Context) -> u64 {
        match self {
            Self::Register(register) => context.general[register.index()],
            Self::Immediate(value) => value,
        }
    }
}

#[derive(Clone, Copy, Debug)]
enum Base {
    None,
    Next,
    Register(General),
}

/// A memory operand.
#[derive(Clone, Copy, Debug)]
pub(super) struct Place {
    segment: Register,
    base: Base,
    index: Option<General>,
    scale: u8,
    displacement: i32,
}

impl Place {
    /// The memory operand, if its address is computed in 64 bits.
    pub fn of(instruction: &Instruction) -> Option<Self> {
        // The decoder gives a long displacement the size of the address.
        if instruction.memory_displ_size() == 4 {
            return None;
        }
        let wide = |register: Register| General::holding(register).filter(|_| register.is_gpr64());
        let mut displacement = instruction.memory_displacement64();
        let base = match instruction.memory_base() {
            Register::None => Base::None,
            Register::RIP => {
                displacement = displacement.wrapping_sub(instruction.next_ip());
                Base::Next
            }
            register => Base::Register(wide(register)?),
        };
        let index = match instruction.memory_index() {
            Register::None => None,
            register => Some(wide(register)?),
        };
        Some(Self {
            segment: instruction.memory_segment(),
            base,
            index,
            scale: instruction.memory_index_scale() as u8,
            displacement: (displacement as i64).try_into().ok()?,
        })
    }

    /// Its address within its segment, for an instruction that ends at `next`.
    pub fn offset(self, context: &Context, next: u64) -> u64 {
        let base = match self.base {
            Base::None => 0,
            Base::Next => next,
            Base::Register(register) => context.general[register.index()],
        };
        let index = self.index.map_or(0, |register| context.general[register.index()]);
        base.wrapping_add(index.wrapping_mul(self.scale.into()))
            .wrapping_add_signed(self.displacement.into())
    }

    pub fn address(self, context: &Context, next: u64) -> u64 {
        self.offset(context, next).wrapping_add(match self.segment {
            Register::FS => context.fs_base,
            Register::GS => context.gs_base,
            _ => 0,
        })
    }
}
