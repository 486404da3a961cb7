//! The text of the monitor's `info registers -a`, which has no model-specific register but EFER.

use exoscope_memory::VirtAddr;
use exoscope_memory::x86_64::Vcpu;

use super::monitor::hex;

pub(super) fn vcpus(text: &str) -> Vec<Vcpu> {
    text.split("CPU#").skip(1).filter_map(vcpu).collect()
}

fn vcpu(text: &str) -> Option<Vcpu> {
    let register = |name: &str| hex(text.split_once(name)?.1.split_whitespace().next()?);
    let bit = |name| register(name).map(|value| value != 0);
    // Outside 64-bit code, as in a 32-bit program, two of them have other names.
    let flags = register("RFL=").or_else(|| register("EFL="));
    Some(Vcpu {
        index: text.split_whitespace().next()?.parse().ok()?,
        cr0: register("CR0=")?,
        cr3: register("CR3=")?,
        cr4: register("CR4=")?,
        idt_base: register("IDT=").map(VirtAddr),
        syscall_entry: None,
        instruction_pointer: register("RIP=").or_else(|| register("EIP=")).map(VirtAddr),
        is_halted: bit("HLT="),
        interrupts_enabled: flags.map(|flags| flags & Vcpu::INTERRUPT_FLAG != 0),
        in_smm: bit("SMM="),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn registers_are_parsed_exactly(
            index: u32, [cr0, cr4, flags]: [u32; 3], [cr3, ip, idt]: [u64; 3], [smm, halted]: [bool; 2],
            width in "[RE]", noise in "\\PC*",
        ) {
            let text = format!(
                "{noise}\r\nCPU#{index}\r\n{width}IP={ip:016x} {width}FL={flags:08x} [---Z-P-] CPL=0 II=0 A20=1 SMM={} HLT={}\r\n\
                GDT=     00000000 0000007f\r\nIDT=     {idt:016x} 00000fff\r\n\
                CR0={cr0:08x} CR2=0 CR3={cr3:016x} CR4={cr4:08x}\r\n",
                u8::from(smm), u8::from(halted)
            );
            let expected = Vcpu {
                index, cr0: cr0.into(), cr3, cr4: cr4.into(),
                idt_base: Some(VirtAddr(idt)), syscall_entry: None, instruction_pointer: Some(VirtAddr(ip)),
                is_halted: Some(halted), interrupts_enabled: Some(flags & 0x200 != 0), in_smm: Some(smm),
            };
            prop_assert_eq!(vcpus(&text), [expected]);
        }
    }
}
