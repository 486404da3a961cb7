//! `struct xarray`, the radix tree behind an IDR.

use exoscope_memory::VirtAddr;
use exoscope_types::Integer;

use crate::kernel::Layout;
use crate::{Damage, Kernel, Look, Missing};

/// The low bits of an entry are 0 for an object and 2 for a node, or for a marker if it is small.
const TAG: u64 = 3;
const INTERNAL: u64 = 2;
const LAST_MARKER: u64 = 4096;

pub(crate) struct XarrayLayout {
    head: Integer,
    parent: Integer,
    place_in_parent: Option<Integer>,
    /// Before Linux 4.7 a node has its height instead, in the low bits.
    shift: Result<Integer, Integer>,
    first_slot: Integer,
    slots: u64,
    /// The tag of a node.
    internal: u64,
}

impl XarrayLayout {
    pub fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        // Linux 4.20 renamed the radix tree, and changed the tag.
        let (node, head, internal) = match kernel.integer("radix_tree_root.rnode") {
            Ok(head) => (kernel.structure("radix_tree_node")?, head, 1),
            Err(_) => (kernel.structure("xa_node")?, kernel.integer("xarray.xa_head")?, INTERNAL),
        };
        let slots = node.require("slots")?.array()?;
        Ok(Self {
            head,
            internal,
            parent: node.integer("parent")?,
            place_in_parent: node.integer("offset").ok(),
            shift: match node.integer("height").or_else(|_| node.integer("path")) {
                Ok(height) => Err(height),
                Err(_) => Ok(node.integer("shift")?),
            },
            first_slot: slots.element(0)?.integer()?,
            slots: slots.len,
        })
    }

    /// Visits each object, reading at most `limit` slots. Damage to one branch spares the others.
    pub fn walk(
        &self,
        look: &Look<'_>,
        xarray: VirtAddr,
        limit: usize,
        mut visit: impl FnMut(VirtAddr) -> Result<(), Damage>,
    ) -> Result<(), Damage> {
        let mut outcome = Ok(());
        let mut slots_read = 0;
        // Each entry, with the node and the slot that it was found in.
        let mut pending = vec![(look.integer(xarray, self.head)?, VirtAddr(0), 0)];
        while let Some((entry, parent, place)) = pending.pop() {
            if entry & TAG == self.internal && entry > LAST_MARKER {
                slots_read += self.slots as usize;
                if slots_read > limit {
                    return Err(Damage::TooLong(limit));
                }
                outcome = outcome.and(self.expand(
                    look,
                    VirtAddr(entry - self.internal),
                    parent,
                    place,
                    &mut pending,
                ));
            } else if entry & TAG == 0 && entry != 0 {
                outcome = outcome.and(visit(VirtAddr(entry)));
            }
        }
        outcome
    }

    /// The entry at an index, which may be a value and no object. Zero if there is none.
    pub fn load(&self, look: &Look<'_>, xarray: VirtAddr, index: u64) -> Result<u64, Damage> {
        let (mut entry, mut parent) = (look.integer(xarray, self.head)?, VirtAddr(0));
        // The bits of the index that no node has used yet. There are fewer at each level.
        let (mut rest, mut bits) = (index, u64::BITS.into());
        while entry & TAG == self.internal && entry > LAST_MARKER {
            let node = VirtAddr(entry - self.internal);
            let shift = match self.shift {
                Ok(shift) => look.integer(node, shift)?,
                Err(height) => {
                    (look.integer(node, height)? & 0xf).saturating_sub(1)
                        * u64::from(self.slots.trailing_zeros())
                }
            };
            if shift >= bits || look.pointer(node, self.parent)? != parent {
                return Err(Damage::BrokenLink { from: parent, to: node });
            }
            if rest >> shift >= self.slots {
                return Ok(0);
            }
            let slot =
                |slot| look.integer(node + slot * u64::from(self.first_slot.size), self.first_slot);
            entry = slot(rest >> shift)?;
            // An entry for many indices lies in its first slot, which the others name.
            if entry & TAG == self.internal && entry >> 2 < self.slots {
                entry = slot(entry >> 2)?;
            }
            // Such a tree tags only its root.
            if self.shift.is_err() && shift > 0 && entry != 0 {
                entry |= self.internal;
            }
            (parent, rest, bits) = (node, rest & ((1 << shift) - 1), shift);
        }
        Ok(if parent.is_null() && index != 0 { 0 } else { entry })
    }

    fn expand(
        &self,
        look: &Look<'_>,
        node: VirtAddr,
        parent: VirtAddr,
        place: u64,
        pending: &mut Vec<(u64, VirtAddr, u64)>,
    ) -> Result<(), Damage> {
        // The root's place means nothing.
        if look.pointer(node, self.parent)? != parent
            || !parent.is_null()
                && self.place_in_parent.is_some_and(|own| look.integer(node, own) != Ok(place))
        {
            return Err(Damage::BrokenLink { from: parent, to: node });
        }
        for slot in (0..self.slots).rev() {
            pending.push((
                look.integer(node + slot * u64::from(self.first_slot.size), self.first_slot)?,
                node,
                slot,
            ));
        }
        Ok(())
    }
}

struct IdrLayout {
    tree: u64,
    xarray: XarrayLayout,
}

impl Layout for IdrLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        Ok(Self { tree: kernel.offset("idr.idr_rt")?, xarray: XarrayLayout::resolve(kernel)? })
    }
}

impl Look<'_> {
    /// Visits each object of a `struct idr` that has up to `limit`. Ids may lie far apart.
    pub(crate) fn each_numbered(
        &self,
        idr: VirtAddr,
        limit: usize,
        visit: impl FnMut(VirtAddr) -> Result<(), Damage>,
    ) -> Result<(), Damage> {
        // A kernel that does not describe it has no pid table, and is refused for that.
        let Ok(layout) = self.kernel.layout::<IdrLayout>() else { return Ok(()) };
        layout.xarray.walk(self, idr + layout.tree, 8 * limit, visit)
    }
}
