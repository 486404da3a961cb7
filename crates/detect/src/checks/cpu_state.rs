//! A processor whose protections are off, or whose ways into the kernel have been moved.

use std::time::{Duration, Instant};

use exoscope_linux::x86::Idt;
use exoscope_linux::{Kernel, Look, Missing, Phase, Unreadable};
use exoscope_memory::x86_64::Vcpu;
use exoscope_memory::{Source, VirtAddr};

use super::places::Places;
use super::{Check, Observation, Purpose, Setup};
use crate::{CheckName, Finding};

const CR0_WRITE_PROTECT: u64 = 1 << 16;
const CR4_PROTECTIONS: [(&str, u64); 2] = [("SMEP", 1 << 20), ("SMAP", 1 << 21)];
/// `CPU_ENTRY_AREA_RO_IDT`, through which every CPU reads the table.
const IDT_ALIAS: VirtAddr = VirtAddr(0xffff_fe00_0000_0000);
/// The first that a kernel has is in all its page tables.
const SYSCALL_ENTRIES: [&str; 5] = [
    "entry_SYSCALL_64",
    "entry_INT80_32",
    "system_call",
    "xen_entry_SYSCALL_64",
    "xen_syscall_target",
];
/// Another client may hold the monitor, and each try at it costs a sweep its time.
const AFTER_SILENCE: Duration = Duration::from_secs(15);
/// A `check` gets no later chance, and a busy QEMU can be slow to answer.
const TRIES_ONCE: usize = 12;

pub(super) struct CpuState {
    may_pause: bool,
    purpose: Purpose,
    vcpus: Vec<Vcpu>,
    silent_at: Option<Instant>,
    /// Why there are no registers, if the user may not expect that.
    limit: Option<&'static str>,
    /// What the registers last showed. While they cannot be read, that still stands.
    in_registers: Vec<Finding>,
    landmarks: Option<(Idt, VirtAddr)>,
}

impl CpuState {
    pub fn new(setup: &Setup) -> Self {
        Self {
            may_pause: setup.may_pause,
            purpose: setup.purpose,
            vcpus: Vec::new(),
            silent_at: None,
            limit: None,
            in_registers: Vec::new(),
            landmarks: None,
        }
    }
}

impl Check for CpuState {
    fn ask(&mut self, source: &Source, _: &Kernel) -> Result<(), Missing> {
        self.vcpus.clear();
        match &source.registers {
            None => {
                self.limit =
                    Some("this source gives no registers, so only the kernel's copies are checked")
            }
            Some(registers)
                if self.purpose != Purpose::Probe
                    && (self.may_pause || !registers.pauses())
                    && self.silent_at.is_none_or(|then| then.elapsed() >= AFTER_SILENCE) =>
            {
                let tries = if self.purpose == Purpose::Once { TRIES_ONCE } else { 1 };
                self.vcpus = (0..tries).find_map(|_| registers.vcpus()).unwrap_or_default();
                self.silent_at = self.vcpus.is_empty().then(Instant::now);
                self.limit = self.silent_at.map(|_| "the hypervisor does not give the registers now, so only the kernel's copies are checked");
            }
            _ => {}
        }
        Ok(())
    }

    fn run(&mut self, look: &Look<'_>) -> Result<Observation, Unreadable> {
        let (idt, entry) = match self.landmarks {
            Some(landmarks) => landmarks,
            None => *self.landmarks.insert((
                Idt::find(look.kernel)?,
                (SYSCALL_ENTRIES.iter().find_map(|name| look.kernel.symbols.address(name)))
                    .ok_or(Missing::Symbol(SYSCALL_ENTRIES[0]))?,
            )),
        };
        let judge =
            Judge { places: Places::new(look), idt, protections: look.supervisor_protections()? };
        let mut suspects = Vec::new();
        let is_plugging = look.is_plugging_cpus();
        if look.phase()? == Phase::Running && !is_plugging {
            if !self.vcpus.is_empty() {
                let own = self.vcpus.iter().filter(|vcpu| runs_this_kernel(look, vcpu, entry));
                self.in_registers = own.flat_map(|vcpu| judge.registers(vcpu)).collect();
            }
            suspects.extend(self.in_registers.iter().cloned());
            for copy in judge.copies()? {
                if suspects.iter().all(|suspect| suspect.id != copy.id) {
                    suspects.push(copy);
                }
            }
        }
        let is_delayed = is_plugging && self.purpose == Purpose::Once;
        Ok(Observation {
            suspects,
            is_delayed,
            gaps: Vec::from_iter(
                is_delayed.then(|| "the kernel says that it is starting or stopping a CPU".into()),
            ),
            limits: Vec::from_iter(self.limit.map(String::from)),
        })
    }
}

/// A vCPU may be in the firmware, or show the registers of a guest of the guest's.
fn runs_this_kernel(look: &Look<'_>, vcpu: &Vcpu, entry: VirtAddr) -> bool {
    let (mut ours, mut theirs) = ([0; 128], [0; 128]);
    vcpu.in_smm != Some(true)
        && (if look.kernel.word() == 8 { vcpu.page_tables() } else { vcpu.narrow_page_tables() })
            .is_some_and(|tables| look.space.read_other(tables, entry, &mut theirs).is_ok())
        && look.space.read(entry, &mut ours).is_ok()
        && ours == theirs
}

struct Judge<'l, 'a> {
    places: Places<'l, 'a>,
    idt: Idt,
    /// The bits of CR4 that the kernel has set for good.
    protections: u64,
}

impl Judge<'_, '_> {
    fn registers(&self, vcpu: &Vcpu) -> Vec<Finding> {
        let (look, cpu, mut suspects) = (self.places.look, vcpu.index, Vec::new());
        // A PV guest has no table of its own, and its control registers are Xen's.
        if let Some(base) = vcpu.idt_base {
            if vcpu.cr0 & CR0_WRITE_PROTECT == 0 {
                suspects.push(self.switched_off(cpu, "write protection", "CR0", vcpu.cr0));
            }
            suspects.extend(self.missing_protections(cpu, "CR4", vcpu.cr4));
            if base != IDT_ALIAS && !self.shows_idt(base) {
                suspects.push(self.moved(cpu, "interrupt table", "IDTR", base, "idt_table"));
            }
        }
        let is_right =
            |entry| SYSCALL_ENTRIES.iter().any(|name| look.kernel.symbols.is_at(name, entry));
        // From Linux 4.14 to 4.19, each CPU enters through its own mapping of a trampoline.
        let is_copy = |entry| {
            let trampoline = look.kernel.symbols.address("entry_SYSCALL_64_trampoline");
            trampoline.is_some_and(|own| look.space.translate(own) == look.space.translate(entry))
        };
        if let Some(entry) = vcpu
            .syscall_entry
            .filter(|&entry| look.kernel.word() == 8 && !is_right(entry) && !is_copy(entry))
        {
            suspects.push(self.moved(cpu, "system-call entry", "LSTAR", entry, SYSCALL_ENTRIES[0]));
        }
        suspects
    }

    /// What memory shows, where registers do not.
    fn copies(&self) -> Result<Vec<Finding>, Unreadable> {
        let (look, mut suspects) = (self.places.look, Vec::new());
        for cpu in look.cpus()? {
            let Some((shadow, address)) = look.cr4_shadow(cpu)? else { break };
            let missing = self.missing_protections(cpu.number, "the kernel's copy of CR4", shadow);
            suspects.extend(missing.map(|finding| finding.address("address", address)));
        }
        if let Ok(frame) = look.space.translate(IDT_ALIAS)
            && look.kernel.word() == 8
            && !self.shows_idt(IDT_ALIAS)
        {
            let summary = "the CPUs' view of the interrupt table is mapped to another page".into();
            let evidence = format!(
                "{IDT_ALIAS} leads to physical address {frame}, where idt_table does not lie"
            );
            suspects.push(
                Finding::new(look.kernel, CheckName::CpuState, "alias", summary, evidence)
                    .address("address", IDT_ALIAS),
            );
        }
        Ok(suspects)
    }

    fn shows_idt(&self, at: VirtAddr) -> bool {
        let space = &self.places.look.space;
        space.translate(at) == space.translate(self.idt.address)
    }

    fn missing_protections(
        &self,
        cpu: u32,
        register: &'static str,
        value: u64,
    ) -> impl Iterator<Item = Finding> {
        let missing = CR4_PROTECTIONS
            .into_iter()
            .filter(move |&(_, bit)| self.protections & bit & !value != 0);
        missing.map(move |(name, _)| self.switched_off(cpu, name, register, value))
    }

    fn switched_off(
        &self,
        cpu: u32,
        what: &'static str,
        register: &'static str,
        value: u64,
    ) -> Finding {
        let summary = format!("{what} is switched off on CPU {cpu}");
        self.finding(
            cpu,
            what,
            register,
            value,
            summary,
            format!("{register} holds {value:#x}, but the kernel keeps that bit set"),
        )
    }

    fn moved(
        &self,
        cpu: u32,
        what: &'static str,
        register: &'static str,
        target: VirtAddr,
        expected: &'static str,
    ) -> Finding {
        let name = self.places.name(target);
        let summary = format!("the {what} of CPU {cpu} is moved to {name}");
        let evidence = format!("{register} holds {target} ({name}); it should lead to {expected}");
        self.finding(cpu, what, register, target.0, summary, evidence)
            .text("target_name", name.as_str())
            .text("expected", expected)
    }

    fn finding(
        &self,
        cpu: u32,
        what: &'static str,
        register: &'static str,
        value: u64,
        summary: String,
        evidence: String,
    ) -> Finding {
        Finding::new(
            self.places.look.kernel,
            CheckName::CpuState,
            format!("{cpu} {what}"),
            summary,
            evidence,
        )
        .number("cpu", cpu)
        .text("what", what)
        .text("register", register)
        .address("value", VirtAddr(value))
    }
}
