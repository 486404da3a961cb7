//! `mod_tree`, in which the kernel finds the module that owns an address.

use exoscope_memory::VirtAddr;
use exoscope_types::Integer;

use super::{MAX_MODULES, MAX_REGIONS};
use crate::kernel::Layout;
use crate::{Damage, Kernel, Look, Missing, Walk};

const MAX_NODES: usize = MAX_MODULES * MAX_REGIONS as usize;
const COLOUR: u64 = 3;

pub(super) struct TreeLayout {
    tree: VirtAddr,
    sequence: Integer,
    /// The tree is kept twice, and the sequence number says which copy is not being changed.
    copies: [Copy; 2],
    owner: Integer,
    parent: Integer,
    children: [Integer; 2],
}

struct Copy {
    root: Integer,
    link: u64,
}

impl Layout for TreeLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let latch = kernel.structure("mod_tree_root")?.require("root")?;
        let (entry, node) = (kernel.structure("mod_tree_node")?, kernel.structure("rb_node")?);
        let copy = |index| -> Result<Copy, Missing> {
            Ok(Copy {
                root: latch
                    .require("tree")?
                    .array()?
                    .element(index)?
                    .require("rb_node")?
                    .integer()?,
                link: entry.require("node.node")?.array()?.element(index)?.offset(),
            })
        };
        Ok(Self {
            tree: kernel.symbols.require("mod_tree")?,
            // Linux 5.10 wrapped the count in a type of its own.
            sequence: latch
                .require("seq.seqcount.sequence")
                .or_else(|_| latch.require("seq.sequence"))?
                .integer()?,
            copies: [copy(0)?, copy(1)?],
            owner: entry.integer("mod")?,
            parent: node.integer("__rb_parent_color")?,
            children: [node.integer("rb_left")?, node.integer("rb_right")?],
        })
    }
}

impl TreeLayout {
    /// The owner of each region, so a module comes up several times.
    pub fn walk(&self, look: &Look<'_>) -> Walk<VirtAddr> {
        Walk::gather(|items| {
            let copy = &self.copies[look.integer(self.tree, self.sequence)? as usize % 2];
            let mut pending = vec![(VirtAddr(0), look.pointer(self.tree, copy.root)?)];
            while let Some((from, node)) = pending.pop() {
                if node.is_null() {
                    continue;
                }
                if items.len() >= MAX_NODES {
                    return Err(Damage::TooLong(MAX_NODES));
                }
                if look.integer(node, self.parent)? & !COLOUR != from.0 {
                    return Err(Damage::BrokenLink { from, to: node });
                }
                items.push(look.pointer(node - copy.link, self.owner)?);
                let (left, right) =
                    (look.pointer(node, self.children[0])?, look.pointer(node, self.children[1])?);
                // Both would name this node as their parent, and the walk would double at each level.
                if left == right && !left.is_null() {
                    return Err(Damage::BrokenLink { from: node, to: right });
                }
                pending.extend([(node, left), (node, right)]);
            }
            Ok(())
        })
    }
}
