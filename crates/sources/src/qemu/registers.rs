//! The text of the monitor's `info registers -a`, which has no model-specific register but EFER.

use exoscope_memory::VirtAddr;
use exoscope_memory::x86_64::{RegisterSet, Vcpu};

use super::monitor::hex;

/// Each label, with the names of the numbers that follow it.
#[rustfmt::skip]
const LABELS: &[(&str, &[&str])] = &[
    ("AX=", &["rax"]), ("BX=", &["rbx"]), ("CX=", &["rcx"]), ("DX=", &["rdx"]),
    ("SI=", &["rsi"]), ("DI=", &["rdi"]), ("BP=", &["rbp"]), ("SP=", &["rsp"]),
    ("R8 =", &["r8"]), ("R9 =", &["r9"]), ("R10=", &["r10"]), ("R11=", &["r11"]),
    ("R12=", &["r12"]), ("R13=", &["r13"]), ("R14=", &["r14"]), ("R15=", &["r15"]),
    ("IP=", &["rip"]), ("FL=", &["rflags"]), ("EFER=", &["msr_efer"]),
    ("ES =", &["es_sel", "es_base", "es_limit"]), ("CS =", &["cs_sel", "cs_base", "cs_limit"]),
    ("SS =", &["ss_sel", "ss_base", "ss_limit"]), ("DS =", &["ds_sel", "ds_base", "ds_limit"]),
    ("FS =", &["fs_sel", "fs_base", "fs_limit"]), ("GS =", &["gs_sel", "gs_base", "gs_limit"]),
    ("LDT=", &["ldtr_sel", "ldtr_base", "ldtr_limit"]), ("TR =", &["tr_sel", "tr_base", "tr_limit"]),
    ("GDT=", &["gdtr_base", "gdtr_limit"]), ("IDT=", &["idtr_base", "idtr_limit"]),
    ("CR0=", &["cr0"]), ("CR2=", &["cr2"]), ("CR3=", &["cr3"]), ("CR4=", &["cr4"]),
    ("DR0=", &["dr0"]), ("DR1=", &["dr1"]), ("DR2=", &["dr2"]), ("DR3=", &["dr3"]),
    ("DR6=", &["dr6"]), ("DR7=", &["dr7"]),
];

pub(super) fn sets(text: &str) -> Vec<RegisterSet> {
    let set = |text: &str| {
        let values = LABELS.iter().filter_map(|(label, names)| {
            Some(
                names
                    .iter()
                    .copied()
                    .zip(text.split_once(label)?.1.split_whitespace().map_while(hex)),
            )
        });
        Some(RegisterSet::new(vcpu(text)?.index, values.flatten()))
    };
    text.split("CPU#").skip(1).filter_map(set).collect()
}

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
            let given = ["rip", "rflags", "idtr_base", "idtr_limit", "cr3", "rax"].map(|name| sets(&text).pop()?.get(name));
            prop_assert_eq!(given, [Some(ip), Some(flags.into()), Some(idt), Some(0xfff), Some(cr3), None]);
        }
    }
}
