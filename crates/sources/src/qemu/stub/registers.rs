//! The registers in the stub's `g` and `G` packets, as in QEMU's `i386-64bit.xml`.

use exoscope_memory::x86_64::{self, Context, RegisterSet};

/// Where GDB puts each register of [`Context::general`].
const GENERAL: [usize; 16] = [0, 2, 3, 1, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15];
const RIP: usize = 128;
const FLAGS: usize = 136;
const CS: usize = 140;
const FS_BASE: usize = 164;
const CR3: usize = 204;
const WANTED: usize = 220;
/// Linux's selectors for 64-bit code. The stub does not give a segment's attributes.
const LONG_CODE: [u32; 2] = [0x10, 0x33];

pub(super) fn parse(packet: &[u8]) -> Option<Context> {
    let mut bytes = [0; WANTED];
    hex::decode_to_slice(packet.get(..2 * WANTED)?, &mut bytes).ok()?;
    let word = |at: usize| u64::from_le_bytes(bytes[at..].as_chunks().0[0]);
    let code = word(CS) as u32;
    Some(Context {
        general: GENERAL.map(|place| word(8 * place)),
        rip: word(RIP),
        rflags: (word(FLAGS) as u32).into(),
        cr3: word(CR3),
        cr4: word(CR3 + 8),
        fs_base: word(FS_BASE),
        gs_base: word(FS_BASE + 8),
        other_gs_base: word(FS_BASE + 16),
        is_user: code & 3 == 3,
        is_64_bit: LONG_CODE.contains(&code),
        has_watchpoints: false,
    })
}

/// Every register up to those of the FPU.
pub(super) fn parse_all(vcpu: u32, packet: &[u8]) -> Option<RegisterSet> {
    const SELECTORS: [&str; 6] = ["cs_sel", "ss_sel", "ds_sel", "es_sel", "fs_sel", "gs_sel"];
    const REST: [&str; 9] =
        ["fs_base", "gs_base", "shadow_gs", "cr0", "cr2", "cr3", "cr4", "cr8", "msr_efer"];
    let mut bytes = [0; FS_BASE + 8 * REST.len()];
    hex::decode_to_slice(packet.get(..2 * bytes.len())?, &mut bytes).ok()?;
    let word = |at: usize| u64::from_le_bytes(bytes[at..].as_chunks().0[0]);
    let general = x86_64::GENERAL
        .into_iter()
        .zip(GENERAL.map(|place| word(8 * place)))
        .chain([("rip", word(RIP))]);
    let narrow = ["rflags"]
        .into_iter()
        .chain(SELECTORS)
        .zip((FLAGS..).step_by(4).map(|at| word(at) & 0xffff_ffff));
    Some(RegisterSet::new(
        vcpu,
        general.chain(narrow).chain(REST.into_iter().zip((FS_BASE..).step_by(8).map(word))),
    ))
}

/// QEMU leaves alone the registers that come after these.
pub(super) fn changeable(context: &Context) -> [u8; CS] {
    let mut bytes = [0; CS];
    for (place, value) in GENERAL.iter().zip(context.general) {
        bytes.as_chunks_mut().0[*place] = value.to_le_bytes();
    }
    bytes[RIP..FLAGS].copy_from_slice(&context.rip.to_le_bytes());
    bytes[FLAGS..].copy_from_slice(&(context.rflags as u32).to_le_bytes());
    bytes
}
