//! Reports modules that come and go.

use exoscope_linux::{Module, ModuleState, Modules};
use foldhash::HashSet;

use crate::Event;

#[derive(Default)]
pub(super) struct ModuleTracker {
    known: Vec<Module>,
    /// Those whose load a sweep has reported, and a breakpoint may yet catch.
    early: Vec<Module>,
}

impl ModuleTracker {
    pub fn take_baseline(&mut self, modules: &Modules<'_, '_>) {
        let all = modules.census().modules.into_iter().map(|sighting| sighting.module);
        self.known = all.filter(|module| module.state != ModuleState::Unformed).collect();
    }

    pub fn count(&self) -> usize {
        self.known.len()
    }

    pub fn note_load(&mut self, module: Module, events: &mut Vec<Event>) {
        let is_same = |other: &mut Module| other.name == module.name;
        if self.early.extract_if(.., is_same).count() == 0 {
            events.extend(self.known.extract_if(.., is_same).map(Event::ModuleUnload));
            self.known.insert(0, module.clone());
            events.push(Event::ModuleLoad(module));
        }
    }

    /// Any other has passed the breakpoint already.
    pub fn expect_only_loading(&mut self) {
        let is_loading = |module: &Module| {
            self.known
                .iter()
                .any(|now| now.address == module.address && now.state == ModuleState::Loading)
        };
        self.early.retain(is_loading);
    }

    pub fn compare(&mut self, modules: &Modules<'_, '_>) -> Vec<Event> {
        let mut walk = modules.list();
        walk.items.retain(|module| module.state != ModuleState::Unformed);
        if walk.items == self.known {
            return Vec::new();
        }
        let key = |module: &Module| (module.address, module.name.clone());
        let (before, now): (HashSet<_>, HashSet<_>) =
            (self.known.iter().map(key).collect(), walk.items.iter().map(key).collect());
        let mut events = Vec::new();
        let mut unlisted = Vec::new();
        for module in self.known.drain(..).filter(|module| !now.contains(&key(module))) {
            // One that has left the list but is still in use is hidden, not unloaded.
            if walk.damage.is_some() || modules.is_live(&module) {
                unlisted.push(module);
            } else {
                events.push(Event::ModuleUnload(module));
            }
        }
        let loaded = walk.items.iter().rev().filter(|module| !before.contains(&key(module)));
        self.early.retain(|module| now.contains(&key(module)));
        self.early.extend(loaded.clone().cloned());
        events.extend(loaded.cloned().map(Event::ModuleLoad));
        self.known = walk.items;
        self.known.extend(unlisted);
        events
    }
}
