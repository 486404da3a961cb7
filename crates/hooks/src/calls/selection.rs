//! Sets of system calls, and the functions that start them.

use exoscope_memory::VirtAddr;
use foldhash::HashSet;

use super::nearest;
use super::table::{CALLS, Call, Way};

const GROUPS: [&str; 9] =
    ["file", "process", "network", "signal", "memory", "desc", "creds", "module", "all"];

/// A set of system calls.
#[derive(Clone, Debug)]
pub struct Selection {
    /// For each of [`CALLS`].
    choices: Vec<Choice>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Choice {
    Out,
    InGroup,
    Named,
}

/// A name that is neither a system call nor a group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnknownName {
    /// The name, without the blanks around it.
    pub name: String,
    /// What may have been meant, best first.
    pub nearest: Vec<String>,
}

/// A kernel function that starts a system call.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    /// Its first instruction.
    pub address: VirtAddr,
    /// The name of the call, for messages.
    pub call: &'static str,
    pub(super) way: &'static Way,
}

impl Selection {
    /// Takes names and groups, in any letter case and with any blanks around them.
    ///
    /// The groups are strace's `file`, `process`, `network`, `signal`, `memory`, `desc` and
    /// `creds`, and also `module` and `all`, each with or without `%`. An i386 name selects every
    /// call that does the same job: `mmap2` is the same as `mmap`.
    pub fn new(names: &[String]) -> Result<Self, UnknownName> {
        let mut choices = vec![Choice::Out; CALLS.len()];
        for given in names {
            let name = given.trim().to_ascii_lowercase();
            let group = name.strip_prefix('%').unwrap_or(&name);
            if GROUPS.contains(&group) {
                for (choice, call) in choices.iter_mut().zip(CALLS.iter()) {
                    if group == "all" || call.groups.contains(&group) {
                        *choice = Choice::InGroup.max(*choice);
                    }
                }
            } else if let Some(way) = ways().find(|way| way.name == name) {
                choices[way.call] = Choice::Named;
            } else {
                let bare = name.rsplit_once("sys_").map_or(group, |(_, bare)| bare);
                let mut nearest = nearest(bare, ways().map(|way| way.name).chain(GROUPS));
                let groups = nearest.iter_mut().filter(|name| GROUPS.contains(&name.as_str()));
                groups.for_each(|group| group.insert(0, '%'));
                return Err(UnknownName { name: given.trim().into(), nearest });
            }
        }
        Ok(Self { choices })
    }

    /// One entry for each distinct address to trap, the 64-bit ones first, and the calls that were
    /// named one by one but that this kernel has no function for.
    pub fn entries(
        &self,
        address_of: impl Fn(&str) -> Option<VirtAddr>,
    ) -> (Vec<Entry>, Vec<&'static str>) {
        let mut entries = Vec::new();
        for way in ways() {
            if self.has(way) || way.sub_calls().any(|(_, sub_call)| self.has(sub_call)) {
                let addresses = way.symbols.iter().filter_map(|symbol| address_of(symbol));
                let call = CALLS[way.call].name;
                entries.extend(addresses.map(|address| Entry { address, call, way }));
            }
        }
        let is_found = |call: &Call| entries.iter().any(|entry| entry.call == call.name);
        let lacking = (CALLS.iter().zip(&self.choices))
            .filter(|&(call, &choice)| choice == Choice::Named && !is_found(call))
            .map(|(call, _)| call.name)
            .collect();
        // A call without arguments has one function under both names.
        entries.sort_by_key(|entry| entry.way.is_i386);
        let mut seen = HashSet::default();
        entries.retain(|entry| seen.insert(entry.address));
        (entries, lacking)
    }

    pub(super) fn has(&self, way: &Way) -> bool {
        self.choices[way.call] != Choice::Out
    }
}

fn ways() -> impl Iterator<Item = &'static Way> {
    CALLS.iter().flat_map(|call| &call.ways)
}
