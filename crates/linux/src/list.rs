//! `struct list_head`, and the result of any walk.

use std::ops::Range;

use exoscope_memory::{ReadError, Record, VirtAddr};
use exoscope_types::Integer;

use crate::kernel::Layout;
use crate::{Kernel, Look, Missing};

/// What a walk could read, and why it stopped if it did not finish.
#[derive(Clone, Debug)]
pub struct Walk<T> {
    /// The entries that were read.
    pub items: Vec<T>,
    /// What cut the walk short. On a running guest, a fresh look usually gets past it.
    pub damage: Option<Damage>,
}

/// What stops a walk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Damage {
    /// A link is not matched by the link back, which is also how a loop at rest shows.
    #[error("{from} links to {to}, which does not link back (a loop or a broken link)")]
    BrokenLink {
        /// The node that holds the link.
        from: VirtAddr,
        /// The node that it names.
        to: VirtAddr,
    },
    /// The walk was led into another list while the guest changed this one.
    #[error("it comes round to {0} again, and never to its head")]
    Ring(VirtAddr),
    /// A structure holds what the kernel never puts there.
    #[error("the structure at {0} is malformed")]
    Malformed(VirtAddr),
    /// A pointer leads nowhere.
    #[error("{}: {}", verdict(.0), .0)]
    WildPointer(#[from] ReadError),
    /// There are more entries than any real guest has.
    #[error("it has more than the limit of {0} entries")]
    TooLong(usize),
}

/// A cut-off or filtered image lacks pages that sound pointers lead to.
fn verdict(error: &ReadError) -> &'static str {
    match error {
        ReadError::Unmapped(_) => "a pointer is wild",
        ReadError::Absent(_) => "a page is absent",
    }
}

impl Damage {
    /// The warning for a table that has this damage.
    pub fn in_table(self, table: impl std::fmt::Display) -> String {
        format!("{table} cannot be read to the end: {self}")
    }
}

impl<T> Walk<T> {
    /// Runs `fill`, and keeps what it gathered even if it fails.
    #[inline]
    pub(crate) fn gather(fill: impl FnOnce(&mut Vec<T>) -> Result<(), Damage>) -> Self {
        let mut items = Vec::new();
        let damage = fill(&mut items).err();
        Self { items, damage }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct ListLayout {
    next: Integer,
    previous: Integer,
}

impl Layout for ListLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let head = kernel.structure("list_head")?;
        Ok(Self { next: head.integer("next")?, previous: head.integer("prev")? })
    }
}

impl ListLayout {
    /// Adds to `items`, up to `limit`, what `read` makes of each structure that is linked at `link`.
    pub fn walk<T>(
        self,
        look: &Look<'_>,
        head: VirtAddr,
        link: u64,
        limit: usize,
        items: &mut Vec<T>,
        mut read: impl FnMut(VirtAddr) -> Result<T, ReadError>,
    ) -> Result<(), Damage> {
        self.embedded(link, &[]).walk(look, head, limit, items, |record| read(record.address))
    }

    /// This list as it runs through structures of which the members at `offsets` are read.
    pub fn embedded(self, link: u64, offsets: &[u64]) -> EmbeddedList {
        let [next, previous] = [self.next, self.previous]
            .map(|member| Integer { offset: link + member.offset, ..member });
        let all = || offsets.iter().copied().chain([next.offset, previous.offset]);
        let fields = all().min().unwrap_or(0)..all().max().unwrap_or(0) + size_of::<u64>() as u64;
        EmbeddedList { link, next, previous, fields }
    }
}

impl Look<'_> {
    /// Visits each structure of the list at `head`, in which they are linked at `link`.
    pub fn each_listed(
        &self,
        head: VirtAddr,
        link: u64,
        limit: usize,
        visit: impl FnMut(VirtAddr) -> Result<(), Damage>,
    ) -> Result<(), Damage> {
        let mut items = Vec::new();
        // Nothing that has lists can be resolved without this.
        let Ok(list) = self.kernel.layout::<ListLayout>() else { return Ok(()) };
        let outcome = list.walk(self, head, link, limit, &mut items, Ok);
        items.into_iter().try_for_each(visit).and(outcome)
    }

    /// Visits each node of a chain that has no links back, up to one for which `visit` gives null.
    pub(crate) fn each_chained(
        &self,
        first: VirtAddr,
        limit: usize,
        mut visit: impl FnMut(VirtAddr) -> Result<VirtAddr, Damage>,
    ) -> Result<(), Damage> {
        let (mut node, mut landmark) = (first, VirtAddr(0));
        for count in 1..=limit {
            if node.is_null() {
                return Ok(());
            }
            if node == landmark {
                return Err(Damage::Ring(node));
            }
            if count.is_power_of_two() {
                landmark = node;
            }
            node = visit(node)?;
        }
        Err(Damage::TooLong(limit))
    }

    /// Visits each structure of the `hlist_head` at `head`. Its nodes start with the next link.
    pub fn each_hashed(
        &self,
        head: VirtAddr,
        link: u64,
        limit: usize,
        mut visit: impl FnMut(VirtAddr) -> Result<(), Damage>,
    ) -> Result<(), Damage> {
        self.each_chained(self.follow(head)?, limit, |node| {
            visit(node - link)?;
            Ok(self.follow(node)?)
        })
    }
}

/// A list, with its links measured from the start of the structures that it joins.
#[derive(Clone)]
pub(crate) struct EmbeddedList {
    link: u64,
    next: Integer,
    previous: Integer,
    pub fields: Range<u64>,
}

impl EmbeddedList {
    /// An entry counts only if both its neighbours vouch for it, the second after it was read. So a
    /// structure that is freed and reused meanwhile is never taken for an entry.
    #[inline(always)]
    pub fn walk<T>(
        &self,
        look: &Look<'_>,
        head: VirtAddr,
        limit: usize,
        items: &mut Vec<T>,
        mut read: impl FnMut(&Record<'_, '_>) -> Result<T, ReadError>,
    ) -> Result<(), Damage> {
        let (mut from, mut to) = (head, look.pointer(head - self.link, self.next)?);
        let mut unconfirmed = None;
        // Brent's method: a ring leads back to a landmark that moves on ever more rarely.
        let start = items.len();
        let (mut landmark, mut next_landmark) = (head, start);
        loop {
            let record = look.space.record(to - self.link, &self.fields);
            if look.field(&record, self.previous)? != from.0 {
                return Err(Damage::BrokenLink { from, to });
            }
            if let Some(item) = unconfirmed {
                items.push(item);
            }
            if to == head {
                return Ok(());
            }
            if to == landmark {
                return Err(Damage::Ring(to));
            }
            if items.len() >= next_landmark {
                if items.len() >= limit {
                    return Err(Damage::TooLong(limit));
                }
                (landmark, next_landmark) = (to, limit.min(2 * items.len() - start + 1));
            }
            unconfirmed = Some(read(&record)?);
            (from, to) = (to, VirtAddr(look.field(&record, self.next)?));
        }
    }
}
