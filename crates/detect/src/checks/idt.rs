//! An interrupt whose gate is not the one that Linux sets up for its vector.

use exoscope_linux::x86::{Gate, Idt};
use exoscope_linux::{Look, Missing, Unreadable};

use super::places::Places;
use super::{Check, Observation};
use crate::{CheckName, Finding};

const KERNEL_CODE_SEGMENT: u16 = 0x10;
const NARROW_CODE_SEGMENT: u16 = 0x60;
/// With 32 bits, a double fault switches to the task of this selector.
const DOUBLE_FAULT: (u8, u16) = (8, 0xf8);
const FIRST_EXTERNAL: u8 = 0x20;
/// `int3`, `into` and the 32-bit system call.
const OPEN_TO_USERS: [u8; 3] = [3, 4, 0x80];
const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
const PUSH_BYTE: u8 = 0x6a;
/// A stub pushes its vector within this many bytes.
const STUB_LEN: usize = 8;

/// The entry points that Linux has used for a vector since 5.8.
fn entry_points(vector: u8) -> &'static [&'static str] {
    match vector {
        0 => &["asm_exc_divide_error"],
        1 => &["asm_exc_debug"],
        2 => &["asm_exc_nmi"],
        3 => &["asm_exc_int3"],
        4 => &["asm_exc_overflow"],
        5 => &["asm_exc_bounds"],
        6 => &["asm_exc_invalid_op"],
        7 => &["asm_exc_device_not_available"],
        8 => &["asm_exc_double_fault"],
        9 => &["asm_exc_coproc_segment_overrun"],
        10 => &["asm_exc_invalid_tss"],
        11 => &["asm_exc_segment_not_present"],
        12 => &["asm_exc_stack_segment"],
        13 => &["asm_exc_general_protection"],
        14 => &["asm_exc_page_fault"],
        15 => &["asm_exc_spurious_interrupt_bug"],
        16 => &["asm_exc_coprocessor_error"],
        17 => &["asm_exc_alignment_check"],
        18 => &["asm_exc_machine_check"],
        19 => &["asm_exc_simd_coprocessor_error"],
        20 => &["asm_exc_virtualization_exception"],
        21 => &["asm_exc_control_protection"],
        29 => &["asm_exc_vmm_communication"],
        0x20 => &["asm_sysvec_irq_move_cleanup"],
        0x80 => &[
            "asm_int80_emulation",
            "entry_INT80_compat",
            "entry_INT80_32",
            "ia32_syscall",
            "system_call",
        ],
        0xec => &["asm_sysvec_apic_timer_interrupt"],
        0xf6 => &["asm_sysvec_irq_work"],
        0xf7 => &["asm_sysvec_x86_platform_ipi"],
        0xf8 => &["asm_sysvec_reboot"],
        0xfb => &["asm_sysvec_call_function_single"],
        0xfc => &["asm_sysvec_call_function"],
        0xfd => &["asm_sysvec_reschedule_ipi"],
        0xfe => &["asm_sysvec_error_interrupt"],
        0xff => &["asm_sysvec_spurious_apic_interrupt"],
        _ => &[],
    }
}

/// Exceptions that only some configurations handle. The others keep their early handler.
fn is_optional(vector: u8) -> bool {
    vector == 18 || (20..FIRST_EXTERNAL).contains(&vector)
}

#[derive(Default)]
pub(super) struct IdtGates {
    idt: Option<Idt>,
    /// The gates that were right last time, and need no second judgement.
    accepted: Vec<Option<Gate>>,
}

impl Check for IdtGates {
    fn run(&mut self, look: &Look<'_>) -> Result<Observation, Unreadable> {
        let idt = match self.idt {
            Some(idt) => idt,
            None => Idt::find(look.kernel)?,
        };
        let gates = idt.gates(look)?;
        // With FRED, the processor takes events without an IDT, and Linux never fills it in.
        if self.idt.is_none()
            && !gates[FIRST_EXTERNAL.into()..].iter().any(|gate| gate.present)
            && look.kernel.symbols.address("asm_fred_entrypoint_user").is_some()
        {
            return Err(Missing::Mechanism("its IDT").into());
        }
        self.idt = Some(idt);
        self.accepted.resize(gates.len(), None);
        let (mut observation, places) = (Observation::default(), Places::new(look));
        for ((vector, gate), accepted) in (0..=u8::MAX).zip(gates).zip(&mut self.accepted) {
            match (*accepted != Some(gate)).then(|| fault(&places, vector, gate)).flatten() {
                Some(fault) => {
                    observation.suspects.push(tampered(&places, idt, vector, gate, &fault))
                }
                None => *accepted = Some(gate),
            }
        }
        Ok(observation)
    }
}

fn fault(places: &Places<'_, '_>, vector: u8, gate: Gate) -> Option<String> {
    if !gate.present {
        let is_needed = vector < FIRST_EXTERNAL || places.look.kernel.has_interrupt_gates;
        is_needed.then(|| "is switched off".into())
    } else if gate.switches_task {
        (places.look.kernel.word() == 8 || (vector, gate.selector) != DOUBLE_FAULT)
            .then(|| format!("switches to the task {:#x}", gate.selector))
    } else if !has_right_handler(places.look, vector, gate) {
        Some(format!("is redirected to {}", places.name(gate.handler)))
    } else if gate.selector
        != if places.look.kernel.word() == 8 { KERNEL_CODE_SEGMENT } else { NARROW_CODE_SEGMENT }
    {
        Some(format!("runs in the code segment {:#x}", gate.selector))
    } else if gate.open_to_users && !OPEN_TO_USERS.contains(&vector) {
        Some("is open to user programs".into())
    } else {
        None
    }
}

fn has_right_handler(look: &Look<'_>, vector: u8, gate: Gate) -> bool {
    let symbols = &look.kernel.symbols;
    if symbols.address("asm_exc_divide_error").is_none() && vector != 0x80 {
        return has_older_handler(look, vector, gate);
    }
    let named = entry_points(vector);
    let is_named = symbols.at(gate.handler).any(|symbol| match named {
        // What handles the other system vectors depends on the hypervisor.
        [] => vector >= 0xe0 && symbol.name.as_bytes().starts_with(b"asm_sysvec_"),
        _ => named.iter().any(|&name| symbol.name == name),
    });
    let within = |array| lies_in(look, gate, array);
    if is_named {
        true
    } else if vector < FIRST_EXTERNAL {
        // That code is freed after boot, so only its place can be judged.
        is_optional(vector) && (within("early_idt_handler_array") || within("early_ignore_irq"))
    } else {
        // A named vector keeps its stub where its feature is not built in, or is switched off.
        let may_be_stub =
            vector == 0x80 || named.iter().all(|name| symbols.address(name).is_none());
        may_be_stub
            && (within("irq_entries_start") || within("spurious_entries_start"))
            && pushes(look, gate, vector)
    }
}

/// Before Linux 5.8 the entry points had no prefix, and the system's vectors moved between releases.
fn has_older_handler(look: &Look<'_>, vector: u8, gate: Gate) -> bool {
    let own = entry_points(vector)
        .first()
        .and_then(|name| name.strip_prefix("asm_exc_"))
        .map(|name| name.replace("coproc_", "coprocessor_"));
    let is_named = look.kernel.symbols.at(gate.handler).any(|symbol| {
        let name = symbol.name.to_string_lossy();
        let name = ["async_", "trace_", "xen_"]
            .iter()
            .find_map(|prefix| name.strip_prefix(prefix))
            .unwrap_or(&name);
        let is_system = name.ends_with("_interrupt")
            || name.contains("_ipi")
            || name.ends_with("_vector")
            || name.starts_with("invalidate_interrupt");
        own.as_deref().is_some_and(|own| own.eq_ignore_ascii_case(name))
            || (vector == FIRST_EXTERNAL || vector >= 0xe0) && is_system
    });
    is_named
        || match vector {
            ..FIRST_EXTERNAL => {
                is_optional(vector)
                    && ["early_idt_handler_array", "early_idt_handlers", "ignore_int"]
                        .iter()
                        .any(|array| lies_in(look, gate, array))
            }
            _ => {
                ["irq_entries_start", "spurious_entries_start"]
                    .iter()
                    .any(|array| lies_in(look, gate, array))
                    && pushes(look, gate, vector)
            }
        }
}

fn lies_in(look: &Look<'_>, gate: Gate, array: &str) -> bool {
    let symbols = &look.kernel.symbols;
    symbols.containing(gate.handler).is_some_and(|symbol| symbols.is_at(array, symbol.address))
}

/// Whether a stub hands on this vector, and not another's.
fn pushes(look: &Look<'_>, gate: Gate, vector: u8) -> bool {
    let mut code = [0; STUB_LEN];
    // Before Linux 5.8 it was mirrored.
    let vector = if look.kernel.symbols.address("asm_exc_divide_error").is_some() {
        vector
    } else {
        0x7f_u8.wrapping_sub(vector)
    };
    look.space.read(gate.handler, &mut code).is_ok()
        && code.strip_prefix(&ENDBR64).unwrap_or(&code).starts_with(&[PUSH_BYTE, vector])
}

fn tampered(places: &Places<'_, '_>, idt: Idt, vector: u8, gate: Gate, fault: &str) -> Finding {
    let address = idt.address + u64::from(vector) * idt.gate_size;
    let (look, target) = (places.look, places.name(gate.handler));
    let expected =
        entry_points(vector).iter().find(|name| look.kernel.symbols.address(name).is_some());
    let expected = expected.copied().unwrap_or("the kernel's own stub for this vector");
    let summary = format!("interrupt {vector} ({vector:#x}) {fault}");
    let evidence = format!(
        "idt_table[{vector}] at {address} holds {} ({target}), segment {:#x}, present {}, open to users {}; its handler should be {expected}",
        gate.handler, gate.selector, gate.present, gate.open_to_users
    );
    Finding::new(look.kernel, CheckName::Idt, vector, summary, evidence)
        .number("vector", vector)
        .address("address", address)
        .address("target", gate.handler)
        .text("target_name", target.as_str())
        .text("expected", expected)
}
