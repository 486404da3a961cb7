//! Spares dom0's kernel half of its boot.

use std::fs;
use std::path::Path;

use anyhow::Result;

/// A paravirtualized Linux visits each frame that it could ever be given, which Debian's build puts
/// at 512 GiB, and no argument changes that. This is `mov $0x8000000,%edx`, which loads that count
/// in `xen_vmalloc_p2m_tree`, and the start of the next instruction.
const LOAD_OF_LIMIT: &[u8] = b"\xba\x00\x00\x00\x08\x48\xc7\x05";
/// 8 GiB.
const FRAMES: u32 = 0x20_0000;

/// Copies the kernel with a lower limit. A build whose code differs is copied as it is.
pub(super) fn copy(vmlinux: &Path, to: &Path) -> Result<()> {
    let mut bytes = fs::read(vmlinux)?;
    let windows = bytes.windows(LOAD_OF_LIMIT.len()).enumerate();
    let places: Vec<_> = windows.filter(|(_, code)| *code == LOAD_OF_LIMIT).collect();
    if let [(at, _)] = places[..] {
        bytes[at + 1..at + 5].copy_from_slice(&FRAMES.to_le_bytes());
    }
    Ok(fs::write(to, bytes)?)
}
