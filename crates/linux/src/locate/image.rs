//! From page tables to the kernel that they map.

use std::ops::Range;

use exoscope_memory::{
    AddressSpace, Architecture, CHUNK_SIZE, Mapping, PAGE_SIZE, PageTables, PhysAddr,
    PhysicalMemory, ReadError, ReadPlan, Source, View, VirtAddr,
};

use crate::infer::Evidence;
use crate::{AttachError, FoundBy, Kernel, Symbols};

/// On x86-64, Linux maps its image in this gigabyte, and nothing else.
pub(crate) const IMAGE: Range<VirtAddr> =
    VirtAddr(0xffff_ffff_8000_0000)..VirtAddr(0xffff_ffff_c000_0000);
/// With 32 bits, the kernel starts at 1 GiB or above. Its image lies among the RAM that it maps there.
const NARROW_IMAGE: Range<VirtAddr> = VirtAddr(1 << 30)..VirtAddr(0xff00_0000);
/// On arm64 the image can be anywhere, and none reaches further than this from any part of it.
const IMAGE_REACH: u64 = 128 << 20;
/// Its top-level table, by its names since Linux 4.13, before that, and on other processors.
const TOP_TABLES: [&str; 3] = ["init_top_pgt", "init_level4_pgt", "swapper_pg_dir"];
/// How much of that one attach may search, for all its candidates together. A kernel has 60 MiB.
const MAX_SEARCHED: u64 = 2 << 30;
/// Half of it is kept for layouts that have searched no more than this. Under a wrong layout any
/// bytes can pass for tables that map the whole gigabyte, and the right one must still get its turn.
const LAYOUT_SHARE: u64 = 128 << 20;
/// Each kernel that is kept holds its symbols and types.
const MAX_KERNELS: usize = 8;
const MAX_CANDIDATES: usize = 4096;

/// Page tables, and the addresses among which they may map a kernel's image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Candidate {
    pub tables: PageTables,
    pub area: Range<VirtAddr>,
}

impl Candidate {
    /// Tables of x86's.
    pub fn new(tables: PageTables) -> Self {
        let is_narrow = tables.paging.architecture() == Architecture::X86;
        Self { tables, area: if is_narrow { NARROW_IMAGE } else { IMAGE } }
    }

    /// Any tables, with an address in the image.
    pub fn around(tables: PageTables, at: VirtAddr) -> Self {
        if tables.paging.architecture() != Architecture::Arm64 {
            return Self::new(tables);
        }
        let middle = at - at.0 % CHUNK_SIZE;
        Self { tables, area: middle - IMAGE_REACH..middle + IMAGE_REACH }
    }

    /// What they map there for the kernel alone.
    pub fn mappings(&self, memory: &dyn PhysicalMemory) -> Vec<Mapping> {
        let mut mappings =
            self.tables.mappings(&View::new(memory, &mut ReadPlan::default()), self.area.clone());
        // Under Xen, a PV kernel runs in user mode.
        mappings.retain(|mapping| {
            !mapping.user || self.tables.paging.architecture() == Architecture::X86_64
        });
        mappings
    }
}

/// Gathers the distinct kernels that candidate page tables lead to.
pub(super) struct Finder<'a> {
    source: &'a Source,
    pub found: Vec<Kernel>,
    /// The most telling reason for which a candidate failed.
    pub failure: AttachError,
    /// How many bytes were searched in each layout.
    searched: Vec<u64>,
    candidates: usize,
}

impl<'a> Finder<'a> {
    pub fn new(source: &'a Source) -> Self {
        Self {
            source,
            found: Vec::new(),
            failure: AttachError::NoKernel,
            searched: vec![0; source.layouts.len()],
            candidates: 0,
        }
    }

    /// Examines the candidates in each layout that no kernel found so far fits.
    pub fn try_each(
        &mut self,
        found_by: FoundBy,
        mut candidates: impl FnMut(&dyn PhysicalMemory) -> Vec<Candidate>,
    ) {
        for (ram_layout, memory) in self.source.layouts.iter().map(Box::as_ref).enumerate() {
            if self
                .found
                .iter()
                .any(|kernel| kernel.look_in(memory, &mut ReadPlan::default(), |_| ()).is_ok())
            {
                continue;
            }
            for candidate in candidates(memory) {
                self.candidates += 1;
                if self.found.len() >= MAX_KERNELS || self.candidates > MAX_CANDIDATES {
                    return;
                }
                if self.found.iter().any(|kernel| maps(memory, candidate.tables, kernel)) {
                    continue;
                }
                match self.examine(ram_layout, candidate) {
                    Ok(mut kernel) => {
                        (kernel.found_by, kernel.ram_layout) = (found_by, ram_layout);
                        self.found.push(kernel);
                        // All vCPUs run one kernel, and the later candidates are less sure.
                        if found_by == FoundBy::Registers {
                            break;
                        }
                    }
                    // Under a wrong layout, anything can seem cut off.
                    Err(AttachError::CutOff(_))
                        if ram_layout > 0
                            || !matches!(found_by, FoundBy::Trampoline | FoundBy::Note) => {}
                    Err(failure) if self.failure == AttachError::NoKernel => self.failure = failure,
                    Err(_) => {}
                }
            }
        }
    }

    /// Whether `len` more bytes may be searched in a layout. If so, they count as searched.
    fn spend(&mut self, ram_layout: usize, len: u64) -> bool {
        let is_modest = self.searched[ram_layout] + len <= LAYOUT_SHARE;
        let limit = if is_modest { MAX_SEARCHED } else { MAX_SEARCHED / 2 };
        let is_allowed = self.searched.iter().sum::<u64>() + len <= limit;
        if is_allowed {
            self.searched[ram_layout] += len;
        }
        is_allowed
    }

    fn examine(&mut self, ram_layout: usize, candidate: Candidate) -> Result<Kernel, AttachError> {
        let (memory, tables) = (&*self.source.layouts[ram_layout], candidate.tables);
        let mut plan = ReadPlan::default();
        let space = AddressSpace::new(View::new(memory, &mut plan), tables);
        if let Err(ReadError::Absent(at)) = space.translate(candidate.area.start) {
            return Err(AttachError::CutOff(at));
        }
        let mappings = candidate.mappings(memory);
        if mappings.is_empty() {
            return Err(AttachError::NoKernel);
        }
        // The tables are read-only data. The writable part has pages that the kernel freed, and
        // that any program may since have filled, so it is searched only if nothing is read-only.
        let mut ranges =
            join(mappings.iter().filter(|mapping| !mapping.writable && !mapping.executable));
        ranges.extend(join(
            mappings.iter().filter(|mapping| !mapping.writable && mapping.executable),
        ));
        if ranges.is_empty() {
            ranges = join(mappings.iter());
            // With 32 bits, that is all low memory. Such a kernel does not move from its start.
            ranges
                .iter_mut()
                .for_each(|range| range.end = range.end.min(range.start + LAYOUT_SHARE));
        }
        ranges.retain(|range| self.spend(ram_layout, range.end - range.start));
        let word = tables.paging.architecture().pointer_size();
        let symbols = Symbols::find(&|at, into| read_or_zero(&space, at, into), &ranges, word)
            .ok_or(AttachError::NoSymbols)?;

        // A process's tables die with it, so move to the kernel's own, which must map themselves.
        let top_table = (TOP_TABLES.iter().find_map(|name| symbols.address(name)))
            .or_else(|| Evidence::new(&space, tables, &symbols).top_table())
            .ok_or(AttachError::NoDataSymbols)?;
        let own = PageTables {
            root: space.translate(top_table).map_err(|_| AttachError::NoKernel)?,
            ..tables
        };
        if translate(memory, own, top_table) != Ok(own.root) {
            return Err(AttachError::NoDataSymbols);
        }
        Ok(Kernel::load(memory, own, top_table, candidate.area, symbols))
    }
}

/// Whether these tables map this kernel.
pub(super) fn maps(memory: &dyn PhysicalMemory, tables: PageTables, kernel: &Kernel) -> bool {
    tables.paging.architecture() == kernel.architecture()
        && translate(memory, tables, kernel.top_table) == Ok(kernel.page_tables.root)
}

pub(super) fn translate(
    memory: &dyn PhysicalMemory,
    tables: PageTables,
    at: VirtAddr,
) -> Result<PhysAddr, ReadError> {
    AddressSpace::new(View::new(memory, &mut ReadPlan::default()), tables).translate(at)
}

pub(crate) fn join<'a>(mappings: impl Iterator<Item = &'a Mapping>) -> Vec<Range<VirtAddr>> {
    let mut ranges: Vec<Range<VirtAddr>> = Vec::new();
    for mapping in mappings {
        match ranges.last_mut() {
            Some(last) if last.end == mapping.start => last.end = last.end + mapping.len,
            _ => ranges.push(mapping.start..mapping.start + mapping.len),
        }
    }
    ranges
}

pub(crate) fn read_or_zero(space: &AddressSpace<'_>, mut at: VirtAddr, mut into: &mut [u8]) {
    if space.read(at, into).is_ok() {
        return;
    }
    while !into.is_empty() {
        let (page, rest) =
            into.split_at_mut(into.len().min((PAGE_SIZE - at.page_offset()) as usize));
        if space.read(at, page).is_err() {
            page.fill(0);
        }
        (at, into) = (at + page.len() as u64, rest);
    }
}
