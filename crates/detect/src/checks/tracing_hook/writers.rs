//! Tells which BPF programs can write to a process's memory.

use exoscope_linux::{Missing, Unreadable};
use exoscope_memory::VirtAddr;
use foldhash::{HashMap, HashSet};

use crate::checks::places::Places;

/// As many programs as a guest may have.
const MAX_CALLEES: usize = 1 << 18;

/// Its address and its id.
type Program = (VirtAddr, u32);

/// A program's instructions never change, so each is read once while it is in use.
#[derive(Default)]
pub(super) struct Writers {
    known: HashMap<Program, bool>,
    earlier: HashMap<Program, bool>,
    /// The tables of tail calls that lead to no writer, in this look.
    harmless: HashSet<VirtAddr>,
    callees: usize,
    /// What this look could not read, and what the kernel does not describe.
    pub gap: Option<String>,
    pub missing: Option<Missing>,
}

impl Writers {
    pub fn start_look(&mut self) {
        *self = Self { earlier: std::mem::take(&mut self.known), ..Self::default() };
    }

    pub fn writes(&mut self, places: &Places<'_, '_>, program: Program) -> bool {
        let known = self.known.get(&program).or_else(|| self.earlier.get(&program)).copied();
        let writes =
            known.or_else(|| self.read(places, || places.look.writes_user_memory(program.0)));
        self.known.extend(writes.map(|writes| (program, writes)));
        writes == Some(true)
    }

    /// Whether its tail calls lead to a writer.
    pub fn leads_to_one(&mut self, places: &Places<'_, '_>, first: VirtAddr) -> bool {
        let (look, mut open, mut seen) = (places.look, vec![first], HashSet::default());
        while let Some(caller) = open.pop() {
            for table in self.read(places, || look.tail_tables(caller)).unwrap_or_default() {
                if self.harmless.contains(&table) || !seen.insert(table) {
                    continue;
                }
                if self.callees > MAX_CALLEES {
                    self.gap = Some(format!(
                        "tail calls lead to more than the limit of {MAX_CALLEES} programs"
                    ));
                    return false;
                }
                let callees = self.read(places, || look.tail_callees(table)).unwrap_or_default();
                self.callees += callees.len();
                if callees.iter().any(|&callee| self.writes(places, callee)) {
                    return true;
                }
                open.extend(callees.iter().map(|callee| callee.0));
            }
        }
        self.harmless.extend(seen);
        false
    }

    fn read<T>(
        &mut self,
        places: &Places<'_, '_>,
        job: impl FnOnce() -> Result<T, Unreadable>,
    ) -> Option<T> {
        match places.afford(|| Some(job()))? {
            Ok(value) => return Some(value),
            Err(Unreadable::Missing(missing)) => self.missing = Some(missing),
            Err(Unreadable::Memory(error)) => {
                self.gap = Some(format!("a BPF program cannot be read: {error}"))
            }
        }
        None
    }
}
