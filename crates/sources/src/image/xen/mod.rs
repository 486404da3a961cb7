//! What `xl dump-core` and `xl save` write.

pub(super) mod core;
pub(super) mod save;

use exoscope_memory::VirtAddr;
use exoscope_memory::x86_64::Vcpu;

use super::store::Fields;

/// The size of a 64-bit `struct vcpu_guest_context`.
const CONTEXT: usize = 5168;

fn from_context(index: u32, context: &Fields<CONTEXT>, is_paravirtualized: bool) -> Vcpu {
    let word = |at| context.little(at, 8);
    Vcpu {
        index,
        cr0: word(4984),
        cr3: word(4984 + 3 * 8),
        cr4: word(4984 + 4 * 8),
        instruction_pointer: Some(VirtAddr(word(648))),
        syscall_entry: is_paravirtualized.then(|| VirtAddr(word(5128))),
        ..Vcpu::default()
    }
}

fn narrow_guest() -> crate::OpenError {
    crate::OpenError::unusable(
        "it is of a 32-bit PV guest",
        "32-bit guests can be read if they run as HVM or PVH",
    )
}
