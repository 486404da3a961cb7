//! Branches that leave the code which a function is linked to.

use exoscope_linux::{Owner, Site, thunk_register};
use exoscope_memory::VirtAddr;
use iced_x86::{Code, Decoder, DecoderOptions, Instruction, OpKind};

use super::Flaw;
use super::functions::Functions;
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
    let mut decoder = Decoder::with_ip(64, code, start.0, DecoderOptions::NONE);
    let (mut flaws, mut at, end) = (Vec::new(), start, start + code.len() as u64);
    let (mut instruction, mut previous) = (Instruction::new(), Instruction::new());
    while at < end && decoder.set_position((at - start) as usize).is_ok() {
        let next = functions.extent(places.look, at).end.min(end);
        decoder.set_ip(at.0);
        let is_function = functions.has_start(at);
        while is_function && decoder.ip() < next.0 && decoder.can_decode() {
            // Copying each instruction would cost as much as decoding it.
            if matches!(
                instruction.code(),
                Code::Mov_r64_imm64 | Code::Mov_rm64_imm32 | Code::Pushq_imm32
            ) {
                previous = instruction;
            }
            decoder.decode_out(&mut instruction);
            let Some((from, target)) = branch(places, &previous, &instruction) else { continue };
            let is_near = image.whole.contains(&target) || functions.range().contains(&target);
            if !is_near
                && sites.binary_search_by_key(&from, |site| site.address).is_err()
                && is_stray(places, functions, target)
            {
                let words = format!("branches out to {}", places.name(target));
                flaws.push(Flaw { at: from, reason: "branch", words, target: Some(target) });
                break;
            }
        }
        at = next;
    }
    flaws
}

/// Where a branch whose target is written in the code starts, and that target.
#[inline]
fn branch(
    places: &Places<'_, '_>,
    previous: &Instruction,
    instruction: &Instruction,
) -> Option<(VirtAddr, VirtAddr)> {
    let before =
        if previous.next_ip() == instruction.ip() { previous.code() } else { Code::INVALID };
    let (from, target) = match (instruction.code(), before) {
        _ if instruction.op0_kind() == OpKind::NearBranch64 => {
            (instruction, instruction.near_branch64())
        }
        (Code::Jmp_rm64 | Code::Call_rm64, Code::Mov_r64_imm64 | Code::Mov_rm64_imm32)
            if instruction.op0_kind() == OpKind::Register
                && instruction.op0_register() == previous.op0_register() =>
        {
            (previous, previous.immediate(1))
        }
        (Code::Retnq, Code::Pushq_imm32) => (previous, previous.immediate(0)),
        // Its target follows it.
        (Code::Jmp_rm64, _)
            if instruction.is_ip_rel_memory_operand()
                && instruction.memory_displacement64() == instruction.next_ip() =>
        {
            (instruction, places.look.follow(VirtAddr(instruction.next_ip())).ok()?.0)
        }
        _ => return None,
    };
    Some((VirtAddr(from.ip()), VirtAddr(target)))
}

fn is_stray(places: &Places<'_, '_>, functions: &Functions, target: VirtAddr) -> bool {
    let mut code = [0; 4];
    // Data among the code decodes as branches to nowhere.
    if places.look.space.read(target, &mut code).is_err() || thunk_register(&code).is_some() {
        return false;
    }
    match (functions.module(), places.owner(target)) {
        (Some(user), Some(Owner::Module(index, _))) => {
            !places.is_linked(user, &places.map().modules[index].module)
        }
        _ => true,
    }
}
