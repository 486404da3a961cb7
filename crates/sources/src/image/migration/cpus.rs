//! The registers of x86 vCPUs, among the devices that follow the RAM.

use exoscope_memory::VirtAddr;
use exoscope_memory::x86_64::Vcpu;
use memchr::memmem;

use crate::image::pass::Pass;
use crate::image::store::Fields;

/// The vCPUs come first, with some 3 KiB each.
const SEARCHED: u64 = 4 << 20;
const NAME: &[u8] = b"\x03cpu";
/// The form of the section has had this number since QEMU 0.12.
const VERSION: u64 = 12;
const SECTION: usize = 1024;

pub(super) fn find(pass: &mut Pass<'_, '_>) -> Vec<Vcpu> {
    let devices = pass.take(pass.left().min(SEARCHED)).unwrap_or_default();
    let sections =
        memmem::find_iter(devices, NAME).filter_map(|at| devices[at + NAME.len()..].first_chunk());
    sections
        .filter_map(|&section| vcpu(&Fields(section), 8).or_else(|| vcpu(&Fields(section), 4)))
        .collect()
}

/// A QEMU for 32-bit guests has half as many registers, of half the width.
fn vcpu(section: &Fields<SECTION>, width: usize) -> Option<Vcpu> {
    let (word, count, segment) = (|at| section.big(at, width), 2 * width, 12 + width);
    let ip = 8 + count * width;
    // After the flags come the hidden ones, the x87's state, and nine segments.
    let idt = ip + 2 * width + 4 + 8 + 80 + 9 * segment;
    let cr0 = idt + segment + 4 + 2 * width;
    let a20_mask = cr0 + 12 * width;
    let lstar = a20_mask + 8 + 16 * count + 16;
    (section.big(4, 4) == VERSION && section.big(a20_mask, 4) | 1 << 20 == 0xffff_ffff).then(|| {
        Vcpu {
            index: section.big(0, 4) as u32,
            cr0: word(cr0),
            cr3: word(cr0 + 2 * width),
            cr4: word(cr0 + 3 * width),
            idt_base: Some(VirtAddr(word(idt + 4))),
            syscall_entry: (width == 8).then(|| VirtAddr(word(lstar))),
            instruction_pointer: Some(VirtAddr(word(ip))),
            interrupts_enabled: Some(word(ip + width) & Vcpu::INTERRUPT_FLAG != 0),
            ..Vcpu::default()
        }
    })
}
