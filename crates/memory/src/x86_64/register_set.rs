//! Whichever registers a source gives, by name.

use super::{Context, Vcpu};

/// The names of [`Context::general`].
pub const GENERAL: [&str; 16] = [
    "rax", "rcx", "rdx", "rbx", "rsp", "rbp", "rsi", "rdi", "r8", "r9", "r10", "r11", "r12", "r13",
    "r14", "r15",
];

/// Some of the registers of one vCPU. They have names such as `rax`, `rip`, `rflags`, `cr3`, `dr7`,
/// `cs_sel`, `gs_base`, `idtr_base`, `idtr_limit`, `shadow_gs`, `msr_efer` and `msr_lstar`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RegisterSet {
    vcpu: u32,
    values: Vec<(&'static str, u64)>,
}

impl RegisterSet {
    #[doc(hidden)]
    pub fn new(vcpu: u32, values: impl IntoIterator<Item = (&'static str, u64)>) -> Self {
        Self { vcpu, values: values.into_iter().collect() }
    }

    /// The hypervisor's number for the vCPU.
    pub fn vcpu(&self) -> u32 {
        self.vcpu
    }

    /// One register, if the source gives it.
    pub fn get(&self, name: &str) -> Option<u64> {
        self.iter().find(|entry| entry.0 == name).map(|entry| entry.1)
    }

    /// Each name, with its value.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> {
        self.values.iter().copied()
    }
}

impl From<Vcpu> for RegisterSet {
    fn from(vcpu: Vcpu) -> Self {
        let known = [
            ("idtr_base", vcpu.idt_base),
            ("msr_lstar", vcpu.syscall_entry),
            ("rip", vcpu.instruction_pointer),
        ];
        let known = known.into_iter().filter_map(|(name, value)| Some((name, value?.0)));
        Self::new(
            vcpu.index,
            [("cr0", vcpu.cr0), ("cr3", vcpu.cr3), ("cr4", vcpu.cr4)].into_iter().chain(known),
        )
    }
}

impl Context {
    /// One of the registers that can be changed, by name.
    pub fn changeable(&mut self, name: &str) -> Option<&mut u64> {
        match name {
            "rip" => Some(&mut self.rip),
            "rflags" => Some(&mut self.rflags),
            _ => Some(&mut self.general[GENERAL.iter().position(|general| *general == name)?]),
        }
    }
}
