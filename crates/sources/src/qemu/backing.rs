//! Chooses how to reach RAM that lies at known addresses of QEMU's process.

use std::io::ErrorKind;
use std::sync::Arc;

use exoscope_memory::PhysicalMemory;
use procfs::process::{MMPermissions, MemoryMap};

use super::QemuProcess;
use crate::OpenError;
use crate::ram::{Layout, Memories, RamFile, RamFiles, Region, RemoteRam};

/// Reads the RAM from the process.
pub(super) fn private(process: &QemuProcess, layouts: Vec<Layout>) -> Result<Memories, OpenError> {
    let first = layouts.iter().flat_map(Layout::regions).next().map_or(0, |region| region.offset);
    RemoteRam::probe(process.pid(), first).map_err(|error| match error.kind() {
        ErrorKind::PermissionDenied => process.denied(),
        _ if error.raw_os_error() == Some(libc::ESRCH) => process.gone(),
        _ => OpenError::unusable(
            format!("QEMU's memory cannot be read: {error}"),
            "guests with encrypted or device memory cannot be read",
        ),
    })?;
    let remote =
        |layout| Box::new(RemoteRam::new(process.pid(), layout)) as Box<dyn PhysicalMemory>;
    Ok(layouts.into_iter().map(remote).collect())
}

/// Maps the RAM, if all of it is shared.
pub(super) fn shared(
    process: &QemuProcess,
    maps: &[MemoryMap],
    layouts: &[Layout],
) -> Option<RamFiles> {
    let mut used: Vec<&MemoryMap> = Vec::new();
    let mut in_files = Vec::new();
    for layout in layouts {
        let mut regions = Vec::new();
        // A region may span several mappings, and neighbouring blocks may have been joined.
        for mut rest in layout.regions().iter().copied() {
            while rest.len > 0 {
                let holds =
                    |map: &&MemoryMap| (map.address.0..map.address.1).contains(&rest.offset);
                let map = maps
                    .iter()
                    .find(holds)
                    .filter(|map| map.perms.contains(MMPermissions::SHARED))?;
                let block =
                    used.iter().position(|other| (other.dev, other.inode) == (map.dev, map.inode));
                let block = block.unwrap_or_else(|| {
                    used.push(map);
                    used.len() - 1
                });
                let len = rest.len.min(map.address.1 - rest.offset);
                regions.push(Region {
                    start: rest.start,
                    len,
                    block,
                    offset: map.offset + (rest.offset - map.address.0),
                });
                rest = Region {
                    start: rest.start + len,
                    len: rest.len - len,
                    offset: rest.offset + len,
                    ..rest
                };
            }
        }
        in_files.push(Layout::new(regions));
    }
    let files: Option<Arc<[RamFile]>> =
        used.iter().map(|map| RamFile::new(process.open_mapped(map)?).ok()).collect();
    Some(RamFiles { files: files?, layouts: in_files })
}
