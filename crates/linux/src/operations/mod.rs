//! The tables of operations and the lists of callbacks through which the kernel finds its code.

mod callbacks;
mod file_systems;
mod network;
mod proc_tree;
mod tables;

use exoscope_memory::{ReadError, VirtAddr};
use exoscope_types::Integer;
use foldhash::HashSet;

use self::tables::{TableKind, Tables};
use crate::hooks::Fault;
use crate::{Damage, Look, Missing};

/// The most that one list or tree may hold. A host of containers has some 100,000 entries in `/proc`.
const MAX_ENTRIES: usize = 1 << 20;
const MAX_NAME: usize = 64;

/// A pointer through which the kernel finds code.
#[derive(Clone, Copy)]
pub struct Slot<'k> {
    /// Where it lies.
    pub address: VirtAddr,
    /// What it holds.
    pub value: VirtAddr,
    /// What that should be.
    pub role: Role,
    /// An address of whoever fills it in. On the heap, that may be anybody.
    pub host: VirtAddr,
    /// What it belongs to.
    pub subject: Subject,
    /// Its name there.
    pub member: &'k str,
    /// The symbol that it holds in every kernel which has that symbol.
    pub expected: Option<&'static str>,
}

/// What a [`Slot`] is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// A function in a table of operations, which does not change once it is in use.
    Operation,
    /// A function that was registered.
    Callback,
    /// A table of operations.
    Table,
}

/// What a [`Slot`] belongs to.
#[derive(Clone, Copy)]
pub enum Subject {
    /// Something that these words describe.
    Fixed(&'static str),
    /// Something of this kind, whose name is at this address.
    Named(&'static str, VirtAddr),
    /// The entry of `/proc` at this address.
    ProcEntry(VirtAddr),
}

/// What a visit of every [`Slot`] could not read.
#[derive(Default)]
pub struct SlotFaults {
    /// The records that could not be read to their end.
    pub damage: Vec<(&'static str, Damage)>,
    /// The records that this kernel has, but does not describe.
    pub missing: Vec<(&'static str, Missing)>,
}

struct Visitor<'l, 'a> {
    look: &'l Look<'a>,
    tables: &'l Tables,
    visited: HashSet<VirtAddr>,
    visit: &'l mut dyn FnMut(&Slot<'_>),
}

/// Where a pointer lies, and what is known of it beforehand.
#[derive(Clone, Copy)]
struct Place<'k> {
    address: VirtAddr,
    host: VirtAddr,
    subject: Subject,
    member: &'k str,
    expected: Option<&'static str>,
}

impl<'k> Place<'k> {
    fn new(address: VirtAddr, subject: Subject, member: &'k str) -> Self {
        Self { address, host: address, subject, member, expected: None }
    }
}

impl Visitor<'_, '_> {
    fn report(&mut self, place: Place<'_>, value: VirtAddr, role: Role) {
        let Place { address, host, subject, member, expected } = place;
        (self.visit)(&Slot { address, value, role, host, subject, member, expected });
    }

    fn callback(&mut self, place: Place<'_>) -> Result<(), ReadError> {
        self.look.follow(place.address).map(|value| self.report(place, value, Role::Callback))
    }

    /// Visits a pointer to a table, and then that table. Returns the pointer.
    fn table(&mut self, place: Place<'_>, kind: TableKind) -> Result<VirtAddr, ReadError> {
        let table = self.look.follow(place.address)?;
        self.report(place, table, Role::Table);
        self.operations(table, kind, place.subject).map(|()| table)
    }

    /// Visits each function of a table, once in a look.
    fn operations(
        &mut self,
        table: VirtAddr,
        kind: TableKind,
        subject: Subject,
    ) -> Result<(), ReadError> {
        if table.is_null() || !self.visited.insert(table) {
            return Ok(());
        }
        let (look, tables) = (self.look, self.tables);
        let (layout, known) = (tables.layout(kind), tables.known(table));
        let record = look.space.record(table, &layout.span);
        for (member, offset) in &layout.functions {
            let expected = known
                .and_then(|known| known.iter().find(|pair| pair.0 == member))
                .map(|pair| pair.1);
            let place = Place { expected, ..Place::new(table + *offset, subject, member) };
            self.report(
                place,
                VirtAddr(
                    look.field(
                        &record,
                        Integer { offset: *offset, size: look.kernel.word() as u8 },
                    )?,
                ),
                Role::Operation,
            );
        }
        Ok(())
    }
}

impl Look<'_> {
    /// Visits the pointers that rootkits redirect.
    pub fn each_slot(&self, visit: &mut dyn FnMut(&Slot<'_>)) -> Result<SlotFaults, Missing> {
        let tables = self.kernel.layout::<Tables>()?;
        let mut visitor = Visitor { look: self, tables, visited: HashSet::default(), visit };
        let outcomes = [
            ("the well-known tables", visitor.known_tables()),
            ("the tree of /proc", visitor.proc_tree()),
            ("the list of file systems", visitor.file_systems()),
            ("the list of protocols", visitor.protocols()),
            ("the handlers of packets", visitor.packet_handlers()),
            ("the netfilter hooks", visitor.netfilter_hooks()),
            ("the list of terminal drivers", visitor.terminals()),
            ("the notifier chains", visitor.notifiers()),
            ("the security hooks", visitor.security_hooks()),
            ("the list of binary formats", visitor.binary_formats()),
        ];
        let mut faults = SlotFaults::default();
        for (record, outcome) in outcomes {
            match outcome {
                Ok(()) => {}
                // The kernel was built without.
                Err(Fault::Missing(Missing::Mechanism(_))) => {}
                Err(Fault::Missing(missing)) => faults.missing.push((record, missing)),
                Err(Fault::Damage(damage)) => faults.damage.push((record, damage)),
            }
        }
        Ok(faults)
    }

    /// A subject in words, with the guest's text escaped.
    pub fn describe_subject(&self, subject: Subject) -> String {
        match subject {
            Subject::Fixed(words) => words.into(),
            Subject::Named(kind, name) => {
                format!("{kind} {}", self.text(name, MAX_NAME).unwrap_or_default())
            }
            Subject::ProcEntry(entry) => self.proc_path(entry),
        }
    }
}
