//! The places that a kernel patches once, as it boots. It frees their tables afterwards.

use exoscope_memory::{PAGE_SIZE, VirtAddr};
use exoscope_types::Types;

use super::elf::Section;
use super::forms::{Forms, instruction_len};
use super::{KernelFileError, Reference};
use crate::code::PADDING;
use crate::locate::IMAGE;
use crate::{GuestText, Look};

/// A kernel has some 400,000.
const MAX_SITES: usize = 1 << 23;
const LONGEST_SITE: u64 = 255;
const PARAVIRT_ENTRY: usize = 16;
const LOCK: u8 = 0xf0;
const NO_LOCK: u8 = 0x3e;
/// The no-ops that take the place of an `endbr64`.
const SEALS: [[u8; 4]; 2] = [[0x66, 0x0f, 0x1f, 0x00], [0x0f, 0x1f, 0x40, 0xd6]];
/// Where the addresses of user programs end, with four levels of page tables and with five.
const USER_ENDS: [u64; 2] = [1 << 47, 1 << 56];
/// What Linux 5.10 puts in place of a paravirtual call on real hardware.
const NATIVE: [&[u8]; 11] = [
    &[0xfa],
    &[0xfb],
    &[0x9c, 0x58],
    &[0x57, 0x9d],
    &[0x0f, 0x09],
    &[0x31, 0xc0],
    &[0x0f, 0x20, 0xd0],
    &[0x0f, 0x20, 0xd8],
    &[0x0f, 0x22, 0xdf],
    &[0x48, 0x89, 0xf8],
    &[0xc6, 0x07, 0x00],
];

#[derive(Clone, Copy)]
pub(super) struct BootSite {
    /// The low half of its address in the file.
    at: u32,
    /// Nothing if it is one instruction.
    len: u8,
    patch: Patch,
}

#[derive(Clone, Copy)]
enum Patch {
    Lock,
    Seal,
    /// The low bytes of the variable of this index.
    Constant(u16),
    /// A call, a jump or a return, which may take another way to the same place.
    Branch,
    Paravirt,
    /// With the low half of its replacement's address, and its length.
    Alternative(u32, u8),
}

fn relative(entry: VirtAddr, bytes: &[u8]) -> u32 {
    (entry.0 as u32)
        .wrapping_add(bytes.first_chunk().map_or(0, |&offset| u32::from_le_bytes(offset)))
}

/// The sites, and the names of the constants among them.
pub(super) fn read(
    sections: &[Section<'_>],
) -> Result<(Vec<BootSite>, Vec<String>), KernelFileError> {
    let (mut sites, mut constants) = (Vec::new(), Vec::new());
    let layout = alternative_layout(sections);
    for section in sections {
        let entries = |size: usize| {
            (0..)
                .step_by(size)
                .map(|offset| section.address + offset)
                .zip(section.bytes.chunks_exact(size))
        };
        let name = GuestText::from(section.name).to_string();
        let constant = [("runtime_ptr_", 8), ("runtime_mask_", 4), ("runtime_shift_", 1)]
            .into_iter()
            .find_map(|(prefix, len)| Some((name.strip_prefix(prefix)?, len)));
        let mut add_offsets = |len, patch| {
            sites.extend(entries(4).map(|(entry, bytes)| BootSite {
                at: relative(entry, bytes),
                len,
                patch,
            }))
        };
        match (name.as_str(), constant) {
            (".smp_locks", _) => add_offsets(1, Patch::Lock),
            (".ibt_endbr_seal", _) => add_offsets(4, Patch::Seal),
            (".retpoline_sites" | ".return_sites" | ".call_sites", _) => {
                add_offsets(0, Patch::Branch)
            }
            (_, Some((variable, len))) => {
                add_offsets(len, Patch::Constant(constants.len() as u16));
                constants.push(variable.to_owned());
            }
            (".parainstructions", _) => {
                sites.extend(section.bytes.chunks(PARAVIRT_ENTRY).filter_map(|bytes| {
                    Some(BootSite {
                        at: relative(VirtAddr(0), bytes),
                        len: *bytes.get(9)?,
                        patch: Patch::Paravirt,
                    })
                }))
            }
            (".altinstructions", _) => {
                let (size, len, replacement_len) = layout
                    .ok_or(KernelFileError::Unsupported("has no BTF for its alternatives"))?;
                sites.extend(entries(size).map(|(entry, bytes)| BootSite {
                    at: relative(entry, bytes),
                    len: bytes[len],
                    patch: Patch::Alternative(
                        relative(entry + 4, &bytes[4..]),
                        bytes[replacement_len],
                    ),
                }));
            }
            _ => {}
        }
        if sites.len() > MAX_SITES {
            return Err(KernelFileError::TooLarge);
        }
    }
    sites.sort_by_key(|site| site.at);
    sites.shrink_to_fit();
    Ok((sites, constants))
}

/// The size of a `struct alt_instr`, and where it has its two lengths.
fn alternative_layout(sections: &[Section<'_>]) -> Option<(usize, usize, usize)> {
    let types =
        Types::from_btf(sections.iter().find(|section| section.name == b".BTF")?.bytes.to_vec())
            .ok()?;
    let entry = types.structure("alt_instr").ok()?;
    let offset = |member| {
        entry
            .offset(member)
            .ok()
            .filter(|&offset| (8..entry.size()).contains(&offset))
            .map(|offset| offset as usize)
    };
    Some((entry.size() as usize, offset("instrlen")?, offset("replacementlen")?))
}

impl Reference {
    /// Copies into `shipped` each place of `live` that holds what the boot may have written there.
    pub fn apply_boot_patches(
        &self,
        look: &Look<'_>,
        start: VirtAddr,
        live: &[u8],
        shipped: &mut [u8],
    ) {
        let (low, all) = ((start - self.slide).0 as u32, &self.file.sites);
        let first = all.partition_point(|site| site.at < low);
        let sites = &all[first
            ..first + all[first..].partition_point(|site| ((site.at - low) as usize) < live.len())];
        let forms = Forms::new(look);
        // A constant or a prefix may lie within an alternative, and an alternative within another.
        for is_small in [true, false] {
            for group in sites.chunk_by(|a, b| a.at == b.at).rev() {
                let offset = (group[0].at - low) as usize;
                let at = start + offset as u64;
                let longest = group
                    .iter()
                    .filter(|site| matches!(site.patch, Patch::Alternative(..)))
                    .map(|site| site.len)
                    .max();
                for site in group.iter().filter(|site| {
                    matches!(site.patch, Patch::Lock | Patch::Seal | Patch::Constant(_)) == is_small
                }) {
                    let near = offset..live.len().min(offset + LONGEST_SITE as usize);
                    let len = match site.patch {
                        Patch::Branch
                            if live[near.clone()]
                                .iter()
                                .take(6)
                                .eq(shipped[near.clone()].iter().take(6)) =>
                        {
                            continue;
                        }
                        Patch::Branch => instruction_len(&shipped[near.clone()]),
                        Patch::Alternative(..) => longest.unwrap_or(0).into(),
                        _ => site.len.into(),
                    };
                    let span = offset..near.end.min(offset + len);
                    if live[span.clone()] != shipped[span.clone()]
                        && self.allows(
                            &forms,
                            site.patch,
                            at,
                            &live[span.clone()],
                            &shipped[span.clone()],
                        )
                    {
                        shipped[span.clone()].copy_from_slice(&live[span]);
                    }
                }
            }
        }
        fill_unlisted(&forms, start, live, shipped);
    }

    fn allows(
        &self,
        forms: &Forms<'_, '_>,
        patch: Patch,
        at: VirtAddr,
        live: &[u8],
        shipped: &[u8],
    ) -> bool {
        let means = |origin, code: &[u8]| forms.are_same(at, live, origin, code);
        match patch {
            Patch::Lock => (shipped, live) == (&[LOCK], &[NO_LOCK]),
            Patch::Seal => SEALS.iter().any(|seal| seal == live),
            Patch::Constant(index) => {
                is_constant(forms.look, &self.file.constants[usize::from(index)], live)
            }
            Patch::Branch => means(at, shipped),
            Patch::Paravirt => means(at, shipped) || NATIVE.iter().any(|code| means(at, code)),
            Patch::Alternative(low, len) => {
                let origin = VirtAddr(i64::from(low as i32) as u64) + self.slide;
                let replacement = self.shipped(origin, &vec![0; len.into()]);
                means(at, shipped) || means(origin, &replacement)
            }
        }
    }
}

fn is_constant(look: &Look<'_>, name: &str, live: &[u8]) -> bool {
    let mut value = [0; 8];
    match look.kernel.symbols.address(name) {
        Some(variable) => {
            look.space.read(variable, &mut value[..live.len()]).is_ok() && value.starts_with(live)
        }
        // The compiler drops a variable that is never read. All that is known then is that it is data.
        None => {
            live.first_chunk().map(|&word| VirtAddr(u64::from_le_bytes(word))).is_none_or(|value| {
                match name {
                    "USER_PTR_MAX" => {
                        USER_ENDS.iter().any(|end| end.wrapping_sub(value.0) <= PAGE_SIZE + 1)
                    }
                    _ => {
                        (VirtAddr(USER_ENDS[1])..IMAGE.start).contains(&value)
                            && look.space.translate(value).is_ok()
                    }
                }
            })
        }
    }
}

/// No table has the padding in which calls count their depth, the page that Xen fills, or the jump
/// by which a PV guest returns from its first interrupts.
fn fill_unlisted(forms: &Forms<'_, '_>, start: VirtAddr, live: &[u8], shipped: &mut [u8]) {
    let (symbols, mut offset) = (&forms.look.kernel.symbols, 0);
    while let Some(skipped) =
        live[offset..].iter().zip(&shipped[offset..]).position(|(live, shipped)| live != shipped)
    {
        let at = start + (offset + skipped) as u64;
        let (Some(symbol), Some(next)) = symbols.around(at) else { return };
        let span = (symbol.clamp(start, at) - start) as usize
            ..live.len().min((next.max(at + 1) - start) as usize);
        // Code in assembly has padding with no symbol of its own.
        let padding = span.end.saturating_sub(PADDING).max(span.start)..span.end;
        if shipped[padding.clone()].iter().all(|byte| [0x90, 0xcc].contains(byte))
            && forms.look.counts_depth(start + padding.start as u64, &live[padding.clone()])
        {
            shipped[padding.clone()].copy_from_slice(&live[padding]);
        }
        let is_hypercall = || {
            symbols.at(symbol).any(|symbol| {
                symbol.name == "hypercall_page"
                    || symbol.name.as_bytes().starts_with(b"xen_hypercall_")
            })
        };
        if is_hypercall() && forms.only_calls_hypervisor(symbol, &live[span.clone()]) {
            shipped[span.clone()].copy_from_slice(&live[span.clone()]);
        }
        if symbols.is_at("early_xen_iret_patch", symbol)
            && let Some(code) = live[span.clone()].first_chunk::<5>()
            && symbols
                .address("xen_iret")
                .is_some_and(|target| code[1..] == ((target - (symbol + 5)) as u32).to_le_bytes())
        {
            shipped[span.start..][1..5].copy_from_slice(&code[1..]);
        }
        offset = span.end;
    }
}
