//! A module that is missing from the module list, sysfs or the module address tree.

use exoscope_linux::{Look, ModuleSighting, ModuleTable, Unreadable};
use exoscope_memory::VirtAddr;

use super::{Check, Observation, gaps, series};
use crate::{CheckName, Finding};

#[derive(Default)]
pub(super) struct HiddenModule;

impl Check for HiddenModule {
    fn run(&mut self, look: &Look<'_>) -> Result<Observation, Unreadable> {
        let census = look.modules()?.census();
        let suspects = census.modules.iter().filter_map(|sighting| {
            let missing = census.missing_from(sighting);
            (!missing.is_empty()).then(|| hidden(look, sighting, &missing))
        });
        let limits =
            census.absent.iter().map(|(table, missing)| format!("{table} is left out: {missing}"));
        Ok(Observation {
            suspects: suspects.collect(),
            gaps: gaps(&census.damage),
            limits: limits.collect(),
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
    Finding::rootkit(look.kernel, CheckName::HiddenModule, address, summary, evidence)
        .text("name", name.clone())
        .address("address", address)
        .address("base", base)
        .number("size", module.size)
        .text("missing_from", missing.as_str())
}
