//! Branches that leave the code which a function is linked to.

use exoscope_linux::{Owner, Site, thunk_register};
use exoscope_memory::{Architecture, VirtAddr};
use iced_x86::{Code, Decoder, DecoderOptions, Instruction, OpKind, Register};

use super::functions::Functions;
use super::{Flaw, arm64};
use crate::checks::places::Places;

/// The first such branch of each function, outside the sites that are patched.
pub(super) fn flaws(
    places: &Places<'_, '_>,
    functions: &Functions,
    sites: &[Site],
    start: VirtAddr,
    code: &[u8],
) -> Vec<Flaw> {
    let Ok(image) = places.look.kernel.image() else { return Vec::new() };
    let is_foreign = |from: VirtAddr, target: VirtAddr| {
        !image.whole.contains(&target)
            && !functions.range().contains(&target)
            && sites.binary_search_by_key(&from, |site| site.address).is_err()
            && is_stray(places, functions, target)
    };
    let flaw = |at, target| Flaw {
        at,
        reason: "branch",
        words: format!("branches out to {}", places.name(target)),
        target: Some(target),
    };
    if places.look.kernel.architecture() == Architecture::Arm64 {
        let words = code.as_chunks().0;
        let branches = (0..words.len()).filter_map(|index| {
            let at = start + 4 * index as u64;
            Some((at, arm64::branch(places.look, at, &words[index..])?))
        });
        return branches
            .filter(|&(at, target)| is_foreign(at, target))
            .map(|(at, target)| flaw(at, target))
            .collect();
    }
    let mut decoder =
        Decoder::with_ip(8 * places.look.kernel.word() as u32, code, start.0, DecoderOptions::NONE);
    let (mut flaws, mut at, end) = (Vec::new(), start, start + code.len() as u64);
    let (mut instruction, mut carried) = (Instruction::new(), None);
    while at < end && decoder.set_position((at - start) as usize).is_ok() {
        let next = functions.extent(places.look, at).end.min(end);
        decoder.set_ip(at.0);
        let is_function = functions.has_start(at);
        while is_function && decoder.ip() < next.0 && decoder.can_decode() {
            decoder.decode_out(&mut instruction);
            let Some((from, target)) = branch(places, functions, &mut carried, &instruction) else {
                continue;
            };
            if is_foreign(from, target) {
                flaws.push(flaw(from, target));
                break;
            }
        }
        at = next;
    }
    flaws
}

/// A constant that the instructions just before have left in a register, or else on top of the stack.
#[derive(Clone, Copy)]
struct Carried {
    from: u64,
    value: u64,
    register: Option<Register>,
}

/// Where a branch whose target is written in the code starts, and that target.
#[inline]
fn branch(
    places: &Places<'_, '_>,
    functions: &Functions,
    carried: &mut Option<Carried>,
    instruction: &Instruction,
) -> Option<(VirtAddr, VirtAddr)> {
    let (from, before) = (instruction.ip(), carried.take());
    let register = (instruction.op0_kind() == OpKind::Register).then(|| instruction.op0_register());
    let held_in = |register| before.filter(|before| before.register == register);
    let (from, target) = match instruction.code() {
        Code::Mov_r64_imm64 | Code::Mov_rm64_imm32 if register.is_some() => {
            *carried = Some(Carried { from, value: instruction.immediate(1), register });
            return None;
        }
        Code::Mov_r32_imm32 if places.look.kernel.word() == 4 => {
            *carried = Some(Carried { from, value: instruction.immediate(1), register });
            return None;
        }
        Code::Pushq_imm32 | Code::Pushd_imm32 => {
            *carried = Some(Carried { from, value: instruction.immediate(0), register: None });
            return None;
        }
        Code::Push_r64 | Code::Push_r32 => {
            *carried = held_in(register).map(|held| Carried { register: None, ..held });
            return None;
        }
        Code::Mov_rm32_imm32
            if (instruction.memory_base(), instruction.memory_displacement64())
                == (Register::RSP, 4) =>
        {
            let high = instruction.immediate(1) << 32;
            *carried = held_in(None)
                .map(|held| Carried { value: high | held.value & 0xffff_ffff, ..held });
            return None;
        }
        Code::Retnq | Code::Retnd => held_in(None).map(|held| (held.from, held.value))?,
        Code::Jmp_rm64 | Code::Call_rm64 | Code::Jmp_rm32 | Code::Call_rm32
            if register.is_some() =>
        {
            held_in(register).map(|held| (held.from, held.value))?
        }
        // Its target lies among the code.
        Code::Jmp_rm64 | Code::Call_rm64 if instruction.is_ip_rel_memory_operand() => {
            let slot = Some(VirtAddr(instruction.memory_displacement64()))
                .filter(|slot| functions.range().contains(slot))?;
            (from, places.look.follow(slot).ok()?.0)
        }
        _ if matches!(instruction.op0_kind(), OpKind::NearBranch64 | OpKind::NearBranch32) => {
            let target = instruction.near_branch_target();
            let held = before.filter(|held| is_thunk_for(places, VirtAddr(target), held));
            held.map_or((from, target), |held| (held.from, held.value))
        }
        _ => return None,
    };
    Some((VirtAddr(from), VirtAddr(target)))
}

/// Whether this is one of the kernel's thunks that go on to what is held.
fn is_thunk_for(places: &Places<'_, '_>, at: VirtAddr, held: &Carried) -> bool {
    let look = places.look;
    let suffix = || {
        held.register.map_or("_return_thunk".into(), |register| {
            format!("_thunk_{register:?}").to_lowercase()
        })
    };
    // Nearly every such constant is a number, or the kernel's own data.
    look.kernel.image().is_ok_and(|image| !image.whole.contains(&VirtAddr(held.value)))
        && look.space.translate(VirtAddr(held.value)).is_ok()
        && look
            .kernel
            .symbols
            .at(at)
            .any(|symbol| symbol.name.as_bytes().ends_with(suffix().as_bytes()))
}

fn is_stray(places: &Places<'_, '_>, functions: &Functions, target: VirtAddr) -> bool {
    let mut code = [0; 4];
    // Data among the code decodes as branches to nowhere.
    if places.look.space.read(target, &mut code).is_err() || thunk_register(&code).is_some() {
        return false;
    }
    // Elsewhere than on x86-64, much else is mapped within a branch's reach.
    let look = places.look;
    if look.kernel.architecture() != Architecture::X86_64
        && !(look.module_area().contains(&target)
            && look.mapping(target).is_some_and(|mapping| mapping.executable))
    {
        return false;
    }
    match (functions.module(), places.owner(target)) {
        (Some(user), Some(Owner::Module(index, _))) => {
            !places.is_linked(user, &places.map().modules[index].module)
        }
        _ => true,
    }
}
