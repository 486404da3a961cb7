//! Breakpoints, single steps and accesses to pages.

mod listen;
mod record;
mod registry;

use std::collections::{BTreeMap, HashMap};

use exoscope::internal::bare::{Control, Descent, Role, VirtAddr};

use self::record::{Callback, Event, Free};
use crate::access::PAGE;
use crate::failure::{Failure, Outcome};
use crate::instance::Instance;

/// With more, the earlier ones are forgotten.
const MAX_TRANSLATIONS: usize = 1 << 16;

/// What a program has registered.
#[derive(Default)]
pub struct Events {
    interrupt: Option<Event>,
    /// By vCPU.
    steps: BTreeMap<u32, Event>,
    /// By frame.
    pages: HashMap<u64, Event>,
    generic: Vec<Event>,
    postponed: Vec<Postponed>,
    /// While a callback runs: the events that are to be freed after it.
    to_free: Option<Vec<(Event, Free)>>,
    /// By frame. QEMU needs a virtual address for a breakpoint that is written at a physical one.
    roles: HashMap<u64, Role>,
}

/// An event that comes back after some steps.
struct Postponed {
    event: Event,
    vcpu: u32,
    steps: u64,
    instead: Option<Callback>,
}

impl Events {
    pub fn note_translation(&mut self, address: u64, descent: &Descent) {
        if self.roles.len() >= MAX_TRANSLATIONS {
            self.roles.clear();
        }
        let frame = descent.at.0 / PAGE;
        if descent.is_executable {
            self.roles.insert(frame, Role::Code(VirtAddr(address - address % PAGE)));
        } else {
            // Code has an alias that is data.
            self.roles.entry(frame).or_insert(Role::Data);
        }
    }

    pub fn is_in_callback(&self) -> bool {
        self.to_free.is_some()
    }

    /// What a frame has been translated as.
    pub fn role_of_page(&self, frame: u64) -> Option<Role> {
        self.roles.get(&frame).copied()
    }
}

impl Instance {
    fn events(&mut self) -> Outcome<(&mut Events, &mut Control)> {
        let both = self.events.as_mut().zip(self.control.as_mut());
        both.ok_or_else(|| Failure::loud("events need the flag VMI_INIT_EVENTS"))
    }
}
