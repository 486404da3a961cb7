//! The control calls about one vCPU. The structures are the same in each known release.
#![allow(unsafe_code)]

use std::mem::offset_of;
use std::time::Duration;

use exoscope_memory::x86_64::{RegisterSet, Vcpu};
use exoscope_memory::{CpuTime, VirtAddr};

use super::control::Control;

const GET_VCPU_CONTEXT: u32 = 13;
const GET_VCPU_INFO: u32 = 14;
const GET_HVM_RECORD: u32 = 55;
const CPU_RECORD: u32 = 2;
const VCPU_ONLINE: u64 = 1 << 5;

/// The members of `struct hvm_hw_cpu` after the FPU's, in runs of one size.
const RECORD_NAMES: [(usize, &str); 5] = [
    (
        8,
        "rax rbx rcx rdx rbp rsi rdi rsp r8 r9 r10 r11 r12 r13 r14 r15 rip rflags cr0 cr2 cr3 cr4 dr0 dr1 dr2 dr3 dr6 dr7",
    ),
    (
        4,
        "cs_sel ds_sel es_sel fs_sel gs_sel ss_sel tr_sel ldtr_sel cs_limit ds_limit es_limit fs_limit gs_limit ss_limit \
        tr_limit ldtr_limit idtr_limit gdtr_limit",
    ),
    (8, "cs_base ds_base es_base fs_base gs_base ss_base tr_base ldtr_base idtr_base gdtr_base"),
    (
        4,
        "cs_arbytes ds_arbytes es_arbytes fs_arbytes gs_arbytes ss_arbytes tr_arbytes ldtr_arbytes",
    ),
    (
        8,
        "sysenter_cs sysenter_esp sysenter_eip shadow_gs msr_flags msr_lstar msr_star msr_cstar msr_syscall_mask msr_efer \
        msr_tsc_aux tsc",
    ),
];
/// The order of `struct cpu_user_regs`.
const CONTEXT_NAMES: &str = "r15 r14 r13 r12 rbp rbx r11 r10 r9 r8 rax rcx rdx rsi rdi";

/// `struct xen_domctl_getvcpuinfo`.
#[derive(Default)]
#[repr(C)]
struct VcpuInfo {
    vcpu: u32,
    online: u8,
    blocked: u8,
    running: u8,
    cpu_time: u64,
    cpu: u32,
}

/// `struct xen_domctl_vcpucontext`.
#[repr(C)]
struct ContextRequest {
    vcpu: u32,
    into: *mut Context,
}

/// `struct vcpu_guest_context`. That of a 32-bit PV guest ends before `control`.
#[repr(C)]
struct Context {
    fpu: [u8; 512],
    flags: u64,
    general: [u64; 16],
    rip: u64,
    code_segment: u64,
    rflags: u64,
    rsp: u64,
    segments_and_tables: [u8; 4304],
    control: [u64; 8],
    debug_and_callbacks: [u64; 10],
    syscall_callback: u64,
    rest: [u64; 4],
}

/// `struct xen_domctl_hvmcontext_partial`.
#[repr(C)]
struct RecordRequest {
    kind: u32,
    vcpu: u32,
    size: u64,
    into: *mut CpuRecord,
}

/// `struct hvm_hw_cpu`.
#[repr(C)]
struct CpuRecord {
    fpu: [u8; 512],
    registers: [u8; 520],
}

const _: () = {
    assert!(offset_of!(VcpuInfo, blocked) == 5 && offset_of!(VcpuInfo, cpu_time) == 8);
    assert!(offset_of!(Context, rip) == 648 && offset_of!(Context, control) == 4984);
    assert!(offset_of!(Context, syscall_callback) == 5128 && size_of::<Context>() == 5168);

    assert!(size_of::<CpuRecord>() == 1032);
};

impl Control {
    /// How long a vCPU has run. This does not pause it.
    pub fn cpu_time(&self, domain: u16, vcpu: u32) -> Option<CpuTime> {
        let used = Duration::from_nanos(self.vcpu_info(domain, vcpu)?.cpu_time);
        Some(CpuTime { vcpu: Some(vcpu), used })
    }

    /// The state of a vCPU that is online, which is paused while its registers are read.
    pub fn vcpu(&self, domain: u16, index: u32, is_paravirtualized: bool) -> Option<Vcpu> {
        let is_halted = self.vcpu_info(domain, index).map(|info| info.blocked != 0);
        let all = self.registers(domain, index, is_paravirtualized)?;
        let address = |name| all.get(name).map(VirtAddr);
        // A PV guest masks its events in memory, so its RFLAGS do not tell whether it takes them.
        let flags = all.get("rflags").filter(|_| !is_paravirtualized);
        Some(Vcpu {
            index,
            cr0: all.get("cr0")?,
            cr3: all.get("cr3")?,
            cr4: all.get("cr4")?,
            idt_base: address("idtr_base"),
            syscall_entry: address("msr_lstar"),
            instruction_pointer: address("rip"),
            is_halted,
            interrupts_enabled: flags.map(|flags| flags & Vcpu::INTERRUPT_FLAG != 0),
            in_smm: None,
        })
    }

    /// All of those registers. The `msr_lstar` of a PV guest is its callback.
    pub fn registers(
        &self,
        domain: u16,
        index: u32,
        is_paravirtualized: bool,
    ) -> Option<RegisterSet> {
        // An XSM policy may allow the context and not the record.
        let record = if is_paravirtualized { None } else { self.cpu_record(domain, index) };
        record.or_else(|| self.context(domain, index, is_paravirtualized))
    }

    fn vcpu_info(&self, domain: u16, vcpu: u32) -> Option<VcpuInfo> {
        let body = |_: *mut ()| VcpuInfo { vcpu, ..VcpuInfo::default() };
        // SAFETY: the body is this command's, and it names no other memory.
        unsafe { self.domctl(GET_VCPU_INFO, domain, body) }.ok().map(|(info, ())| info)
    }

    fn context(&self, domain: u16, vcpu: u32, is_paravirtualized: bool) -> Option<RegisterSet> {
        let body = |into| ContextRequest { vcpu, into };
        // SAFETY: the body is this command's, and it names only the answer.
        let (_, context) = unsafe { self.domctl(GET_VCPU_CONTEXT, domain, body) }.ok()?;
        let [cr0, _, cr2, cr3, cr4, ..] = context.control;
        let Context { rip, rflags, rsp, .. } = context;
        let values = (CONTEXT_NAMES.split(' ').zip(context.general))
            .chain([
                ("rip", rip),
                ("rflags", rflags),
                ("rsp", rsp),
                ("cr0", cr0),
                ("cr2", cr2),
                ("cr3", cr3),
                ("cr4", cr4),
            ])
            .chain(is_paravirtualized.then_some(("msr_lstar", context.syscall_callback)));
        (context.flags & VCPU_ONLINE != 0).then(|| RegisterSet::new(vcpu, values))
    }

    /// Xen has no record of a vCPU that is offline.
    fn cpu_record(&self, domain: u16, vcpu: u32) -> Option<RegisterSet> {
        let size = size_of::<CpuRecord>() as u64;
        let body = |into| RecordRequest { kind: CPU_RECORD, vcpu, size, into };
        // SAFETY: the body is this command's, and it names only the answer, with its size.
        let (_, record) = unsafe { self.domctl(GET_HVM_RECORD, domain, body) }.ok()?;
        let members = RECORD_NAMES
            .iter()
            .flat_map(|&(size, names)| names.split_whitespace().map(move |name| (name, size)));
        let values = members.scan(&record.registers[..], |rest, (name, size)| {
            Some((
                name,
                rest.split_off(..size)?
                    .iter()
                    .rfold(0, |value, &byte| value << 8 | u64::from(byte)),
            ))
        });
        Some(RegisterSet::new(vcpu, values))
    }
}
