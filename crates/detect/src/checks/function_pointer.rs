//! A table of operations, or a list of callbacks, that leads to the wrong code.
//!
//! Whoever owns a table fills it with its own functions, or with those that it is linked to. So a
//! module may register what it likes, but its code is out of place in a table of the kernel's.

use exoscope_linux::{Look, Owner, RegionKind, Role, Slot, Unreadable};
use exoscope_memory::VirtAddr;
use foldhash::{HashMap, HashSet};

use super::places::Places;
use super::{Check, Observation, gaps, left_out};
use crate::archive::Notebook;
use crate::{CheckName, Finding};

/// A sysctl sets this member in Linux 5.10.
const VARIABLE: &str = "early_demux";
/// A rootkit redirects a few dozen.
const MAX_SUSPECTS: usize = 4096;

#[derive(Default)]
pub(super) struct FunctionPointers {
    /// What each operation in the kernel's own tables held when it was first found right.
    baseline: HashMap<VirtAddr, VirtAddr>,
    /// The values that have been found to be the start of a function of the kernel's.
    functions: HashSet<VirtAddr>,
    /// For each expected name, its address once it has been seen, or nothing if there is no such symbol.
    expected: HashMap<&'static str, Option<VirtAddr>>,
}

impl Check for FunctionPointers {
    fn save(&self, notebook: &Notebook) {
        notebook.write(CheckName::FunctionPointer.as_str(), &self.baseline);
    }

    fn restore(&mut self, _: &Look<'_>, notebook: &Notebook) {
        self.baseline = notebook.read(CheckName::FunctionPointer.as_str()).unwrap_or_default();
    }

    fn take_baseline(&mut self, look: &Look<'_>) {
        let _ = self.run(look);
    }

    fn run(&mut self, look: &Look<'_>) -> Result<Observation, Unreadable> {
        look.kernel.ensure_described()?;
        look.kernel.image()?;
        let (places, mut suspects, mut reported) =
            (Places::new(look), Vec::new(), HashSet::default());
        let faults = look.each_slot(&mut |slot| {
            if let Some(expected) = self
                .fault(&places, slot)
                .filter(|_| suspects.len() < MAX_SUSPECTS && reported.insert(slot.address))
            {
                suspects.push(redirected(&places, slot, &expected));
            }
        })?;
        // With a record of owners cut short, anybody's code may seem to be nobody's.
        let unknown_owners = places.gaps();
        let excess = (suspects.len() == MAX_SUSPECTS)
            .then(|| format!("the limit of {MAX_SUSPECTS} redirected pointers is reached"));
        suspects.retain(|_| unknown_owners.is_empty());
        Ok(Observation {
            suspects,
            gaps: [gaps(&faults.damage), unknown_owners, Vec::from_iter(excess)].concat(),
            limits: left_out(&faults.missing),
            is_delayed: false,
        })
    }
}

impl FunctionPointers {
    /// What the slot should hold, if it does not.
    fn fault(&mut self, places: &Places<'_, '_>, slot: &Slot<'_>) -> Option<String> {
        let is_fixed = slot.role == Role::Operation
            && matches!(places.look.kernel.image(), Ok(image) if image.whole.contains(&slot.address))
            && slot.member != VARIABLE;
        if let Some(&before) = self.baseline.get(&slot.address).filter(|_| is_fixed) {
            let name = || if before.is_null() { "nothing".into() } else { places.name(before) };
            return (before != slot.value).then(name);
        }
        // An older kernel may have that function in a sibling member.
        let expected =
            slot.expected.filter(|_| slot.role != Role::Operation || !slot.value.is_null());
        if let Some(name) =
            expected.filter(|&name| !self.is_as_expected(places.look, name, slot.value))
        {
            return Some(name.into());
        }
        let fault = if slot.value.is_null() || self.functions.contains(&slot.value) {
            None
        } else {
            self.stranger(places, slot)
        };
        if is_fixed && fault.is_none() {
            self.baseline.insert(slot.address, slot.value);
        }
        fault
    }

    fn is_as_expected(&mut self, look: &Look<'_>, name: &'static str, value: VirtAddr) -> bool {
        let symbols = &look.kernel.symbols;
        let known = self.expected.entry(name).or_insert_with(|| symbols.address(name));
        // Static functions in several files may share a name.
        if known.is_some_and(|known| known != value) && symbols.is_at(name, value) {
            *known = Some(value);
        }
        known.is_none_or(|known| known == value)
    }

    fn stranger(&mut self, places: &Places<'_, '_>, slot: &Slot<'_>) -> Option<String> {
        let is_table = slot.role == Role::Table;
        let thing = if is_table { "a table" } else { "a function" };
        let owner = places.owner(slot.value);
        match owner {
            Some(Owner::Kernel(RegionKind::Text))
                if !is_table && places.look.kernel.symbols.has_start(slot.value) =>
            {
                self.functions.insert(slot.value);
                return None;
            }
            Some(Owner::Kernel(RegionKind::ReadOnly | RegionKind::Data)) if is_table => {
                return None;
            }
            _ => {}
        }
        let is_right_kind = matches!(owner, Some(Owner::Module(_, kind)) if is_table != (kind == RegionKind::Text) || kind == RegionKind::Init);
        let module = places.module(slot.value).filter(|module| is_right_kind && !module.is_hidden);
        match (places.owner(slot.host), places.module(slot.host)) {
            (Some(Owner::Kernel(_)), _) => Some(format!("{thing} of the kernel's")),
            (_, Some(host))
                if module.is_some_and(|module| places.is_linked(&host.module, &module.module)) =>
            {
                None
            }
            (_, Some(host)) if !host.is_hidden => {
                Some(format!("{thing} of module {}, or of one that it uses", host.module.name))
            }
            // A table on the heap is judged by its functions.
            _ if module.is_some() || is_table && owner.is_none() => None,
            _ => Some(format!("{thing} of the kernel's or of a listed module")),
        }
    }
}

fn redirected(places: &Places<'_, '_>, slot: &Slot<'_>, expected: &str) -> Finding {
    let Slot { address, value, member, .. } = *slot;
    let subject = places.look.describe_subject(slot.subject);
    let mut target = if value.is_null() { "nothing".into() } else { places.name(value) };
    if places.module(value).is_some_and(|module| module.is_hidden) {
        target += ", which is hidden";
    }
    let summary = format!("{member} of {subject} leads to {target}");
    let place = places.owner(address).map_or("on the heap".into(), |_| places.name(address));
    let evidence =
        format!("{address} ({place}) holds {value} ({target}); it should hold {expected}");
    let finding =
        Finding::new(places.look.kernel, CheckName::FunctionPointer, address, summary, evidence)
            .text("subject", subject.as_str())
            .text("member", member)
            .address("address", address)
            .address("target", value)
            .text("target_name", target.as_str())
            .text("expected", expected);
    let owner = places.module(value).filter(|module| !module.is_hidden);
    owner.into_iter().fold(finding, |finding, owner| {
        finding.identity(format!("{member} of {subject} by {}", places.identity(owner)))
    })
}
