//! What is kept of the kernel's ELF file: code, constants, relocations, and the tables of patches.

use std::ops::Range;

use exoscope_memory::VirtAddr;
use object::LittleEndian as LE;
use object::elf::{EM_X86_64, FileHeader64, PT_LOAD, SectionHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};

use super::KernelFileError;
use super::boot_sites::{self, BootSite};
use crate::modules::{BUILD_ID_LEN, BUILD_ID_NOTE};

const MAX_SEGMENTS: usize = 4;

pub(super) struct Shipped {
    pub text: VirtAddr,
    pub build_id: Range<VirtAddr>,
    /// The code and the constants, and the code that may replace some of it.
    pub parts: Vec<(VirtAddr, Vec<u8>)>,
    /// By the low half of their address.
    pub relocations: Vec<(u32, Relocation)>,
    /// By address.
    pub sites: Vec<BootSite>,
    /// The names of the variables whose values are written into the code.
    pub constants: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Relocation {
    Wide,
    /// An offset from the code to a per-CPU variable, which stays behind.
    Inverse,
    Narrow,
}

pub(super) struct Section<'f> {
    pub name: &'f [u8],
    pub address: VirtAddr,
    pub bytes: &'f [u8],
}

impl From<object::Error> for KernelFileError {
    fn from(error: object::Error) -> Self {
        Self::Damaged(error.to_string())
    }
}

impl Shipped {
    pub fn parse(file: &[u8]) -> Result<Self, KernelFileError> {
        let header = FileHeader64::<LE>::parse(file)
            .ok()
            .filter(|header| header.e_machine(LE) == EM_X86_64)
            .ok_or(KernelFileError::NoKernel)?;
        let table = header.sections(LE, file)?;
        let section = |header: &SectionHeader64<LE>| -> Result<_, object::Error> {
            Ok(Section {
                name: table.section_name(LE, header)?,
                address: VirtAddr(header.sh_addr(LE)),
                bytes: header.data(LE, file)?,
            })
        };
        let sections = table.iter().map(section).collect::<Result<Vec<_>, _>>()?;
        let find = |name: &str| sections.iter().find(|section| section.name == name.as_bytes());
        let [Some(text), Some(data), Some(notes), Some(replacements)] =
            [".text", ".data", ".notes", ".altinstr_replacement"].map(find)
        else {
            return Err(KernelFileError::NoKernel);
        };
        if find(".cfi_sites").is_some() {
            return Err(KernelFileError::Unsupported(
                "rewrites its checks of control flow at boot",
            ));
        }

        let mut parts = Vec::new();
        for segment in
            header.program_headers(LE, file)?.iter().filter(|segment| segment.p_type(LE) == PT_LOAD)
        {
            let (start, bytes) = (
                VirtAddr(segment.p_vaddr(LE)),
                segment.data(LE, file).map_err(|()| {
                    KernelFileError::Damaged("a segment ends beyond the file".into())
                })?,
            );
            if (text.address..data.address).contains(&start) && parts.len() < MAX_SEGMENTS {
                parts.push((
                    start,
                    bytes[..bytes.len().min((data.address - start) as usize)].to_vec(),
                ));
            }
        }
        parts.push((replacements.address, replacements.bytes.to_vec()));
        let build_id = memchr::memmem::find(notes.bytes, BUILD_ID_NOTE)
            .map(|offset| notes.address + (offset + BUILD_ID_NOTE.len()) as u64);
        let end = header.e_shoff(LE) as usize + size_of_val(table.iter().as_slice());
        let (sites, constants) = boot_sites::read(&sections)?;
        Ok(Self {
            text: text.address,
            build_id: build_id.map_or(Range::default(), |start| start..start + BUILD_ID_LEN as u64),
            parts,
            relocations: relocations(file.get(end..).unwrap_or_default())?,
            sites,
            constants,
        })
    }

    /// Writes over `bytes` what the file has from `start` on, as it is once moved by `slide`.
    pub fn overlay(&self, start: VirtAddr, slide: u64, bytes: &mut [u8]) {
        for (address, part) in &self.parts {
            copy(*address, part, start, bytes);
        }
        let first = self.relocations.partition_point(|&(at, _)| address(at) + 8 <= start);
        let end = start + bytes.len() as u64;
        for &(at, kind) in
            self.relocations[first..].iter().take_while(|&&(at, _)| address(at) < end)
        {
            let len = if kind == Relocation::Wide { 8 } else { 4 };
            let found = self.parts.iter().find_map(|(start, part)| {
                part.get(usize::try_from(address(at) - *start).ok()?..)?.get(..len)
            });
            let Some(found) = found else { continue };
            let mut word = [0; 8];
            word[..len].copy_from_slice(found);
            let moved = u64::from_le_bytes(word).wrapping_add(if kind == Relocation::Inverse {
                slide.wrapping_neg()
            } else {
                slide
            });
            copy(address(at), &moved.to_le_bytes()[..len], start, bytes);
        }
    }
}

fn address(low: u32) -> VirtAddr {
    VirtAddr(i64::from(low as i32) as u64)
}

/// Copies what two stretches of memory share.
fn copy(from: VirtAddr, source: &[u8], to: VirtAddr, target: &mut [u8]) {
    let start = from.max(to);
    let skip = |base: VirtAddr| usize::try_from(start - base).unwrap_or(usize::MAX);
    if let (Some(source), Some(target)) = (source.get(skip(from)..), target.get_mut(skip(to)..)) {
        let len = source.len().min(target.len());
        target[..len].copy_from_slice(&source[..len]);
    }
}

/// Lists that each start with a zero. Linux 6.15 dropped that of the inverse ones.
fn relocations(tail: &[u8]) -> Result<Vec<(u32, Relocation)>, KernelFileError> {
    let words: Vec<u32> = tail.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect();
    let lists = match words.split(|&word| word == 0).take(5).collect::<Vec<_>>()[..] {
        [[]] => return Ok(Vec::new()),
        [[], wide, narrow] => [wide, &[], narrow],
        [[], wide, inverse, narrow] => [wide, inverse, narrow],
        _ => return Err(KernelFileError::Damaged("its relocations cannot be understood".into())),
    };
    let kinds = [Relocation::Wide, Relocation::Inverse, Relocation::Narrow];
    let mut all: Vec<_> = lists
        .into_iter()
        .zip(kinds)
        .flat_map(|(list, kind)| list.iter().map(move |&at| (at, kind)))
        .collect();
    all.sort();
    Ok(all)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn any_part_is_relocated_as_the_whole_is(
            bytes in prop::collection::vec(any::<u8>(), 256),
            kinds in prop::collection::vec(0_usize..4, 28),
            slide: u32,
            (start, len) in (0_usize..200, 0_usize..56),
        ) {
            let (text, mut whole, mut lists) = (address(0x8100_0000), bytes.clone(), [vec![0], vec![0], vec![0]]);
            for (offset, &kind) in (0..).step_by(9).zip(&kinds).filter(|(_, kind)| **kind < 3) {
                lists[kind].push(text.0 as u32 + offset as u32);
                let old = u64::from_le_bytes(bytes[offset..offset + 8].try_into().unwrap());
                let new = if kind == 1 { old.wrapping_sub(slide.into()) } else { old.wrapping_add(slide.into()) };
                let width = if kind == 0 { 8 } else { 4 };
                whole[offset..offset + width].copy_from_slice(&new.to_le_bytes()[..width]);
            }
            let tail: Vec<u8> = lists.concat().into_iter().flat_map(u32::to_le_bytes).collect();
            let shipped = Shipped {
                text,
                build_id: Range::default(),
                parts: vec![(text, bytes)],
                relocations: relocations(&tail).unwrap(),
                sites: Vec::new(),
                constants: Vec::new(),
            };
            let mut part = vec![0; len];
            shipped.overlay(text + start as u64, slide.into(), &mut part);
            prop_assert_eq!(&part[..], &whole[start..start + len]);
        }
    }
}
