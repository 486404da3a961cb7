//! `struct module`.

mod carve;
mod census;
mod memory;
mod symbols;
mod sysfs;
mod tree;

use std::fmt;

use exoscope_memory::{ReadError, VirtAddr};
use exoscope_types::{Integer, Member};

pub use self::census::{ModuleCensus, ModuleSighting, ModuleTable};
pub(crate) use self::memory::{BUILD_ID_LEN, BUILD_ID_NOTE};
pub use self::memory::{ModuleMemory, RegionKind};
use self::sysfs::SysfsLayout;
use crate::infer;
use crate::kernel::Layout;
use crate::list::ListLayout;
use crate::{GuestText, Kernel, Look, Missing, Walk};

/// A distribution builds about 7,000.
const MAX_MODULES: usize = 1 << 15;
/// `MODULE_NAME_LEN`.
const MAX_NAME: usize = 56;
const MAX_REGIONS: u64 = 16;

/// A kernel module.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Module {
    /// Its name.
    pub name: GuestText,
    /// The memory that it takes, in bytes.
    pub size: u64,
    /// How far it is through its life.
    pub state: ModuleState,
    /// Where its code starts.
    pub base: u64,
    /// The address of its `struct module`.
    pub address: u64,
}

/// How far a module is through its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ModuleState {
    /// It is in use.
    Live,
    /// It is running its initialisation.
    Loading,
    /// It is being removed.
    Unloading,
    /// It is being linked or freed, and `/proc/modules` leaves it out.
    Unformed,
}

impl fmt::Display for ModuleState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Live => "live",
            Self::Loading => "loading",
            Self::Unloading => "unloading",
            Self::Unformed => "unformed",
        })
    }
}

struct ModuleLayout {
    head: VirtAddr,
    list: ListLayout,
    link: u64,
    name: u64,
    state: Integer,
    states: Vec<(u64, ModuleState)>,
    /// Inference finds these only once a module is loaded.
    base: Option<Integer>,
    sizes: Vec<Integer>,
}

impl Layout for ModuleLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let head = kernel.symbols.require("modules")?;
        let module = kernel.structure("module")?;
        // Linux 6.4 split a module's memory into an array of regions. Its code comes first.
        let regions: Vec<Member<'_>> = match module.member("mem") {
            Some(mem) => {
                let array = mem.array()?;
                (0..array.len.clamp(1, MAX_REGIONS))
                    .map(|index| array.element(index))
                    .collect::<Result<_, _>>()?
            }
            None => ["core_layout", "init_layout"]
                .into_iter()
                .filter_map(|name| module.member(name))
                .collect(),
        };
        let (base, sizes) = match (regions.first(), module.integer("module_core")) {
            (Some(code), _) => {
                let sizes = regions.iter().map(|region| region.require("size")?.integer());
                (Some(code.require("base")?.integer()?), sizes.collect::<Result<_, _>>()?)
            }
            // Before Linux 4.5 the parts had no type of their own.
            (None, Ok(base)) => {
                (Some(base), vec![module.integer("core_size")?, module.integer("init_size")?])
            }
            (None, Err(lack)) if lack.is_unknown => (None, Vec::new()),
            (None, Err(lack)) => return Err(lack.into()),
        };
        let state = |(name, state)| Ok((kernel.types().enumerator("module_state", name)?, state));
        let states = [
            ("MODULE_STATE_COMING", ModuleState::Loading),
            ("MODULE_STATE_GOING", ModuleState::Unloading),
            ("MODULE_STATE_UNFORMED", ModuleState::Unformed),
        ];
        Ok(Self {
            head,
            list: *kernel.layout::<ListLayout>()?,
            link: module.offset("list")?,
            name: module.offset("name")?,
            state: module.integer("state")?,
            states: states.into_iter().map(state).collect::<Result<_, Missing>>()?,
            base,
            sizes,
        })
    }
}

/// The modules of a kernel, in one look.
pub struct Modules<'l, 'a> {
    look: &'l Look<'a>,
    layout: &'l ModuleLayout,
}

impl<'a> Look<'a> {
    /// Its modules, unless the kernel does not describe them.
    pub fn modules(&self) -> Result<Modules<'_, 'a>, Missing> {
        let (kernel, modules) =
            (self.kernel, Modules { look: self, layout: self.kernel.layout::<ModuleLayout>()? });
        if let (None, Some(sketch)) = (modules.layout.base, &kernel.knowledge.without_modules)
            && modules.has_any()
            && let Some(sketch) = infer::with_modules(self, sketch, kernel.knowledge.version)
            && kernel.later_types.set(sketch.finish(kernel.word())).is_ok()
        {
            return self.modules();
        }
        Ok(modules)
    }
}

impl Modules<'_, '_> {
    /// The modules on the list, the newest first.
    pub fn list(&self) -> Walk<Module> {
        let &ModuleLayout { head, list, link, .. } = self.layout;
        Walk::gather(|items| {
            list.walk(self.look, head, link, MAX_MODULES, items, |module| self.read(module))
        })
    }

    fn has_any(&self) -> bool {
        let in_sysfs = |sysfs: &SysfsLayout| !sysfs.walk(self.look).items.is_empty();
        !self.list().items.is_empty() || self.look.kernel.layout().is_ok_and(in_sysfs)
    }

    /// Whether a module that was seen earlier is still in use. One that is freed is first unformed.
    pub fn is_live(&self, module: &Module) -> bool {
        self.read(VirtAddr(module.address)).is_ok_and(|now| {
            (now.state, &now.name, now.base) == (ModuleState::Live, &module.name, module.base)
        })
    }

    /// The module whose `struct module` is at an address.
    pub fn read(&self, module: VirtAddr) -> Result<Module, ReadError> {
        let (look, layout) = (self.look, self.layout);
        let state = look.integer(module, layout.state)?;
        let add = |total: u64, &size| Ok(total.saturating_add(look.integer(module, size)?));
        Ok(Module {
            name: look.text(module + layout.name, MAX_NAME)?,
            size: layout.sizes.iter().try_fold(0, add)?,
            state: layout
                .states
                .iter()
                .find(|known| known.0 == state)
                .map_or(ModuleState::Live, |known| known.1),
            base: layout.base.map_or(Ok(0), |base| look.integer(module, base))?,
            address: module.0,
        })
    }
}
