//! The payload of a `bzImage`, as the x86 boot protocol describes it.

use std::io::Read;

use exoscope_packing::Packing;

use super::{KernelFileError, MAX_BYTES};

pub(super) const HEADER: usize = 0x250;
const ELF: &[u8] = b"\x7fELF\x02\x01";
const SECTOR: usize = 512;
const SETUP_SECTORS: usize = 0x1f1;
const SIGNATURE: usize = 0x202;
const PAYLOAD_OFFSET: usize = 0x248;
const PAYLOAD_LENGTH: usize = 0x24c;

pub(super) fn is_kernel(header: &[u8]) -> bool {
    header.len() >= HEADER && (header.starts_with(ELF) || header[SIGNATURE..].starts_with(b"HdrS"))
}

/// The ELF file, with the relocations that follow it.
pub(super) fn unpack(file: Vec<u8>) -> Result<Vec<u8>, KernelFileError> {
    if file.starts_with(ELF) {
        return Ok(file);
    }
    let damaged = |error: &dyn std::fmt::Display| KernelFileError::Damaged(error.to_string());
    let field = |at: usize| u32::from_le_bytes(file[at..].as_chunks().0[0]) as usize;
    let start = (usize::from(file[SETUP_SECTORS]) + 1) * SECTOR + field(PAYLOAD_OFFSET);
    let payload = file
        .get(start..start + field(PAYLOAD_LENGTH))
        .ok_or_else(|| damaged(&"its payload ends beyond the file"))?;
    // It ends with its size when unpacked, which only gzip's own format includes.
    let (packed, &size) =
        payload.split_last_chunk().ok_or_else(|| damaged(&"it has no payload"))?;
    let size = u64::from(u32::from_le_bytes(size));
    if size > MAX_BYTES {
        return Err(KernelFileError::TooLarge);
    }
    let packing = Packing::of(packed).ok_or(KernelFileError::Unsupported(
        "is packed with none of gzip, bzip2, xz, lz4 and zstd",
    ))?;
    let stream = if packing == Packing::Gzip { payload } else { packed };
    let reader = packing.decoder(stream).map_err(|error| damaged(&error))?;
    let mut elf = Vec::new();
    reader.take(size + 1).read_to_end(&mut elf).map_err(|error| damaged(&error))?;
    if elf.len() as u64 != size {
        return Err(damaged(&"its payload is not of the size that it states"));
    }
    Ok(elf)
}
