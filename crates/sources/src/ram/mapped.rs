//! RAM in files: an image, or what a hypervisor shares.

use std::cell::{Cell, OnceCell};
use std::ops::Range;
use std::sync::Arc;

use exoscope_memory::{
    Access, CHUNK_SIZE, Chunk, MappedMemory, PAGE_SIZE, PageSet, PhysAddr, PhysicalMemory,
    ReadError, SinglePages, SourceLost,
};

use super::single::FilePages;
use super::{Layout, Memories, RamFile};

/// How many chunks' page sets are allocated together, so that attaching does not grow with RAM.
const GROUP: usize = 128;

type Group = OnceCell<Box<[PageSet; GROUP]>>;

/// Files, and the ways in which they may make up a guest's RAM.
pub(crate) struct RamFiles {
    pub files: Arc<[RamFile]>,
    pub layouts: Vec<Layout>,
}

impl RamFiles {
    pub fn memories(&self) -> Memories {
        let memory = |layout| Box::new(MappedRam::new(self.files.clone(), layout)) as _;
        self.layouts.iter().map(memory).collect()
    }
}

/// A load from a hole of a file in memory would make the host back RAM that the guest never touched.
/// There, a page is read with a system call until it has shown a byte that is not zero.
struct MappedRam {
    files: Arc<[RamFile]>,
    layout: Layout,
    /// For each region, the pages that are known to be backed.
    backed: Vec<Vec<Group>>,
    /// Single reads come in runs, to the members of one structure.
    last: Cell<Option<Located>>,
}

/// A chunk's start, its mapping and its backed pages.
#[derive(Clone, Copy)]
struct Located(PhysAddr, *const u8, *const PageSet);

// SAFETY: both pointers lead into what its `MappedRam` owns, and it moves only with that.
#[allow(unsafe_code)]
unsafe impl Send for Located {}

impl MappedRam {
    /// Each block of the layout is the file of that index. Regions beyond its end are left out.
    pub fn new(files: Arc<[RamFile]>, layout: &Layout) -> Self {
        let layout = layout.clipped(|block| files[block].len());
        let groups = |len: u64| vec![Group::new(); (len / CHUNK_SIZE) as usize / GROUP + 1];
        let backed = layout.regions().iter().map(|region| groups(region.len)).collect();
        Self { files, layout, backed, last: Cell::new(None) }
    }

    /// The mapping and the backed pages of a chunk that lies wholly in one region.
    fn whole_chunk(&self, start: PhysAddr) -> Option<(*const u8, &PageSet)> {
        let (index, region) =
            self.layout.find(start).filter(|(_, region)| region.end() - start >= CHUNK_SIZE)?;
        let number = ((start - region.start) / CHUNK_SIZE) as usize;
        let file = &self.files[region.block];
        let known = |_| if file.loads_fill_holes() { PageSet::default() } else { PageSet::full() };
        let group =
            self.backed[index][number / GROUP].get_or_init(|| Box::new(std::array::from_fn(known)));
        let base = file.as_ptr().wrapping_add(region.offset_of(start) as usize);
        Some((base, &group[number % GROUP]))
    }
}

impl PhysicalMemory for MappedRam {
    fn ranges(&self) -> Vec<Range<PhysAddr>> {
        self.layout.ranges()
    }

    fn populated(&self, within: Range<PhysAddr>) -> Vec<Range<PhysAddr>> {
        let Some((_, region)) = self.layout.find(within.start) else { return Vec::new() };
        let address = |offset: u64| region.start + (offset - region.offset);
        let data = self.files[region.block]
            .data(region.offset_of(within.start)..region.offset_of(within.end));
        data.into_iter().map(|part| address(part.start)..address(part.end)).collect()
    }

    fn read(&self, at: PhysAddr, into: &mut [u8]) -> Result<(), ReadError> {
        self.layout.read(at, into, |region, at, part| {
            self.files[region.block].read(region.offset_of(at), part)
        })?;
        if at.page_offset() + into.len() as u64 <= PAGE_SIZE
            && into.iter().any(|&byte| byte != 0)
            && let Some((_, backed)) = self.whole_chunk(at - at.0 % CHUNK_SIZE)
        {
            backed.insert(at);
        }
        Ok(())
    }

    fn access(&self) -> Access<'_> {
        Access::Mapped(self)
    }

    fn health(&self) -> Result<(), SourceLost> {
        self.files.iter().try_for_each(RamFile::health)
    }

    fn single_pages(&self) -> Option<Box<dyn SinglePages>> {
        let pages = FilePages { files: self.files.clone(), layout: self.layout.clone() };
        (!self.files.iter().any(RamFile::has_huge_pages)).then(|| Box::new(pages) as _)
    }
}

impl MappedMemory for MappedRam {
    #[allow(unsafe_code)]
    fn chunk(&self, start: PhysAddr) -> Option<Chunk<'_>> {
        let locate = || {
            let found = self.whole_chunk(start).map(|(base, backed)| Located(start, base, backed));
            self.last.set(found);
            found
        };
        let Located(_, base, backed) =
            self.last.get().filter(|last| last.0 == start).or_else(locate)?;
        // SAFETY: the whole chunk lies in a region, which `new` kept within a mapping that lives as
        // long as `self`. If the file shrinks, the mapping's guard makes it read as zeros. The page
        // set is in a box of `self`'s that is never replaced.
        Some(unsafe { Chunk::new(base, &*backed) })
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::unix::fs::{FileExt, MetadataExt};

    use exoscope_memory::{ReadPlan, View};
    use rustix::fs::{MemfdFlags, memfd_create};

    use super::*;

    const SIZE: u64 = 8 << 20;
    const WRITTEN: PhysAddr = PhysAddr(5 << 20);

    fn shared_ram() -> (File, MappedRam) {
        let file = File::from(memfd_create("ram", MemfdFlags::CLOEXEC).unwrap());
        file.set_len(SIZE).unwrap();
        file.write_all_at(&[7], WRITTEN.0).unwrap();
        let files = [RamFile::new(file.try_clone().unwrap()).unwrap()];
        (file, MappedRam::new(files.into(), &Layout::around_hole(&[SIZE], SIZE)))
    }

    #[test]
    fn reading_every_page_fills_no_hole() {
        let (file, ram) = shared_ram();
        let blocks = file.metadata().unwrap().blocks();
        let mut plan = ReadPlan::default();
        let view = View::new(&ram, &mut plan);
        let pages = (0..2 * SIZE).step_by(PAGE_SIZE as usize);
        assert_eq!(pages.map(|at| view.word::<u64>(PhysAddr(at % SIZE)).unwrap()).sum::<u64>(), 14);
        assert_eq!(file.metadata().unwrap().blocks(), blocks);
    }

    #[test]
    fn a_load_from_a_file_that_shrank_is_an_error_and_no_signal() {
        let (file, ram) = shared_ram();
        let mut plan = ReadPlan::default();
        let view = View::new(&ram, &mut plan);
        assert_eq!(
            (view.word(WRITTEN), view.word(WRITTEN), ram.health()),
            (Ok(7_u8), Ok(7_u8), Ok(()))
        );
        file.set_len(0).unwrap();
        assert_eq!(view.word(WRITTEN), Ok(0_u8));
        assert!(ram.health().unwrap_err().0.contains("shrank"));
    }
}
