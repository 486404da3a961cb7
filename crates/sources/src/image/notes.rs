//! The notes of a dump, as ELF has them.

use exoscope_memory::x86_64::Vcpu;
use exoscope_memory::{PhysAddr, VirtAddr};
use object::LittleEndian as LE;
use object::elf::{FileHeader64, NT_AUXV, NoteType};
use object::read::elf::NoteIterator;
use serde_json::{Value, json};

use super::damaged;
use crate::OpenError;

/// The notes take about a kilobyte for each vCPU.
pub(super) const MAX_NOTE_BYTES: u64 = 16 << 20;

/// The name and the type of the note that holds a [`Context`], as JSON.
pub(super) const OWN: &[u8] = b"EXOSCOPE";
pub(super) const CONTEXT: NoteType = NoteType(0x4558_0001);

/// The name of a note that holds a `QEMUCPUState`.
const QEMU: &[u8] = b"QEMU";

/// Its words: a header, 18 registers, ten segments that each end in their base, and `cr[5]`.
const RIP: usize = 17;
const RFLAGS: usize = 18;
const IDT_BASE: usize = 48;
const CR0: usize = 49;

#[derive(Default)]
pub(super) struct Notes {
    pub context: Context,
    /// VMCOREINFO.
    pub kernel_note: Option<String>,
    pub is_of_a_process: bool,
}

impl Notes {
    pub fn parse(bytes: &[u8]) -> Result<Self, OpenError> {
        let mut notes = Self::default();
        // Nothing depends on the notes of other tools, so one that is damaged only ends the list.
        for note in NoteIterator::<FileHeader64<LE>>::new(LE, 4, bytes)
            .into_iter()
            .flatten()
            .map_while(Result::ok)
        {
            let vcpus = &mut notes.context.vcpus;
            match (note.name(), note.n_type(LE)) {
                (QEMU, _) => vcpus.extend(from_qemu(vcpus.len() as u32, note.desc())),
                (b"VMCOREINFO", _) => notes.take_kernel_note(note.desc()),
                (b"CORE", NT_AUXV) => notes.is_of_a_process = true,
                (OWN, CONTEXT) => {
                    notes.context =
                        Context::decode(note.desc()).ok_or_else(|| damaged("exoscope's note"))?;
                }
                _ => {}
            }
        }
        Ok(notes)
    }

    pub fn take_kernel_note(&mut self, text: &[u8]) {
        if !text.is_empty() {
            self.kernel_note = Some(String::from_utf8_lossy(text).into());
        }
    }
}

fn from_qemu(index: u32, note: &[u8]) -> Option<Vcpu> {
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

/// What a dump holds besides memory.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Context {
    /// The vCPUs, as they were before the copy.
    pub vcpus: Vec<Vcpu>,
    /// Whether the guest was paravirtualized.
    pub is_paravirtualized: bool,
    /// The kernel's own top-level table, if the guest ran on. The tables that a vCPU was using may
    /// then have been freed before they were copied.
    pub page_table: Option<PhysAddr>,
    /// Whether it is the copy of an image that lacks some RAM on purpose.
    pub is_selective: bool,
}

impl Context {
    /// The vCPUs, with tables that the dump is sure to hold.
    pub(super) fn lasting_vcpus(&self) -> Vec<Vcpu> {
        let lasting =
            |&vcpu: &Vcpu| Vcpu { cr3: self.page_table.map_or(vcpu.cr3, |at| at.0), ..vcpu };
        self.vcpus.iter().map(lasting).collect()
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let hex = |word: u64| format!("{word:#x}");
        let address = |at: Option<VirtAddr>| at.map(|at| hex(at.0));
        let vcpu = |vcpu: &Vcpu| {
            json!({
                "index": vcpu.index,
                "cr0": hex(vcpu.cr0),
                "cr3": hex(vcpu.cr3),
                "cr4": hex(vcpu.cr4),
                "idt_base": address(vcpu.idt_base),
                "syscall_entry": address(vcpu.syscall_entry),
                "rip": address(vcpu.instruction_pointer),
                "halted": vcpu.is_halted,
                "interrupts_enabled": vcpu.interrupts_enabled,
                "smm": vcpu.in_smm,
            })
        };
        let note = json!({
            "paravirtualized": self.is_paravirtualized,
            "page_table": self.page_table.map(|at| hex(at.0)),
            "selective": self.is_selective,
            "vcpus": Vec::from_iter(self.vcpus.iter().map(vcpu)),
        });
        note.to_string().into_bytes()
    }

    fn decode(note: &[u8]) -> Option<Self> {
        let word =
            |value: &Value| u64::from_str_radix(value.as_str()?.strip_prefix("0x")?, 16).ok();
        let vcpu = |vcpu: &Value| {
            Some(Vcpu {
                index: vcpu["index"].as_u64()?.try_into().ok()?,
                cr0: word(&vcpu["cr0"])?,
                cr3: word(&vcpu["cr3"])?,
                cr4: word(&vcpu["cr4"])?,
                idt_base: word(&vcpu["idt_base"]).map(VirtAddr),
                syscall_entry: word(&vcpu["syscall_entry"]).map(VirtAddr),
                instruction_pointer: word(&vcpu["rip"]).map(VirtAddr),
                is_halted: vcpu["halted"].as_bool(),
                interrupts_enabled: vcpu["interrupts_enabled"].as_bool(),
                in_smm: vcpu["smm"].as_bool(),
            })
        };
        let note: Value = serde_json::from_slice(note).ok()?;
        Some(Self {
            vcpus: note["vcpus"].as_array()?.iter().map(vcpu).collect::<Option<_>>()?,
            is_paravirtualized: note["paravirtualized"].as_bool()?,
            page_table: word(&note["page_table"]).map(PhysAddr),
            is_selective: note["selective"] == true,
        })
    }
}
