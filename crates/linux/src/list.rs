//! `struct list_head`, and the result of any walk.

use exoscope_memory::{ReadError, VirtAddr};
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
    /// A link is not matched by the link back, which is also how a loop shows.
    #[error("{from} links to {to}, which does not link back (a loop or a broken link)")]
    BrokenLink {
        /// The node that holds the link.
        from: VirtAddr,
        /// The node that it names.
        to: VirtAddr,
    },
    /// A pointer leads nowhere.
    #[error("a pointer is wild: {0}")]
    WildPointer(#[from] ReadError),
    /// There are more entries than any real guest has.
    #[error("it has more than the limit of {0} entries")]
    TooLong(usize),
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
    ///
    /// An entry counts only if both its neighbours vouch for it, the second after it was read. So a
    /// structure that is freed and reused meanwhile is never taken for an entry.
    #[inline(always)]
    pub fn walk<T>(
        self,
        look: &Look<'_>,
        head: VirtAddr,
        link: u64,
        limit: usize,
        items: &mut Vec<T>,
        mut read: impl FnMut(VirtAddr) -> Result<T, ReadError>,
    ) -> Result<(), Damage> {
        let mut node = self.follow(look, head)?;
        while node != head {
            if items.len() >= limit {
                return Err(Damage::TooLong(limit));
            }
            let item = read(node - link)?;
            node = self.follow(look, node)?;
            items.push(item);
        }
        Ok(())
    }

    #[inline(always)]
    fn follow(self, look: &Look<'_>, from: VirtAddr) -> Result<VirtAddr, Damage> {
        let to = look.pointer(from, self.next)?;
        if look.pointer(to, self.previous)? == from {
            Ok(to)
        } else {
            Err(Damage::BrokenLink { from, to })
        }
    }
}
