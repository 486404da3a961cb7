//! Finds modules that no table has, by the `struct module` in their memory.

use exoscope_memory::{Mapping, PAGE_SIZE, VirtAddr};

use super::memory::MemoryLayout;
use super::{MAX_MODULES, Module, ModuleState, Modules, RegionKind};
use crate::look::little_endian;

/// A healthy kernel has next to no data among its modules that is not theirs.
const MAX_PAGES: usize = 16 << 10;

impl Modules<'_, '_> {
    /// The live modules in those writable pages of the module area that none of `known` owns.
    pub(super) fn carve<'m>(&self, known: impl Iterator<Item = &'m Module>) -> Vec<Module> {
        let (look, kernel) = (self.look, self.look.kernel);
        let (Ok(layout), Ok(image)) = (kernel.layout::<MemoryLayout>(), kernel.image()) else {
            return Vec::new();
        };
        let mut owned: Vec<_> = known
            .filter_map(|module| self.memory(module).ok())
            .flat_map(|memory| memory.regions.into_iter().map(|(_, region)| region))
            .chain([image.whole.clone()])
            .collect();
        owned.sort_unstable_by_key(|region| region.start);
        let is_owned = |page: VirtAddr| {
            let after = owned.partition_point(|region| region.start < page + PAGE_SIZE);
            after > 0 && owned[after - 1].end > page
        };
        // Without symbols, the end of the image's data is not known. But it lies in one piece.
        let is_of_image = |mapping: &Mapping| {
            look.image_frame(mapping.start) == Ok(mapping.physical) && !kernel.has_foreign_frames()
        };
        let mappings = kernel.page_tables.mappings(look.space.view(), look.module_area());
        let pages = (mappings.iter().filter(|mapping| mapping.writable && !is_of_image(mapping)))
            .flat_map(|mapping| {
                (0..mapping.len / PAGE_SIZE).map(|page| mapping.start + page * PAGE_SIZE)
            });

        let (mut found, mut bytes) = (Vec::<Module>::new(), [0; PAGE_SIZE as usize]);
        for page in pages.filter(|&page| !is_owned(page)).take(MAX_PAGES) {
            if look.space.read(page, &mut bytes).is_err() {
                continue;
            }
            for (place, word) in
                (0..).map(|index| look.slot(page, index)).zip(bytes.chunks(kernel.word() as usize))
            {
                let module = VirtAddr(little_endian(word));
                if layout.self_pointers.iter().any(|member| module + member.offset == place)
                    && found.len() < MAX_MODULES
                    && found.last().is_none_or(|last| last.address != module.0)
                {
                    found.extend(self.read(module).ok().filter(|module| self.holds_itself(module)));
                }
            }
        }
        found
    }

    /// One that is being freed, or that failed to load, is no longer live.
    fn holds_itself(&self, module: &Module) -> bool {
        module.state == ModuleState::Live
            && self.memory(module).is_ok_and(|memory| {
                let mut data = memory.of_kind(RegionKind::Data);
                data.any(|region| region.contains(&VirtAddr(module.address)))
            })
    }
}
