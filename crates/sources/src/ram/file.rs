//! A file that holds RAM, mapped once and read-only.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;

use exoscope_memory::{PAGE_SIZE, SourceLost};
use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{SeekFrom, fstatfs, seek};

use super::sigbus::Guard;
use crate::meter;

const HUGETLBFS: u32 = 0x9584_58f6;
/// The magic numbers of tmpfs, hugetlbfs and ramfs.
const IN_MEMORY: [u32; 3] = [0x0102_1994, HUGETLBFS, 0x8584_58f6];

pub(crate) struct RamFile {
    // Declared before the mapping, so that it is dropped first.
    guard: Guard,
    mapping: MmapRaw,
    pub file: File,
    file_system: u32,
    failure: OnceLock<io::Error>,
}

impl RamFile {
    pub fn new(file: File) -> io::Result<Self> {
        // On hugetlbfs, a mapping would otherwise reserve a huge page for every hole.
        let mapping = MmapOptions::new().no_reserve_swap().map_raw_read_only(&file)?;
        let file_system = fstatfs(&file)?.f_type as u32;
        meter::count_mapped(mapping.len() as u64 / PAGE_SIZE);
        Ok(Self {
            guard: Guard::new(&mapping)?,
            mapping,
            file,
            file_system,
            failure: OnceLock::new(),
        })
    }

    pub fn len(&self) -> u64 {
        self.mapping.len() as u64
    }

    pub fn as_ptr(&self) -> *const u8 {
        self.mapping.as_ptr()
    }

    pub fn loads_fill_holes(&self) -> bool {
        IN_MEMORY.contains(&self.file_system)
    }

    pub fn has_huge_pages(&self) -> bool {
        self.file_system == HUGETLBFS
    }

    /// Maps one page afresh.
    pub fn map_page(&self, offset: u64) -> io::Result<MmapRaw> {
        meter::count_mapped(1);
        MmapOptions::new().offset(offset).len(PAGE_SIZE as usize).map_raw_read_only(&self.file)
    }

    /// Copies bytes with a system call, which unlike a load does not fill a hole of a tmpfs file.
    pub fn read(&self, offset: u64, into: &mut [u8]) -> bool {
        self.file.read_exact_at(into, offset).map_err(|error| self.failure.set(error)).is_ok()
    }

    /// The parts of a range that are not holes.
    pub fn data(&self, within: Range<u64>) -> Vec<Range<u64>> {
        let mut parts = Vec::new();
        let mut at = within.start;
        while let Some(start) =
            seek(&self.file, SeekFrom::Data(at)).ok().filter(|&start| start < within.end)
        {
            at = seek(&self.file, SeekFrom::Hole(start)).unwrap_or(within.end).max(start + 1);
            parts.push(start..at.min(within.end));
        }
        parts
    }

    pub fn health(&self) -> Result<(), SourceLost> {
        match self.failure.get() {
            None if !self.guard.has_faulted() => Ok(()),
            Some(error) => Err(lost_file(error)),
            None => Err(lost_file(&io::ErrorKind::UnexpectedEof.into())),
        }
    }
}

pub(crate) fn lost_file(error: &io::Error) -> SourceLost {
    SourceLost(match error.kind() {
        io::ErrorKind::UnexpectedEof => "the memory file shrank while it was being read".into(),
        _ => format!("the memory file cannot be read: {error}"),
    })
}
