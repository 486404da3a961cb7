//! `module_kset`, the set of objects behind `/sys/module`.

use exoscope_memory::VirtAddr;
use exoscope_types::Integer;

use super::MAX_MODULES;
use crate::kernel::Layout;
use crate::list::ListLayout;
use crate::{Kernel, Look, Missing, Walk};

pub(super) struct SysfsLayout {
    set: VirtAddr,
    list: ListLayout,
    head: u64,
    link: u64,
    owner: Integer,
}

impl Layout for SysfsLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let object = kernel.structure("module_kobject")?;
        Ok(Self {
            set: kernel.symbols.require("module_kset")?,
            list: *kernel.layout::<ListLayout>()?,
            head: kernel.structure("kset")?.offset("list")?,
            link: object.offset("kobj.entry")?,
            owner: object.integer("mod")?,
        })
    }
}

impl SysfsLayout {
    pub fn walk(&self, look: &Look<'_>) -> Walk<VirtAddr> {
        let mut walk = Walk::gather(|items| {
            let head = look.pointer(self.set, Integer { offset: 0, ..self.owner })? + self.head;
            self.list.walk(look, head, self.link, MAX_MODULES, items, |object| {
                look.pointer(object, self.owner)
            })
        });
        // Code that is built in has an object too, with no owner.
        walk.items.retain(|module| !module.is_null());
        walk
    }
}
