//! Memory in a file, whose content tells its format.

mod elf;
mod notes;
mod plan;

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, FileTypeExt, OpenOptionsExt};
use std::path::Path;

use exoscope_memory::x86_64::Vcpu;
use exoscope_memory::{Registers, Source};

pub use self::notes::Context;
pub use self::plan::Plan;
use crate::ram::{Layout, MIB, RamFile, RamFiles, pci_hole_starts};
use crate::{OpenError, Opened};

pub(crate) const FORMATS: &str = "give a raw memory image, a guest's RAM file, or an ELF dump from `exoscope dump` or QEMU's `dump-guest-memory`";

/// The registers that a dump recorded.
struct Saved(Vec<Vcpu>);

impl Registers for Saved {
    fn vcpus(&self) -> Option<Vec<Vcpu>> {
        Some(self.0.clone())
    }
}

pub(crate) fn open(path: &Path) -> Result<Opened, OpenError> {
    let failed = |error| OpenError::of_path(&error, "file");
    let metadata = fs::metadata(path).map_err(failed)?;
    if metadata.file_type().is_socket() {
        let hint = format!("if it is QEMU's QMP socket, say qmp:{}", path.display());
        return Err(OpenError::unusable("it is a socket", hint));
    }
    if !metadata.is_file() {
        return Err(OpenError::unusable("it is not a regular file", FORMATS));
    }
    // The path may have become a FIFO since, which would block.
    let file =
        File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).map_err(failed)?;
    let size = metadata.len();
    if size == 0 {
        return Err(OpenError::unusable("the file is empty", FORMATS));
    }
    let mut magic = [0; 4];
    let is_elf = file.read_exact_at(&mut magic, 0).is_ok() && magic == object::elf::ELFMAG;
    let (description, layouts, context) = if is_elf {
        let dump = elf::parse(&file, size)?;
        ("ELF dump", vec![dump.layout], dump.context)
    } else if size <= MIB {
        let cause =
            format!("the file has only {size} bytes, so it is cut off or is no memory image");
        return Err(OpenError::unusable(cause, FORMATS));
    } else {
        // An image has the PCI hole in it, and a RAM file does not.
        let holes = [size].into_iter().chain(pci_hole_starts(size));
        (
            "raw memory",
            holes.map(|hole| Layout::around_hole(&[size], hole)).collect(),
            Context::default(),
        )
    };
    let files = RamFiles { files: [RamFile::new(file).map_err(failed)?].into(), layouts };
    let mut source = Source::new(path.display().to_string(), description.into(), files.memories());
    source.is_paravirtualized = context.is_paravirtualized;
    if !context.vcpus.is_empty() {
        source.registers = Some(Box::new(Saved(context.lasting_vcpus())));
    }
    Ok(Opened { source, door: None, file: Some(path.into()), files: Some(files) })
}
