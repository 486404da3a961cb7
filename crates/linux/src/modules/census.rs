//! Every module that any of the kernel's three records of them knows, or that memory still holds.

use std::fmt;

use exoscope_memory::VirtAddr;
use foldhash::HashMap;

use super::sysfs::SysfsLayout;
use super::tree::TreeLayout;
use super::{MAX_MODULES, Module, ModuleState, Modules};
use crate::{Damage, Missing};

/// A place where the kernel records its modules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ModuleTable {
    /// The list from which `/proc/modules` is made.
    List,
    /// The objects behind `/sys/module`.
    Sysfs,
    /// The tree of the modules' memory.
    AddressTree,
}

impl ModuleTable {
    /// All three.
    pub const ALL: [Self; 3] = [Self::List, Self::Sysfs, Self::AddressTree];
}

impl fmt::Display for ModuleTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::List => "the module list",
            Self::Sysfs => "sysfs",
            Self::AddressTree => "the module address tree",
        })
    }
}

/// A module, and where it was seen.
#[derive(Clone, Debug)]
pub struct ModuleSighting {
    /// The module.
    pub module: Module,
    seen: [bool; 3],
}

impl ModuleSighting {
    /// A module that is in no table.
    pub fn nowhere(module: Module) -> Self {
        Self { module, seen: [false; 3] }
    }

    /// Whether this table has it. The list does not show a module that says it is unformed.
    pub fn is_in(&self, table: ModuleTable) -> bool {
        self.seen[table as usize]
            && (table, self.module.state) != (ModuleTable::List, ModuleState::Unformed)
    }
}

/// The three tables side by side. They are read in turn, so on a running guest they may differ.
#[derive(Clone, Debug)]
pub struct ModuleCensus {
    /// Each module that some table has, and then those that none has.
    pub modules: Vec<ModuleSighting>,
    /// The tables that could not be read to their end.
    pub damage: Vec<(ModuleTable, Damage)>,
    /// The tables that this kernel does not have or describe.
    pub absent: Vec<(ModuleTable, Missing)>,
}

impl ModuleCensus {
    /// The tables that were read whole and should have had this module, but do not.
    ///
    /// A module joins the list and the tree while unformed, and sysfs only afterwards, while it
    /// loads. It leaves in the opposite order.
    pub fn missing_from(&self, sighting: &ModuleSighting) -> Vec<ModuleTable> {
        let expected: &[ModuleTable] = match sighting.module.state {
            ModuleState::Live => &ModuleTable::ALL,
            ModuleState::Unformed if !sighting.is_in(ModuleTable::Sysfs) => &[],
            _ => &[ModuleTable::List, ModuleTable::AddressTree],
        };
        let is_whole = |table| {
            self.damage.iter().all(|other| other.0 != table)
                && self.absent.iter().all(|other| other.0 != table)
        };
        expected
            .iter()
            .copied()
            .filter(|&table| !sighting.is_in(table) && is_whole(table))
            .collect()
    }
}

impl Modules<'_, '_> {
    /// Reads all three tables.
    pub fn census(&self) -> ModuleCensus {
        let (look, kernel) = (self.look, self.look.kernel);
        let listed = self.list();
        let mut by_address: HashMap<VirtAddr, usize> = listed
            .items
            .iter()
            .enumerate()
            .map(|(index, module)| (VirtAddr(module.address), index))
            .collect();
        let mut census = ModuleCensus {
            modules: listed
                .items
                .into_iter()
                .map(|module| ModuleSighting { module, seen: [true, false, false] })
                .collect(),
            damage: Vec::from_iter(listed.damage.map(|damage| (ModuleTable::List, damage))),
            absent: Vec::new(),
        };
        let others = [
            (ModuleTable::Sysfs, kernel.layout::<SysfsLayout>().map(|layout| layout.walk(look))),
            (
                ModuleTable::AddressTree,
                kernel.layout::<TreeLayout>().map(|layout| layout.walk(look)),
            ),
        ];
        for (table, walk) in others {
            let walk = match walk {
                Ok(walk) => walk,
                Err(missing) => {
                    census.absent.push((table, missing));
                    continue;
                }
            };
            let modules = &mut census.modules;
            let mut record = |address| {
                let index = *by_address.get(&address).unwrap_or(&modules.len());
                if index == modules.len() {
                    if index >= MAX_MODULES {
                        return Err(Damage::TooLong(MAX_MODULES));
                    }
                    modules.push(ModuleSighting::nowhere(self.read(address)?));
                    by_address.insert(address, index);
                }
                modules[index].seen[table as usize] = true;
                Ok(())
            };
            let damage = walk
                .items
                .into_iter()
                .fold(walk.damage, |damage, address| damage.or(record(address).err()));
            census.damage.extend(damage.map(|damage| (table, damage)));
        }
        let carved = self.carve(census.modules.iter().map(|seen| &seen.module));
        let unknown =
            carved.into_iter().filter(|module| !by_address.contains_key(&VirtAddr(module.address)));
        census.modules.extend(unknown.map(ModuleSighting::nowhere));
        census
    }
}
