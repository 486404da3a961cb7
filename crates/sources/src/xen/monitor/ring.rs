//! The page through which Xen sends events and takes answers, as in its public `vm_event.h`.
#![allow(unsafe_code)]

use std::mem::offset_of;
use std::sync::atomic::{AtomicU32, Ordering, fence};

use exoscope_memory::x86_64::{Context, GENERAL, RegisterSet};
use exoscope_memory::{PAGE_SIZE, PhysAddr, VirtAddr};

use super::View;
use super::frame::Frame;

pub(super) const VERSION: u32 = 7;
pub(super) const SLOTS: u32 = 8;
const HEADER: usize = 64;
const REQUESTS: usize = 0;
const ANSWERS: usize = 2;

const PAUSED: u32 = 1 << 0;
const EMULATE: u32 = 1 << 2;
const NO_WRITE: u32 = 1 << 3;
const TOGGLE_STEP: u32 = 1 << 4;
const READ_DATA: u32 = 1 << 5;
const SWITCH_VIEW: u32 = 1 << 7;
const SET_REGISTERS: u32 = 1 << 8;
const INSTRUCTION: u32 = 1 << 9;
const FAST_STEP: u32 = 1 << 11;

/// The most bytes that one instruction reads as one operand.
pub const MAX_READ: usize = 64;

/// `struct vm_event_st`: a vCPU that waits for an answer.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Request {
    version: u32,
    flags: u32,
    reason: u32,
    vcpu: u32,
    view: u64,
    detail: [u64; 4],
    registers: Registers,
}

/// `struct vm_event_regs_x86`. An answer may put bytes for the emulator in its place.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Registers {
    general: [u64; 16],
    rflags: u64,
    dr6: u64,
    dr7: u64,
    rip: u64,
    cr0_and_cr2: [u64; 2],
    cr3: u64,
    cr4: u64,
    model_specific_and_bases: [u64; 11],
    fs_base: u64,
    gs_base: u64,
    /// CS and SS come first. Each has its attributes above 20 bits of its limit.
    segments: [u32; 6],
    other_gs_base: u64,
    selectors: [u16; 8],
}

const _: () = assert!(size_of::<Request>() == 400 && offset_of!(Request, registers.fs_base) == 336);

/// Why a vCPU has stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// It is at a breakpoint instruction of this length.
    Breakpoint(PhysAddr, u8),
    /// It has made a single step.
    Step,
    /// A frame's rights forbid what it is about to do.
    Access(Violation),
    /// Xen's emulator does not know its instruction.
    Unemulated,
}

/// What a vCPU is about to do to a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Violation {
    /// The first byte in that frame.
    pub at: PhysAddr,
    /// The address that it used, unless it is walking its page tables.
    pub through: Option<VirtAddr>,
    /// Whether it reads.
    pub reads: bool,
    /// Whether it writes.
    pub writes: bool,
    /// Whether it fetches an instruction.
    pub executes: bool,
}

/// What a vCPU is to do before it runs on.
#[derive(Clone, Copy, Default)]
pub struct Answer<'a> {
    /// What becomes of its instruction.
    pub action: Action<'a>,
    /// Whether single steps begin, or end.
    pub toggles_steps: bool,
    /// The view in which it goes on.
    pub view: Option<View>,
}

/// What becomes of the instruction at which a vCPU has stopped.
#[derive(Clone, Copy, Default)]
pub enum Action<'a> {
    /// The processor runs it.
    #[default]
    Run,
    /// The processor runs it, and then Xen switches to this view.
    RunThenEnter(View),
    /// It is done: these are the registers after it.
    Done(&'a Context),
    /// Xen emulates it, whatever the rights of frames.
    Emulate,
    /// Xen emulates these bytes in its place.
    EmulateAs(&'a [u8; 16]),
    /// Xen emulates it, and gives it these bytes when it reads.
    EmulateReading(&'a [u8; MAX_READ]),
    /// Xen emulates it, and drops what it writes.
    EmulateWithoutWrites,
}

impl Request {
    /// The vCPU's index.
    pub fn vcpu(&self) -> u32 {
        self.vcpu
    }

    /// The instruction that it runs next.
    pub fn rip(&self) -> u64 {
        self.registers.rip
    }

    /// Why it has stopped.
    pub fn cause(&self) -> Cause {
        let [frame, offset, third, fourth] = self.detail;
        let start = PhysAddr(frame.wrapping_mul(PAGE_SIZE));
        match self.reason {
            6 => Cause::Breakpoint(start + self.rip() % PAGE_SIZE, third as u8),
            7 => Cause::Step,
            1 => Cause::Access(Violation {
                at: start + offset,
                through: (fourth & 0b1_1000 == 0b1_1000).then_some(VirtAddr(third)),
                reads: fourth & 0b001 != 0,
                writes: fourth & 0b010 != 0,
                executes: fourth & 0b100 != 0,
            }),
            // Nothing else is subscribed to.
            _ => Cause::Unemulated,
        }
    }

    /// Its registers.
    pub fn context(&self) -> Context {
        let registers = &self.registers;
        let [code, stack, ..] = registers.segments.map(|segment| segment >> 20);
        Context {
            general: registers.general,
            rip: registers.rip,
            rflags: registers.rflags,
            cr3: registers.cr3,
            cr4: registers.cr4,
            fs_base: registers.fs_base,
            gs_base: registers.gs_base,
            other_gs_base: registers.other_gs_base,
            is_user: stack >> 5 & 3 == 3,
            is_64_bit: code >> 9 & 1 != 0,
            has_watchpoints: registers.dr7 & 0xff != 0,
        }
    }

    /// The same, by name and with more. `changed` takes the place of those that can be changed.
    pub fn register_set(&self, changed: Option<&Context>) -> RegisterSet {
        const MODEL_SPECIFIC: [&str; 7] = [
            "sysenter_cs",
            "sysenter_esp",
            "sysenter_eip",
            "msr_efer",
            "msr_star",
            "msr_lstar",
            "gdtr_base",
        ];
        const SELECTORS: [&str; 7] =
            ["gdtr_limit", "cs_sel", "ss_sel", "ds_sel", "es_sel", "fs_sel", "gs_sel"];
        const ATTRIBUTES: [&str; 6] =
            ["cs_arbytes", "ss_arbytes", "ds_arbytes", "es_arbytes", "fs_arbytes", "gs_arbytes"];
        let (all, own) = (&self.registers, changed.copied().unwrap_or_else(|| self.context()));
        let [cr0, cr2] = all.cr0_and_cr2;
        let single = [
            ("rip", own.rip),
            ("rflags", own.rflags),
            ("dr6", all.dr6),
            ("dr7", all.dr7),
            ("cr0", cr0),
            ("cr2", cr2),
            ("cr3", all.cr3),
            ("cr4", all.cr4),
            ("fs_base", all.fs_base),
            ("gs_base", all.gs_base),
            ("shadow_gs", all.other_gs_base),
        ];
        let values = (GENERAL.into_iter().zip(own.general).chain(single))
            .chain(MODEL_SPECIFIC.into_iter().zip(all.model_specific_and_bases))
            .chain(SELECTORS.into_iter().zip(all.selectors.map(u64::from)))
            .chain(
                ATTRIBUTES.into_iter().zip(all.segments.map(|segment| u64::from(segment >> 20))),
            );
        RegisterSet::new(self.vcpu, values)
    }

    /// A request that is good for nothing but letting a vCPU run on.
    pub(super) fn of_vcpu(vcpu: u32) -> Self {
        Self { vcpu, ..Self::default() }
    }
}

/// Our end of the ring. The guest cannot reach its page.
pub(super) struct Ring(pub Frame);

impl Ring {
    fn counter(&self, index: usize) -> &AtomicU32 {
        // SAFETY: the page starts with four counters, and stays mapped.
        unsafe { self.0.start.cast().add(index).as_ref() }
    }

    fn slot(&self, number: u32) -> *mut Request {
        // SAFETY: all the slots lie in the page.
        unsafe { self.0.start.add(HEADER).cast().add((number % SLOTS) as usize).as_ptr() }
    }

    /// Empties it, before Xen takes it.
    pub fn reset(&self) {
        (0..4).for_each(|index| self.counter(index).store(0, Ordering::SeqCst));
    }

    pub fn pending(&self) -> usize {
        let [requests, answers] =
            [REQUESTS, ANSWERS].map(|index| self.counter(index).load(Ordering::Acquire));
        requests.wrapping_sub(answers) as usize
    }

    /// The oldest request. Each is answered before the next is read, and Xen signals every one.
    #[inline]
    pub fn peek(&self, into: &mut Request) -> bool {
        let next = self.counter(ANSWERS).load(Ordering::Relaxed);
        let has_one = self.counter(REQUESTS).load(Ordering::Acquire) != next;
        if has_one {
            // SAFETY: Xen has finished with the slot, and any bytes are a request.
            *into = unsafe { self.slot(next).read() };
        }
        has_one
    }

    #[inline]
    pub fn answer(&self, request: &Request, answer: Answer<'_>) {
        let next = self.counter(ANSWERS).load(Ordering::Relaxed);
        // SAFETY: the slot is ours until the counter moves.
        let slot = unsafe { &mut *self.slot(next) };
        let data = (&raw mut slot.registers).cast::<u8>();
        let flags = match answer.action {
            Action::Run => 0,
            Action::RunThenEnter(view) => {
                slot.detail[0] = view as u64;
                FAST_STEP
            }
            Action::Done(context) => {
                slot.registers.general = context.general;
                (slot.registers.rip, slot.registers.rflags) = (context.rip, context.rflags);
                SET_REGISTERS
            }
            Action::Emulate => EMULATE,
            Action::EmulateAs(bytes) => {
                // SAFETY: the bytes are fewer than the registers'.
                unsafe { data.cast::<[u8; 16]>().write(*bytes) };
                EMULATE | INSTRUCTION
            }
            Action::EmulateReading(bytes) => {
                // SAFETY: as above. Their count comes first.
                unsafe {
                    data.cast::<u32>().write(MAX_READ as u32);
                    data.add(size_of::<u32>()).cast::<[u8; MAX_READ]>().write(*bytes);
                }
                EMULATE | READ_DATA
            }
            Action::EmulateWithoutWrites => EMULATE | NO_WRITE,
        };
        let step = if answer.toggles_steps { TOGGLE_STEP } else { 0 };
        slot.flags = PAUSED | flags | step | answer.view.map_or(0, |_| SWITCH_VIEW);
        slot.view = answer.view.map_or(0, |view| view as u64);
        (slot.version, slot.vcpu) = (VERSION, request.vcpu);
        fence(Ordering::Release);
        self.counter(ANSWERS).store(next.wrapping_add(1), Ordering::Release);
    }
}
