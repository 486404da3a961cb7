//! Carrying out the instruction that a breakpoint displaced, by changing registers.
//!
//! This saves a second stop of the vCPU for a single step. It covers what functions start with
//! and what follows a call. Whatever could fault, trap or differ between processors is declined.

mod digest;
mod flags;
mod operand;
#[cfg(all(test, target_os = "linux", target_arch = "x86_64"))]
mod oracle;
#[cfg(test)]
mod tests;

use exoscope_memory::VirtAddr;
use exoscope_memory::x86_64::Context;
use iced_x86::Instruction;

use flags::{Condition, Operation};
use operand::{Place, Source, Target};

const CR4_FIVE_LEVELS: u64 = 1 << 12;
const CR4_CET: u64 = 1 << 23;

/// Memory as the stopped vCPU sees it. The implementation checks paging rights.
pub trait Data {
    /// Reads a range, or returns false if the vCPU could not.
    fn load(&mut self, at: VirtAddr, into: &mut [u8]) -> bool;
    /// Writes a range, or returns false with nothing changed if the vCPU could not.
    fn store(&mut self, at: VirtAddr, bytes: &[u8]) -> bool;
}

/// An instruction, digested so that it can be carried out at any address.
#[derive(Clone, Copy, Debug)]
pub struct Skip {
    action: Action,
    length: u8,
}

/// Distances count from the end of the instruction.
#[derive(Clone, Copy, Debug)]
enum Action {
    Nothing,
    EndBranch,
    Return,
    Call(i32),
    Jump(i32),
    JumpIf(Condition, i32),
    Push(Source),
    Pop(Target),
    Move(Target, Source),
    /// Takes `bytes` of a register, from bit `shift` on.
    Extend {
        to: Target,
        from: Source,
        shift: u8,
        bytes: u8,
        is_signed: bool,
    },
    Load {
        to: Target,
        from: Place,
        bytes: u8,
        is_signed: bool,
    },
    Locate(Target, Place),
    Compute(Operation, Target, Source),
}

impl Skip {
    /// Digests an instruction that was decoded in 64-bit mode, unless it is declined.
    pub fn new(instruction: &Instruction) -> Option<Self> {
        Some(Self { action: digest::action(instruction)?, length: instruction.len() as u8 })
    }

    /// Whether it writes memory. It then writes only below the stack pointer, so that doing it
    /// twice does no harm.
    pub fn stores(&self) -> bool {
        matches!(self.action, Action::Push(_) | Action::Call(_))
    }

    /// Carries it out at `context.rip`, or returns false with nothing changed.
    #[inline]
    pub fn run(&self, context: &mut Context, data: &mut impl Data) -> bool {
        if !context.is_64_bit || context.has_watchpoints || context.rflags & flags::TRAP != 0 {
            return false;
        }
        let Some(rip) = self.act(context, data) else { return false };
        context.rip = rip;
        context.rflags &= !flags::RESUME;
        true
    }

    /// Returns where the vCPU goes on. Each arm changes nothing before its last chance to decline.
    #[inline]
    fn act(&self, context: &mut Context, data: &mut impl Data) -> Option<u64> {
        // A hypervisor may crash a guest that it cannot enter because of its RIP.
        let next = canonical(context, context.rip.wrapping_add(self.length.into()))?;
        let target = |distance: i32| canonical(context, next.wrapping_add_signed(distance.into()));
        let has_cet = context.cr4 & CR4_CET != 0;
        let stack = context.stack().0;
        match self.action {
            Action::Nothing => {}
            // The branch tracker and the shadow stack are out of reach. Linux gives itself only
            // the first.
            Action::EndBranch if has_cet => return None,
            Action::Call(_) | Action::Return if has_cet && context.is_user => return None,
            Action::EndBranch => {}
            Action::Return => {
                let target = canonical(context, load(context, data, stack, 8)?)?;
                context.general[Context::RSP] = stack.wrapping_add(8);
                return Some(target);
            }
            Action::Call(distance) => {
                let target = target(distance)?;
                push(context, data, next)?;
                return Some(target);
            }
            Action::Jump(distance) => return target(distance),
            Action::JumpIf(condition, distance) => {
                if condition.holds(context.rflags) {
                    return target(distance);
                }
            }
            Action::Push(from) => push(context, data, from.get(context))?,
            Action::Pop(to) => {
                let value = load(context, data, stack, 8)?;
                // In this order, `pop rsp` keeps what it loaded.
                context.general[Context::RSP] = stack.wrapping_add(8);
                to.set(context, value);
            }
            Action::Move(to, from) => to.set(context, from.get(context)),
            Action::Extend { to, from, shift, bytes, is_signed } => {
                to.set(context, extend(from.get(context) >> shift, bytes, is_signed));
            }
            Action::Load { to, from, bytes, is_signed } => {
                let value = load(context, data, from.address(context, next), bytes)?;
                to.set(context, extend(value, bytes, is_signed));
            }
            Action::Locate(to, place) => to.set(context, place.offset(context, next)),
            Action::Compute(operation, to, from) => {
                let (left, right) = (to.get(context), from.get(context));
                let value = operation.apply(left, right, to.is_wide, &mut context.rflags);
                if operation.keeps_result() {
                    to.set(context, value);
                }
            }
        }
        Some(next)
    }
}

#[inline]
fn canonical(context: &Context, address: u64) -> Option<u64> {
    let unused = if context.cr4 & CR4_FIVE_LEVELS == 0 { 16 } else { 7 };
    (((address << unused) as i64 >> unused) as u64 == address).then_some(address)
}

#[inline]
fn extend(value: u64, bytes: u8, is_signed: bool) -> u64 {
    let unused = 64 - 8 * bytes;
    if is_signed { ((value << unused) as i64 >> unused) as u64 } else { value << unused >> unused }
}

/// The start of a range, unless touching it could fault for a reason other than paging.
#[inline]
fn touchable(context: &Context, at: u64, bytes: u8) -> Option<VirtAddr> {
    if context.is_user && context.rflags & flags::ALIGNMENT_CHECK != 0 {
        return None;
    }
    canonical(context, at.checked_add(u64::from(bytes) - 1)?)?;
    canonical(context, at).map(VirtAddr)
}

#[inline]
fn load(context: &Context, data: &mut impl Data, at: u64, bytes: u8) -> Option<u64> {
    let mut word = [0; 8];
    data.load(touchable(context, at, bytes)?, &mut word[..bytes.into()])
        .then(|| u64::from_le_bytes(word))
}

#[inline]
fn push(context: &mut Context, data: &mut impl Data, value: u64) -> Option<()> {
    let at = touchable(context, context.stack().0.wrapping_sub(8), 8)?;
    data.store(at, &value.to_le_bytes()).then(|| context.general[Context::RSP] = at.0)
}
