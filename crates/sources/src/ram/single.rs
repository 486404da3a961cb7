//! Pages of RAM in files, each in a mapping of its own.

use std::ptr::NonNull;
use std::sync::Arc;

use exoscope_memory::{PAGE_SIZE, Page, PhysAddr, SinglePage, SinglePages};
use memmap2::MmapRaw;

use super::{Layout, RamFile};

pub(super) struct FilePages {
    pub files: Arc<[RamFile]>,
    pub layout: Layout,
}

struct FilePage(MmapRaw);

impl SinglePages for FilePages {
    fn map(&self, start: PhysAddr) -> Option<Box<dyn SinglePage>> {
        let (_, region) =
            self.layout.find(start).filter(|(_, region)| region.end() - start >= PAGE_SIZE)?;
        Some(Box::new(FilePage(self.files[region.block].map_page(region.offset_of(start)).ok()?)))
    }
}

impl SinglePage for FilePage {
    #[allow(unsafe_code)]
    fn copy(&self, at: PhysAddr, into: &mut [u8]) {
        let page = NonNull::new(self.0.as_mut_ptr()).expect("no mapping starts at zero");
        // SAFETY: the page is mapped for as long as `self` lives.
        unsafe { Page::new(page).copy(at, into) };
    }
}
