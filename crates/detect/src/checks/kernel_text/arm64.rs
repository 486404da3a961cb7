//! The ways in which arm64 code reaches further than one branch can.

use exoscope_linux::Look;
use exoscope_memory::{Architecture, VirtAddr};

use super::forms::{Form, arm64};

/// Where the code at the start of these words leads, if its target is written there.
pub(super) fn branch(look: &Look<'_>, at: VirtAddr, code: &[[u8; 4]]) -> Option<VirtAddr> {
    let word = |index: usize| code.get(index).map(|&bytes| u32::from_le_bytes(bytes));
    let first = word(0)?;
    if let Some(Form::Jump(target) | Form::Call(target)) = arm64(at, first) {
        return Some(target);
    }
    // `br` or `blr`, to the register that the first fills.
    let leaves = |index| {
        word(index).is_some_and(|word| word & !(1 << 21) == 0xd61f_0000 | (first & 31) << 5)
    };
    let offset = i64::from((first << 8) as i32 >> 13) as u64;
    if first >> 24 == 0x58 && leaves(1) {
        // `ldr`, of a constant among the code.
        look.follow(at + (offset << 2)).ok()
    } else if first & 0x9f00_0000 == 0x9000_0000 && leaves(2) && word(1)? >> 22 == 0x244 {
        // `adrp` and `add`.
        Some(
            at - at.0 % 4096
                + ((offset << 2 | u64::from(first >> 29 & 3)) << 12)
                + u64::from(word(1)? >> 10 & 0xfff),
        )
    } else {
        None
    }
}

/// A module that lies far from the kernel calls ftrace through three instructions of its own.
pub(super) fn past_veneer(look: &Look<'_>, form: Form) -> Form {
    let (Form::Call(target), Architecture::Arm64) = (form, look.kernel.architecture()) else {
        return form;
    };
    let mut code = [[0; 4]; 3];
    let is_veneer = look.space.read(target, code.as_flattened_mut()).is_ok()
        && code[2] == 0xd61f_0200_u32.to_le_bytes();
    is_veneer.then(|| branch(look, target, &code)).flatten().map_or(form, Form::Call)
}

/// From Linux 6.3, a pointer before each function says which user of ftrace is called from its site.
pub(super) fn user_of_site(look: &Look<'_>, site: VirtAddr) -> Option<VirtAddr> {
    (look.kernel.architecture() == Architecture::Arm64).then_some(VirtAddr((site - 12).0 & !7))
}
