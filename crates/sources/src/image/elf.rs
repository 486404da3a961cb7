//! ELF dumps, QEMU's and our own: a segment for each run of RAM, and notes for the vCPUs.

use std::fs::File;

use exoscope_memory::PhysAddr;
use object::elf::{EM_386, EM_X86_64, ET_CORE, FileHeader64, PT_LOAD, PT_NOTE};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian as LE, ReadCache};

use super::{Context, FORMATS, notes};
use crate::OpenError;
use crate::ram::{Layout, MIB, Region};

/// A dump made with paging has a segment for each virtual mapping, and so tens of thousands.
const MAX_SEGMENTS: u64 = 1 << 20;
/// The notes take about a kilobyte for each vCPU.
const MAX_NOTE_BYTES: u64 = 16 * MIB;

pub(super) struct Dump {
    pub layout: Layout,
    pub context: Context,
}

pub(super) fn parse(file: &File, size: u64) -> Result<Dump, OpenError> {
    let unusable = |cause: String| OpenError::unusable(cause, FORMATS);
    let cut_off =
        |cause: String| OpenError::unusable(cause, "copy the dump again, or take a new one");
    let damaged = |error: object::Error| {
        cut_off(format!("the ELF file is cut off, damaged or not 64-bit: {error}"))
    };

    let data = &ReadCache::new(file);
    let header = FileHeader64::<LE>::parse(data).map_err(damaged)?;
    if header.e_type(LE) != ET_CORE {
        return Err(unusable("it is an ELF program or library, not a memory dump".into()));
    }
    // QEMU writes EM_386 when the first vCPU is not in long mode.
    if ![EM_X86_64, EM_386].contains(&header.e_machine(LE)) {
        return Err(unusable("it is not a dump of an x86-64 machine".into()));
    }
    let count = header.phnum(LE, data).map_err(damaged)? as u64;
    if count > MAX_SEGMENTS {
        return Err(unusable(format!(
            "it claims {count} segments, and the limit is {MAX_SEGMENTS}"
        )));
    }
    let segments = header.program_headers(LE, data).map_err(damaged)?;
    let of_type = |wanted| segments.iter().filter(move |segment| segment.p_type(LE) == wanted);

    let region = |segment: &object::elf::ProgramHeader64<LE>| Region {
        start: PhysAddr(segment.p_paddr(LE)),
        len: segment.p_filesz(LE),
        block: 0,
        offset: segment.p_offset(LE),
    };
    let regions: Vec<Region> =
        of_type(PT_LOAD).map(region).filter(|region| region.len > 0).collect();
    let end = regions.iter().map(|region| region.offset.saturating_add(region.len)).max();
    match end {
        None => return Err(unusable("the dump holds no memory".into())),
        Some(end) if end > size => {
            return Err(cut_off(format!("the dump is cut off: it has {size} of its {end} bytes")));
        }
        Some(_) => {}
    }

    let mut context = Context::default();
    if let Some(segment) = of_type(PT_NOTE).next() {
        if segment.p_filesz(LE) > MAX_NOTE_BYTES {
            return Err(unusable(format!(
                "its notes are larger than the limit of {MAX_NOTE_BYTES} bytes"
            )));
        }
        for note in segment.notes(LE, data).map_err(damaged)?.into_iter().flatten() {
            let note = note.map_err(damaged)?;
            if note.name() == notes::QEMU {
                context.vcpus.extend(notes::from_qemu(context.vcpus.len() as u32, note.desc()));
            } else if (note.name(), note.n_type(LE)) == (notes::OWN, notes::CONTEXT) {
                context = Context::decode(note.desc())
                    .ok_or_else(|| cut_off("exoscope's note in the dump is damaged".into()))?;
            }
        }
    }
    Ok(Dump { layout: Layout::new(regions), context })
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use exoscope_memory::VirtAddr;
    use exoscope_memory::x86_64::Vcpu;
    use proptest::prelude::*;

    use super::*;

    #[rustfmt::skip]
    fn dump() -> Vec<u8> {
        let mut words: Vec<u64> = vec![
            0x0001_0102_464c_457f, 0,   // magic, 64-bit, little-endian
            1 << 32 | 62 << 16 | 4,     // version, x86-64, core
            0, 64, 0,                   // entry, program headers, no sections
            56 << 48 | 64 << 32, 2,     // header sizes, two segments
            4, 176, 0, 0, 452, 0, 0,    // notes at 176
            1, 632, 0, 0x5000, 8, 8, 0, // 8 bytes of RAM at 0x5000
        ];
        words.extend([432 << 32 | 5, u64::from(u32::from_le_bytes(*b"QEMU")) << 32]);
        let mut bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        bytes.extend([0; 4]);
        // Each word of the registers holds its own number, with the flag for interrupts.
        bytes.extend((512..566_u64).flat_map(u64::to_le_bytes));
        bytes.resize(640, 0);
        bytes
    }

    fn parse_bytes(bytes: &[u8]) -> Result<Dump, OpenError> {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(bytes, 0).unwrap();
        parse(&file, bytes.len() as u64)
    }

    #[test]
    fn segments_and_registers_are_read() {
        let parsed = parse_bytes(&dump()).unwrap();
        assert_eq!(
            parsed.layout.regions(),
            [Region { start: PhysAddr(0x5000), len: 8, block: 0, offset: 632 }]
        );
        let expected = Vcpu {
            instruction_pointer: Some(VirtAddr(512 + 17)),
            interrupts_enabled: Some(true),
            idt_base: Some(VirtAddr(512 + 48)),
            cr0: 512 + 49,
            cr3: 512 + 52,
            cr4: 512 + 53,
            ..Vcpu::default()
        };
        assert_eq!(parsed.context.vcpus, [expected]);
    }

    #[test]
    fn a_dump_that_is_cut_anywhere_says_so() {
        for len in 4..640 {
            assert!(parse_bytes(&dump()[..len]).err().unwrap().cause.contains("cut off"), "{len}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_forged_header_places_ram_outside_the_file(edits in prop::collection::vec((4..200_usize, any::<u8>()), 1..5)) {
            let mut bytes = dump();
            edits.into_iter().for_each(|(at, byte)| bytes[at] = byte);
            if let Ok(parsed) = parse_bytes(&bytes) {
                prop_assert!(parsed.layout.regions().iter().all(|region| region.offset + region.len <= 640));
            }
        }
    }
}
