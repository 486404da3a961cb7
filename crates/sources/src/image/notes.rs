//! The registers in an ELF dump.

use exoscope_memory::VirtAddr;
use exoscope_memory::x86_64::Vcpu;

/// The name of a note that holds a `QEMUCPUState`.
pub(super) const QEMU: &[u8] = b"QEMU";

/// Its words: a header, 18 registers, ten segments that each end in their base, and `cr[5]`.
const RIP: usize = 17;
const RFLAGS: usize = 18;
const IDT_BASE: usize = 48;
const CR0: usize = 49;

pub(super) fn from_qemu(index: u32, note: &[u8]) -> Option<Vcpu> {
    let word = |at: usize| note.as_chunks().0.get(at).copied().map(u64::from_le_bytes);
    Some(Vcpu {
        index,
        cr0: word(CR0)?,
        cr3: word(CR0 + 3)?,
        cr4: word(CR0 + 4)?,
        idt_base: word(IDT_BASE).map(VirtAddr),
        instruction_pointer: word(RIP).map(VirtAddr),
        interrupts_enabled: word(RFLAGS).map(|flags| flags & Vcpu::INTERRUPT_FLAG != 0),
        ..Vcpu::default()
    })
}
