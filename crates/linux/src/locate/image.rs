//! From page tables to the kernel that they map.

use std::ops::Range;

use exoscope_memory::x86_64::{Mapping, PageTables};
use exoscope_memory::{
    AddressSpace, PAGE_SIZE, PhysAddr, PhysicalMemory, ReadError, ReadPlan, Source, View, VirtAddr,
};

use crate::{AttachError, FoundBy, Kernel, Symbols};

/// Linux maps its image in this gigabyte, and nothing else.
pub(crate) const IMAGE: Range<VirtAddr> =
    VirtAddr(0xffff_ffff_8000_0000)..VirtAddr(0xffff_ffff_c000_0000);
/// How much of that one attach may search, for all its candidates together. A kernel has 60 MiB.
const MAX_SEARCHED: u64 = 2 << 30;
/// Half of it is kept for layouts that have searched no more than this. Under a wrong layout any
/// bytes can pass for tables that map the whole gigabyte, and the right one must still get its turn.
const LAYOUT_SHARE: u64 = 128 << 20;
/// Each kernel that is kept holds its symbols and types.
const MAX_KERNELS: usize = 8;
const MAX_CANDIDATES: usize = 4096;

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
        mut candidates: impl FnMut(&dyn PhysicalMemory) -> Vec<PageTables>,
    ) {
        for (ram_layout, memory) in self.source.layouts.iter().map(Box::as_ref).enumerate() {
            if self
                .found
                .iter()
                .any(|kernel| kernel.look_in(memory, &mut ReadPlan::default(), |_| ()).is_ok())
            {
                continue;
            }
            for tables in candidates(memory) {
                self.candidates += 1;
                if self.found.len() >= MAX_KERNELS || self.candidates > MAX_CANDIDATES {
                    return;
                }
                if self.found.iter().any(|kernel| maps(memory, tables, kernel)) {
                    continue;
                }
                match self.examine(ram_layout, tables) {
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
                        if ram_layout > 0 || found_by != FoundBy::Trampoline => {}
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

    fn examine(&mut self, ram_layout: usize, tables: PageTables) -> Result<Kernel, AttachError> {
        let memory = &*self.source.layouts[ram_layout];
        let mut plan = ReadPlan::default();
        let space = AddressSpace::new(View::new(memory, &mut plan), tables);
        if let Err(ReadError::Absent(at)) = space.translate(IMAGE.start) {
            return Err(AttachError::CutOff(at));
        }
        let mappings = tables.mappings(space.view(), IMAGE);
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
        }
        ranges.retain(|range| self.spend(ram_layout, range.end - range.start));
        let symbols = Symbols::find(&|at, into| read_or_zero(&space, at, into), &ranges)
            .ok_or(AttachError::NoSymbols)?;

        // A process's tables die with it, so move to the kernel's own, which must map themselves.
        let top_table = symbols.address("init_top_pgt").ok_or(AttachError::NoDataSymbols)?;
        let own = PageTables {
            root: space.translate(top_table).map_err(|_| AttachError::NoKernel)?,
            ..tables
        };
        if translate(memory, own, top_table) != Ok(own.root) {
            return Err(AttachError::NoDataSymbols);
        }
        Ok(Kernel::load(memory, own, top_table, symbols))
    }
}

/// Whether these tables map this kernel.
pub(super) fn maps(memory: &dyn PhysicalMemory, tables: PageTables, kernel: &Kernel) -> bool {
    translate(memory, tables, kernel.top_table) == Ok(kernel.page_tables.root)
}

/// What these tables map where a kernel would be.
pub(super) fn mappings(memory: &dyn PhysicalMemory, tables: PageTables) -> Vec<Mapping> {
    tables.mappings(&View::new(memory, &mut ReadPlan::default()), IMAGE)
}

pub(super) fn translate(
    memory: &dyn PhysicalMemory,
    tables: PageTables,
    at: VirtAddr,
) -> Result<PhysAddr, ReadError> {
    AddressSpace::new(View::new(memory, &mut ReadPlan::default()), tables).translate(at)
}

fn join<'a>(mappings: impl Iterator<Item = &'a Mapping>) -> Vec<Range<VirtAddr>> {
    let mut ranges: Vec<Range<VirtAddr>> = Vec::new();
    for mapping in mappings {
        match ranges.last_mut() {
            Some(last) if last.end == mapping.start => last.end = last.end + mapping.len,
            _ => ranges.push(mapping.start..mapping.start + mapping.len),
        }
    }
    ranges
}

fn read_or_zero(space: &AddressSpace<'_>, mut at: VirtAddr, mut into: &mut [u8]) {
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
