//! The list of network namespaces.

use exoscope_memory::VirtAddr;

use crate::kernel::Layout;
use crate::{Damage, Kernel, Look, Missing};

const MAX_NAMESPACES: usize = 1 << 16;

struct NamespaceLayout {
    head: VirtAddr,
    link: u64,
}

impl Layout for NamespaceLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        Ok(Self {
            head: kernel.symbols.require("net_namespace_list")?,
            link: kernel.offset("net.list")?,
        })
    }
}

impl Look<'_> {
    /// Visits each `struct net`.
    pub(crate) fn each_namespace(
        &self,
        visit: impl FnMut(VirtAddr) -> Result<(), Damage>,
    ) -> Result<Result<(), Damage>, Missing> {
        let layout = self.kernel.layout::<NamespaceLayout>()?;
        Ok(self.each_listed(layout.head, layout.link, MAX_NAMESPACES, visit))
    }
}
