//! The kernel's description of each NUMA node.

use exoscope_memory::VirtAddr;
use exoscope_types::Integer;

use crate::kernel::Layout;
use crate::{Kernel, Look, Missing};

const MAX_NODES: u32 = 1024;

struct NodeLayout {
    table: VirtAddr,
    count: VirtAddr,
    id: Integer,
    pages: Integer,
}

impl Layout for NodeLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        Ok(Self {
            table: kernel.symbols.require("node_data")?,
            count: kernel.symbols.require("nr_node_ids")?,
            id: kernel.integer("pglist_data.node_id")?,
            pages: kernel.integer("pglist_data.node_present_pages")?,
        })
    }
}

impl Look<'_> {
    /// Whether each is where the kernel says. It keeps each in that node's own memory.
    pub(crate) fn nodes_agree(&self) -> Option<bool> {
        let layout = self.kernel.layout::<NodeLayout>().ok()?;
        let is_right = |(node, data): (u64, Option<VirtAddr>)| {
            data.is_some_and(|data| data.is_null() || self.integer(data, layout.id) == Ok(node))
        };
        Some((0..).zip(self.nodes(layout)?).all(is_right))
    }

    /// How many pages are online. Plugging memory in or out changes that, and a balloon does not.
    pub fn online_pages(&self) -> Option<u64> {
        let layout = self.kernel.layout::<NodeLayout>().ok()?;
        let pages = self.nodes(layout)?.filter_map(|data| self.integer(data?, layout.pages).ok());
        Some(pages.fold(0, u64::wrapping_add))
    }

    fn nodes(&self, layout: &NodeLayout) -> Option<impl Iterator<Item = Option<VirtAddr>>> {
        let count = self.space.word::<u32>(layout.count).ok()?.min(MAX_NODES);
        Some((0..u64::from(count)).map(|node| self.follow(self.slot(layout.table, node)).ok()))
    }
}
