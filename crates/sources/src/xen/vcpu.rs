//! The control calls about one vCPU. The structures are the same in each known release.
#![allow(unsafe_code)]

use std::mem::offset_of;
use std::time::Duration;

use exoscope_memory::x86_64::Vcpu;
use exoscope_memory::{CpuTime, VirtAddr};

use super::control::Control;

const GET_VCPU_CONTEXT: u32 = 13;
const GET_VCPU_INFO: u32 = 14;
const GET_HVM_RECORD: u32 = 55;
const CPU_RECORD: u32 = 2;
const VCPU_ONLINE: u64 = 1 << 5;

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
    segments_and_tables: [u8; 4328],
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
    fpu_and_general: [u8; 640],
    rip: u64,
    rflags: u64,
    cr0: u64,
    cr2: u64,
    cr3: u64,
    cr4: u64,
    debug_and_segments: [u8; 184],
    idtr_base: u64,
    rights_and_sysenter: [u8; 80],
    lstar: u64,
    rest: [u64; 8],
}

const _: () = {
    assert!(offset_of!(VcpuInfo, blocked) == 5 && offset_of!(VcpuInfo, cpu_time) == 8);
    assert!(offset_of!(Context, rip) == 648 && offset_of!(Context, control) == 4984);
    assert!(offset_of!(Context, syscall_callback) == 5128 && size_of::<Context>() == 5168);
    assert!(offset_of!(CpuRecord, idtr_base) == 872 && offset_of!(CpuRecord, lstar) == 960);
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
        // An XSM policy may allow the context and not the record.
        let record = if is_paravirtualized { None } else { self.cpu_record(domain, index) };
        let registers = record.or_else(|| self.context(domain, index, is_paravirtualized))?;
        Some(Vcpu { index, is_halted, ..registers })
    }

    fn vcpu_info(&self, domain: u16, vcpu: u32) -> Option<VcpuInfo> {
        let body = |_: *mut ()| VcpuInfo { vcpu, ..VcpuInfo::default() };
        // SAFETY: the body is this command's, and it names no other memory.
        unsafe { self.domctl(GET_VCPU_INFO, domain, body) }.ok().map(|(info, ())| info)
    }

    /// A PV guest masks its events in memory, so its RFLAGS do not tell whether it takes them.
    fn context(&self, domain: u16, vcpu: u32, is_paravirtualized: bool) -> Option<Vcpu> {
        let body = |into| ContextRequest { vcpu, into };
        // SAFETY: the body is this command's, and it names only the answer.
        let (_, context) = unsafe { self.domctl(GET_VCPU_CONTEXT, domain, body) }.ok()?;
        let [cr0, _, _, cr3, cr4, ..] = context.control;
        (context.flags & VCPU_ONLINE != 0).then_some(Vcpu {
            cr0,
            cr3,
            cr4,
            instruction_pointer: Some(VirtAddr(context.rip)),
            syscall_entry: is_paravirtualized.then_some(VirtAddr(context.syscall_callback)),
            ..Vcpu::default()
        })
    }

    /// Xen has no record of a vCPU that is offline.
    fn cpu_record(&self, domain: u16, vcpu: u32) -> Option<Vcpu> {
        let size = size_of::<CpuRecord>() as u64;
        let body = |into| RecordRequest { kind: CPU_RECORD, vcpu, size, into };
        // SAFETY: the body is this command's, and it names only the answer, with its size.
        let (_, record) = unsafe { self.domctl(GET_HVM_RECORD, domain, body) }.ok()?;
        Some(Vcpu {
            cr0: record.cr0,
            cr3: record.cr3,
            cr4: record.cr4,
            idt_base: Some(VirtAddr(record.idtr_base)),
            syscall_entry: Some(VirtAddr(record.lstar)),
            instruction_pointer: Some(VirtAddr(record.rip)),
            interrupts_enabled: Some(record.rflags & Vcpu::INTERRUPT_FLAG != 0),
            ..Vcpu::default()
        })
    }
}
