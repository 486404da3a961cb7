//! Reports modules that come and go.

use exoscope_linux::{Module, ModuleState, Modules};
use foldhash::HashSet;

use crate::Event;

#[derive(Default)]
pub(super) struct ModuleTracker {
    known: Vec<Module>,
}

impl ModuleTracker {
    pub fn take_baseline(&mut self, modules: &Modules<'_, '_>) {
        let all = modules.census().modules.into_iter().map(|sighting| sighting.module);
        self.known = all.filter(|module| module.state != ModuleState::Unformed).collect();
    }

    pub fn count(&self) -> usize {
        self.known.len()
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
        events.extend(loaded.cloned().map(Event::ModuleLoad));
        self.known = walk.items;
        self.known.extend(unlisted);
        events
    }
}
