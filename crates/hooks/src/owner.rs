//! The module to which some code belongs. Recent kernels keep a module's pages mapped after it has
//! gone, and give them to the next.

use std::hash::BuildHasher;

use exoscope_linux::{Look, Module, ModuleState, Modules, RegionKind};
use exoscope_memory::VirtAddr;
use foldhash::fast::FixedState;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Owner {
    address: VirtAddr,
    /// Of its name, and of where that code starts.
    hash: u64,
}

impl Owner {
    pub fn of(look: &Look<'_>, at: VirtAddr) -> Option<Self> {
        let modules = look.modules().ok()?;
        modules.list().items.iter().find_map(|module| Self::if_holding(&modules, module, at))
    }

    /// Whether it is still loaded, and still has code there.
    pub fn holds(self, look: &Look<'_>, at: VirtAddr) -> bool {
        let now = |modules: Modules<'_, '_>| {
            Self::if_holding(&modules, &modules.read(self.address).ok()?, at)
        };
        look.modules().ok().and_then(now) == Some(self)
    }

    fn if_holding(modules: &Modules<'_, '_>, module: &Module, at: VirtAddr) -> Option<Self> {
        let memory =
            modules.memory(module).ok().filter(|_| module.state != ModuleState::Unformed)?;
        let code = memory
            .of_kind(RegionKind::Text)
            .chain(memory.of_kind(RegionKind::Init))
            .find(|code| code.contains(&at))?;
        Some(Self {
            address: VirtAddr(module.address),
            hash: FixedState::default().hash_one((&module.name, code.start)),
        })
    }
}
