//! A module that is missing from the module list, sysfs or the module address tree.

use exoscope_linux::{Look, Module, ModuleSighting, ModuleTable, Unreadable};
use exoscope_memory::VirtAddr;
use foldhash::HashSet;

use super::{Check, Observation, gaps, left_out, series};
use crate::archive::{Notebook, StoredModule};
use crate::{CheckName, Finding};

#[derive(Default)]
pub(super) struct HiddenModule {
    /// Those seen last time. One that leaves every table, yet is still in use, is hidden too.
    known: Vec<Module>,
}

impl Check for HiddenModule {
    fn save(&self, notebook: &Notebook) {
        let stored = |module: &Module| (module.address, module.base);
        notebook.write(
            CheckName::HiddenModule.as_str(),
            &Vec::<StoredModule>::from_iter(self.known.iter().map(stored)),
        );
    }

    fn restore(&mut self, look: &Look<'_>, notebook: &Notebook) {
        let stored: Vec<StoredModule> =
            notebook.read(CheckName::HiddenModule.as_str()).unwrap_or_default();
        let read = |(address, base)| {
            look.modules().ok()?.read(VirtAddr(address)).ok().filter(|module| module.base == base)
        };
        self.known = stored.into_iter().filter_map(read).collect();
    }

    fn run(&mut self, look: &Look<'_>) -> Result<Observation, Unreadable> {
        let modules = look.modules()?;
        let mut census = modules.census();
        let seen: HashSet<u64> = census.modules.iter().map(|seen| seen.module.address).collect();
        let vanished = self
            .known
            .drain(..)
            .filter(|module| !seen.contains(&module.address) && modules.is_live(module));
        census.modules.extend(vanished.map(ModuleSighting::nowhere));
        self.known.extend(census.modules.iter().map(|seen| seen.module.clone()));
        let suspects = census.modules.iter().filter_map(|sighting| {
            let missing = census.missing_from(sighting);
            (!missing.is_empty()).then(|| hidden(look, sighting, &missing))
        });
        Ok(Observation {
            is_delayed: false,
            suspects: suspects.collect(),
            gaps: gaps(&census.damage),
            limits: left_out(&census.absent),
        })
    }
}

fn hidden(look: &Look<'_>, sighting: &ModuleSighting, missing: &[ModuleTable]) -> Finding {
    let module = &sighting.module;
    let (name, address, base) = (&module.name, VirtAddr(module.address), VirtAddr(module.base));
    let missing = series(missing);
    let present = series(ModuleTable::ALL.into_iter().filter(|&table| sighting.is_in(table)));
    let summary = format!("module {name} is hidden from {missing}");
    let evidence = format!(
        "{name} at {address} is {}, with {} bytes and code at {base}; missing from {missing}; found in {present}",
        module.state, module.size
    );
    Finding::new(look.kernel, CheckName::HiddenModule, address, summary, evidence)
        .text("name", name.clone())
        .address("address", address)
        .address("base", base)
        .number("size", module.size)
        .text("missing_from", missing.as_str())
}
