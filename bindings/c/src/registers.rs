//! The registers of x86 vCPUs.

use std::ffi::c_ulong;

use exoscope::RegisterSet;
use exoscope::internal::bare::Context;

use crate::failure::{Failure, Outcome, Status};
use crate::handles::Handle;
use crate::instance::Instance;
use crate::pointers::{In, Out};

/// The members of `x86_registers_t`.
#[rustfmt::skip]
const MEMBERS: [&str; 71] = [
    "rax", "rcx", "rdx", "rbx", "rsp", "rbp", "rsi", "rdi", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15",
    "rflags", "dr6", "dr7", "rip", "cr0", "cr2", "cr3", "cr4", "sysenter_cs", "sysenter_esp", "sysenter_eip",
    "msr_efer", "msr_star", "msr_lstar", "msr_pat", "msr_cstar",
    "fs_base", "fs_limit", "fs_sel", "fs_arbytes", "gs_base", "gs_limit", "gs_sel", "gs_arbytes",
    "cs_base", "cs_limit", "cs_sel", "cs_arbytes", "ss_base", "ss_limit", "ss_sel", "ss_arbytes",
    "ds_base", "ds_limit", "ds_sel", "ds_arbytes", "es_base", "es_limit", "es_sel", "es_arbytes",
    "tr_base", "tr_limit", "tr_sel", "tr_arbytes", "ldtr_base", "ldtr_limit", "ldtr_sel", "ldtr_arbytes",
    "shadow_gs", "idtr_base", "idtr_limit", "gdtr_base", "gdtr_limit", "npt_base", "vmtrace_pos",
];

/// The values of `reg_t`: each first number, with the names that follow from it.
const NUMBERED: [(u64, &str); 4] = [
    (
        0,
        "rax rbx rcx rdx rbp rsi rdi rsp rip rflags r8 r9 r10 r11 r12 r13 r14 r15 cr0 cr2 cr3 cr4 xcr0 \
        dr0 dr1 dr2 dr3 dr6 dr7 cs_sel ds_sel es_sel fs_sel gs_sel ss_sel tr_sel ldtr_sel \
        cs_limit ds_limit es_limit fs_limit gs_limit ss_limit tr_limit ldtr_limit idtr_limit gdtr_limit \
        cs_base ds_base es_base fs_base gs_base ss_base tr_base ldtr_base idtr_base gdtr_base \
        cs_arbytes ds_arbytes es_arbytes fs_arbytes gs_arbytes ss_arbytes tr_arbytes ldtr_arbytes \
        sysenter_cs sysenter_esp sysenter_eip shadow_gs tsc \
        msr_flags msr_lstar msr_cstar msr_syscall_mask msr_efer msr_tsc_aux",
    ),
    (119, "msr_star shadow_gs"),
    (143, "tsc"),
    (148, "sysenter_cs sysenter_esp sysenter_eip"),
];

/// `x86_registers_t`. What the source does not give is zero.
pub type Block = [u64; MEMBERS.len()];

pub fn block_of(set: &RegisterSet) -> Block {
    MEMBERS.map(|name| set.get(name).unwrap_or(0))
}

fn name_of(number: u64) -> Outcome<&'static str> {
    let name = |&(first, names): &(u64, &'static str)| {
        names.split(' ').nth(number.checked_sub(first)? as usize)
    };
    NUMBERED
        .iter()
        .find_map(name)
        .ok_or_else(|| Failure::quiet(format!("register {number} is not supported")))
}

fn index_of(vcpu: c_ulong) -> Outcome<u32> {
    vcpu.try_into().map_err(|_| no_vcpu(vcpu))
}

fn no_vcpu(vcpu: impl std::fmt::Display) -> Failure {
    Failure::quiet(format!("the guest has no vCPU {vcpu} that is online"))
}

impl Instance {
    /// What its control and its source give, in that order. Neither has all.
    fn register_sets(&mut self, vcpu: u32) -> impl Iterator<Item = Outcome<RegisterSet>> {
        let controlled = self.control.as_mut().and_then(|control| control.registers(vcpu).ok()?);
        let from_source = std::iter::once_with(move || {
            self.guest
                .registers()?
                .into_iter()
                .find(|set| set.vcpu() == vcpu)
                .ok_or_else(|| no_vcpu(vcpu))
        });
        controlled.map(Ok).into_iter().chain(from_source)
    }

    fn register(&mut self, vcpu: u32, name: &str) -> Outcome<u64> {
        let value =
            self.register_sets(vcpu).find_map(|set| set.map(|set| set.get(name)).transpose());
        value.unwrap_or_else(|| {
            Err(Failure::quiet(format!("the guest's source does not give {name}")))
        })
    }

    fn block(&mut self, vcpu: u32) -> Outcome<Block> {
        let mut sets = self.register_sets(vcpu);
        let (first, second) =
            (sets.next().expect("the source answers or fails")?, sets.next().and_then(Result::ok));
        Ok(MEMBERS.map(|name| first.get(name).or_else(|| second.as_ref()?.get(name)).unwrap_or(0)))
    }

    fn change(&mut self, vcpu: u32, values: &[(&str, u64)]) -> Outcome {
        self.ensure_may_write()?;
        if let Some((name, _)) =
            values.iter().find(|(name, _)| Context::default().changeable(name).is_none())
        {
            return Err(Failure::loud(format!(
                "{name} cannot be changed; the general registers, rip and rflags can"
            )));
        }
        let change = |context: &mut Context| {
            values.iter().for_each(|&(name, value)| {
                context.changeable(name).into_iter().for_each(|register| *register = value)
            });
        };
        Ok(self.control()?.change(vcpu, &change)?)
    }

    /// Gives a vCPU whatever differs between two blocks.
    pub fn change_from(&mut self, vcpu: u32, old: &Block, new: &Block) -> Outcome {
        let changed = (0..MEMBERS.len()).filter(|&index| old[index] != new[index]);
        self.change(vcpu, &Vec::from_iter(changed.map(|index| (MEMBERS[index], new[index]))))
    }
}

#[unsafe(no_mangle)]
extern "C" fn vmi_get_vcpureg(
    vmi: Handle,
    value: Out<u64>,
    register: u64,
    vcpu: c_ulong,
) -> Status {
    vmi.status(|instance| value.put(instance.register(index_of(vcpu)?, name_of(register)?)?))
}

#[unsafe(no_mangle)]
extern "C" fn vmi_get_vcpuregs(vmi: Handle, block: Out<Block>, vcpu: c_ulong) -> Status {
    vmi.status(|instance| block.put(instance.block(index_of(vcpu)?)?))
}

#[unsafe(no_mangle)]
extern "C" fn vmi_set_vcpureg(vmi: Handle, value: u64, register: u64, vcpu: c_ulong) -> Status {
    vmi.status(|instance| instance.change(index_of(vcpu)?, &[(name_of(register)?, value)]))
}

#[unsafe(no_mangle)]
extern "C" fn vmi_set_vcpuregs(vmi: Handle, block: In<Block>, vcpu: c_ulong) -> Status {
    vmi.status(|instance| {
        let (vcpu, new) = (index_of(vcpu)?, block.get()?);
        let mut old = instance.block(vcpu)?;
        // One that the program never got, as from an event's own block, is no change.
        for (index, name) in MEMBERS.iter().enumerate().filter(|(index, _)| new[*index] == 0) {
            if Context::default().changeable(name).is_none() {
                old[index] = 0;
            }
        }
        instance.change_from(vcpu, &old, &new)
    })
}
