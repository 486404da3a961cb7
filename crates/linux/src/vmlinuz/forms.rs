//! Says whether two short pieces of code do the same.
//!
//! Each release pads, shortens and reroutes its patches in ways of its own. So no-ops are dropped,
//! a branch is known by where it ends up, and the rest must be the same instructions.

use std::cell::RefCell;

use exoscope_memory::VirtAddr;
use foldhash::HashMap;
use iced_x86::{Code, Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};

use crate::{Look, thunk_register};

const REGISTERS: [&str; 16] = [
    "rax", "rcx", "rdx", "rbx", "rsp", "rbp", "rsi", "rdi", "r8", "r9", "r10", "r11", "r12", "r13",
    "r14", "r15",
];
const THUNK_PREFIXES: [&str; 2] = ["__x86_indirect_", "__x86_retpoline_"];
const DOING_NOTHING: [&str; 2] = ["_paravirt_nop", "nop_func"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Way {
    Call,
    Jump,
    /// With its condition's code.
    If(u8),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Target {
    /// An offset in the piece at first, and then the number of the step there.
    Step(usize),
    Code(VirtAddr),
    Register(u8),
    Caller,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    Branch(Way, Target),
    Other(Instruction),
}

pub(super) struct Forms<'l, 'a> {
    pub look: &'l Look<'a>,
    targets: RefCell<HashMap<VirtAddr, Target>>,
}

pub(super) fn instruction_len(code: &[u8]) -> usize {
    Decoder::new(64, code, DecoderOptions::NONE).decode().len()
}

impl<'l, 'a> Forms<'l, 'a> {
    pub fn new(look: &'l Look<'a>) -> Self {
        Self { look, targets: RefCell::default() }
    }

    /// Whether `live`, which lies at `site`, does what `code` would if it was moved there from `origin`.
    pub fn are_same(&self, site: VirtAddr, live: &[u8], origin: VirtAddr, code: &[u8]) -> bool {
        let steps = |origin, code| self.steps(site, live.len(), origin, code);
        steps(site, live).is_some_and(|live| Some(live) == steps(origin, code))
    }

    /// Whether it is made of what Xen's stubs for hypercalls are.
    pub fn only_calls_hypervisor(&self, at: VirtAddr, code: &[u8]) -> bool {
        Decoder::with_ip(64, code, at.0, DecoderOptions::NONE).into_iter().all(|instruction| {
            match instruction.mnemonic() {
                Mnemonic::Mov => instruction.op0_register() == Register::EAX,
                Mnemonic::Push | Mnemonic::Pop => instruction.op0_kind() == OpKind::Register,
                other => matches!(
                    other,
                    Mnemonic::Syscall
                        | Mnemonic::Vmcall
                        | Mnemonic::Vmmcall
                        | Mnemonic::Ret
                        | Mnemonic::Int3
                        | Mnemonic::Ud2
                        | Mnemonic::Nop
                ),
            }
        })
    }

    fn steps(
        &self,
        site: VirtAddr,
        site_len: usize,
        origin: VirtAddr,
        code: &[u8],
    ) -> Option<Vec<Step>> {
        let within = |target: VirtAddr| {
            [(origin, code.len()), (site, site_len)].into_iter().find_map(|(start, len)| {
                (target - start <= len as u64).then(|| (target - start) as usize)
            })
        };
        let (mut steps, mut is_reached) = (Vec::<(usize, Step)>::new(), true);
        for instruction in Decoder::with_ip(64, code, origin.0, DecoderOptions::NONE) {
            let offset = (VirtAddr(instruction.ip()) - origin) as usize;
            let way = match instruction.mnemonic() {
                Mnemonic::INVALID => return None,
                Mnemonic::Nop => continue,
                Mnemonic::Int3 if !is_reached => continue,
                Mnemonic::Call => Way::Call,
                Mnemonic::Jmp | Mnemonic::Ret => Way::Jump,
                // The condition is in the last byte before the offset.
                _ => Way::If(
                    code[offset
                        + instruction.len().saturating_sub(if instruction.len() > 4 {
                            5
                        } else {
                            2
                        })]
                        & 15,
                ),
            };
            is_reached = way != Way::Jump;
            let target = match (instruction.code(), instruction.op0_kind()) {
                (Code::Retnq, _) => Some(Target::Caller),
                (_, OpKind::NearBranch64) => {
                    let target = VirtAddr(instruction.near_branch64());
                    Some(within(target).map_or_else(|| self.target(target), Target::Step))
                }
                (Code::Call_rm64 | Code::Jmp_rm64, OpKind::Register) => {
                    Some(Target::Register(instruction.op0_register() as u8 - Register::RAX as u8))
                }
                (Code::Call_rm64 | Code::Jmp_rm64, _) => {
                    self.paravirtual_operation(&instruction).map(|function| self.target(function))
                }
                _ => None,
            };
            match (way, target) {
                (_, None) => steps.push((offset, Step::Other(instruction))),
                (Way::Call, Some(Target::Caller)) => {}
                (_, Some(target @ Target::Register(_))) => {
                    steps.pop_if(|(_, step)| matches!(step, Step::Other(other) if other.mnemonic() == Mnemonic::Lfence));
                    // No instruction jumps to a register on a condition, so one skips a jump on the opposite.
                    if let Way::If(condition) = way {
                        steps.push((
                            offset,
                            Step::Branch(
                                Way::If(condition ^ 1),
                                Target::Step(offset + instruction.len()),
                            ),
                        ));
                    }
                    steps.push((
                        offset,
                        Step::Branch(if way == Way::Call { way } else { Way::Jump }, target),
                    ));
                }
                (_, Some(target)) => steps.push((offset, Step::Branch(way, target))),
            }
        }
        Some(number_steps(steps))
    }

    /// The function of the kernel's that a call through `pv_ops` reaches.
    fn paravirtual_operation(&self, instruction: &Instruction) -> Option<VirtAddr> {
        let is_fixed = matches!(instruction.memory_base(), Register::None | Register::RIP)
            && instruction.memory_index() == Register::None;
        let slot = VirtAddr(instruction.memory_displacement64());
        let table = self.look.kernel.symbols.containing(slot).filter(|_| is_fixed)?;
        let function =
            self.look.follow(slot).ok().filter(|_| table.name.as_bytes().starts_with(b"pv_ops"))?;
        if function.is_null() {
            return ["BUG_func", "paravirt_BUG"]
                .iter()
                .find_map(|name| self.look.kernel.symbols.address(name));
        }
        self.look.kernel.image().ok()?.whole.contains(&function).then_some(function)
    }

    /// Where a branch to this address ends up.
    fn target(&self, at: VirtAddr) -> Target {
        *self.targets.borrow_mut().entry(at).or_insert_with(|| {
            let symbols = &self.look.kernel.symbols;
            let function = self.look.entered_at(at);
            let named = symbols.at(function).find_map(|symbol| {
                let name = symbol.name.to_string_lossy();
                if name.ends_with("_return_thunk") || DOING_NOTHING.contains(&&*name) {
                    return Some(Target::Caller);
                }
                let register = name
                    .rsplit('_')
                    .next()
                    .filter(|_| THUNK_PREFIXES.iter().any(|prefix| name.starts_with(prefix)))?;
                Some(Target::Register(REGISTERS.iter().position(|&known| known == register)? as u8))
            });
            // Thunks are also made as they are needed, among the modules.
            let made = || {
                thunk_register(&self.look.space.word::<u32>(at).ok()?.to_le_bytes())
                    .map(Target::Register)
            };
            named.or_else(made).unwrap_or(Target::Code(function))
        })
    }
}

/// Drops each jump to the next step, and turns offsets into the numbers of steps.
fn number_steps(mut steps: Vec<(usize, Step)>) -> Vec<Step> {
    let mut next = usize::MAX;
    for index in (0..steps.len()).rev() {
        match steps[index] {
            (offset, Step::Branch(Way::Jump, Target::Step(target)))
                if target > offset && target <= next =>
            {
                _ = steps.remove(index)
            }
            (offset, _) => next = offset,
        }
    }
    let number = |&(_, step): &(usize, Step)| match step {
        Step::Branch(way, Target::Step(target)) => {
            Step::Branch(way, Target::Step(steps.partition_point(|step| step.0 < target)))
        }
        other => other,
    };
    steps.iter().map(number).collect()
}
