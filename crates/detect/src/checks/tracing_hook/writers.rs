//! Tells which BPF programs can write to a process's memory.

use exoscope_memory::VirtAddr;
use foldhash::{HashMap, HashSet};

use crate::checks::places::Places;

/// Its address and its id.
type Program = (VirtAddr, u32);

/// A program's instructions never change, so each is read once while it is in use.
#[derive(Default)]
pub(super) struct Writers {
    known: HashMap<Program, bool>,
    earlier: HashMap<Program, bool>,
}

impl Writers {
    pub fn start_look(&mut self) {
        self.earlier = std::mem::take(&mut self.known);
    }

    pub fn writes(&mut self, places: &Places<'_, '_>, program: Program) -> bool {
        let known = self.known.get(&program).or_else(|| self.earlier.get(&program)).copied();
        let writes =
            known.or_else(|| places.afford(|| places.look.writes_user_memory(program.0).ok()));
        self.known.extend(writes.map(|writes| (program, writes)));
        writes == Some(true)
    }

    /// Whether its tail calls lead to a writer. Their tables can change at any time.
    pub fn leads_to_one(&mut self, places: &Places<'_, '_>, first: Program) -> bool {
        let (mut open, mut seen) = (vec![first], HashSet::default());
        while let Some((caller, _)) = open.pop() {
            let callees = places.afford(|| places.look.tail_callees(caller).ok());
            for callee in callees.into_iter().flatten().filter(|&callee| seen.insert(callee)) {
                if self.writes(places, callee) {
                    return true;
                }
                open.push(callee);
            }
        }
        false
    }
}
