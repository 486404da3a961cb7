//! Finds modules that no table has, by the `struct module` in their memory.

use exoscope_memory::{PAGE_SIZE, VirtAddr};

use super::memory::MemoryLayout;
use super::{MAX_MODULES, Module, ModuleState, Modules, RegionKind};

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
            .collect();
        owned.sort_unstable_by_key(|region| region.start);
        let is_owned = |page: VirtAddr| {
            let after = owned.partition_point(|region| region.start < page + PAGE_SIZE);
            after > 0 && owned[after - 1].end > page
        };
        let mappings = kernel.page_tables.mappings(look.space.view(), image.module_area.clone());
        let pages = (mappings.iter().filter(|mapping| mapping.writable)).flat_map(|mapping| {
            (0..mapping.len / PAGE_SIZE).map(|page| mapping.start + page * PAGE_SIZE)
        });

        let (mut found, mut words) = (Vec::<Module>::new(), [[0; 8]; PAGE_SIZE as usize / 8]);
        for page in pages.filter(|&page| !is_owned(page)).take(MAX_PAGES) {
            if look.space.read(page, words.as_flattened_mut()).is_err() {
                continue;
            }
            for (place, word) in (0..).step_by(8).map(|offset| page + offset).zip(words) {
                let module = VirtAddr(u64::from_le_bytes(word));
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
