//! ELF dumps, as QEMU, `/proc/vmcore`, makedumpfile and exoscope write them: a segment for each run of
//! RAM, and notes.

use exoscope_memory::PhysAddr;
use object::elf::{
    EM_386, EM_AARCH64, EM_X86_64, ET_CORE, FileHeader32, FileHeader64, PT_LOAD, PT_NOTE,
};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian as LE, ReadCache};

use super::notes::{MAX_NOTE_BYTES, Notes};
use super::store::Bytes;
use super::{FORMATS, Image, MAX_RAM, Progress, absurd, damaged, xen};
use crate::OpenError;
use crate::ram::{Layout, Region};

/// A dump made with paging has a segment for each virtual mapping, and so tens of thousands.
const MAX_SEGMENTS: u64 = 1 << 20;

pub(super) fn parse(store: Bytes, progress: Progress<'_>) -> Result<Image, OpenError> {
    match store.head(6)[..] {
        [.., 1, 1] => parse_as::<FileHeader32<LE>>(store, progress),
        [_, _, _, _, _, 2] => Err(other_machine()),
        _ => parse_as::<FileHeader64<LE>>(store, progress),
    }
}

fn other_machine() -> OpenError {
    OpenError::unusable("it is an ELF file of another machine than x86 or arm64", FORMATS)
}

fn parse_as<Header: FileHeader<Endian = LE>>(
    store: Bytes,
    progress: Progress<'_>,
) -> Result<Image, OpenError> {
    let broken = |_| damaged("its ELF headers");
    let data = &ReadCache::new(store.cursor());
    let header = Header::parse(data).map_err(broken)?;
    if header.e_type(LE) != ET_CORE {
        return Err(OpenError::unusable(
            "it is an ELF program or library, not a memory dump",
            FORMATS,
        ));
    }
    if ![EM_X86_64, EM_386, EM_AARCH64].contains(&header.e_machine(LE)) {
        return Err(other_machine());
    }
    let count = header.phnum(LE, data).map_err(broken)? as u64;
    if count == 0 {
        return xen::core::parse(store.clone(), progress);
    } else if count > MAX_SEGMENTS {
        return Err(absurd("segments", count, MAX_SEGMENTS));
    }
    let segments = header.program_headers(LE, data).map_err(broken)?;
    let of_type = |wanted| segments.iter().filter(move |segment| segment.p_type(LE) == wanted);

    let (mut claimed, mut filtered, mut is_paged) = (Vec::new(), 0_u64, false);
    for segment in of_type(PT_LOAD) {
        let (start, len): (u64, u64) = (segment.p_paddr(LE).into(), segment.p_filesz(LE).into());
        let (offset, size): (u64, u64) = (segment.p_offset(LE).into(), segment.p_memsz(LE).into());
        let end = if len == 0 { 0 } else { start.max(offset).saturating_add(len) };
        if end > MAX_RAM {
            return Err(absurd("bytes of RAM", end, MAX_RAM));
        }
        claimed.push(Region { start: PhysAddr(start), len, block: 0, offset });
        filtered = filtered.saturating_add(size.saturating_sub(len));
        is_paged |= ![0, start].contains(&segment.p_vaddr(LE).into());
    }
    let notes = match of_type(PT_NOTE).next().map(|segment| segment.file_range(LE)) {
        Some((_, len)) if len > MAX_NOTE_BYTES => {
            return Err(absurd("bytes of notes", len, MAX_NOTE_BYTES));
        }
        Some((offset, len)) => {
            Notes::parse(&store.bytes(offset, len).ok_or_else(|| damaged("its notes"))?)?
        }
        None => Notes::default(),
    };
    if notes.is_of_a_process {
        return Err(OpenError::unusable(
            "it is the core dump of a process, not of a machine",
            FORMATS,
        ));
    }

    let claimed = Layout::new(claimed);
    let mut image = Image::new("ELF dump", store.clone(), claimed.clone());
    image.account.cut_off =
        Some(claimed.size() - image.layouts[0].size()).filter(|&missing| missing > 0);
    image.take_notes(notes);
    // With paging, QEMU gives a size to what is mapped and is no RAM.
    if image.account.is_selective || !is_paged {
        image.note_filtered(filtered);
    }
    Ok(image)
}
