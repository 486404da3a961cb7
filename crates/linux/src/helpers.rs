//! The settings that name programs which the kernel itself runs, as root.

use exoscope_memory::VirtAddr;

use crate::kernel::Layout;
use crate::{GuestText, Kernel, Look, Missing, Walk};

/// Each setting's symbol, and no less than its size.
const SETTINGS: [(&str, usize); 5] = [
    ("modprobe_path", 256),
    ("core_pattern", 128),
    ("poweroff_cmd", 256),
    ("uevent_helper", 256),
    ("reboot_cmd", 256),
];
const MAX_PATH: usize = 4096;
/// A hierarchy takes a controller, or a name of its own.
const MAX_HIERARCHIES: usize = 4096;

/// One setting.
#[derive(Clone, Debug)]
pub struct Helper {
    /// The kernel's name for it.
    pub setting: &'static str,
    /// Where it lies.
    pub address: VirtAddr,
    /// What it holds.
    pub value: GuestText,
}

struct HelperLayout {
    settings: Vec<(&'static str, VirtAddr, usize)>,
    /// The list of cgroup hierarchies, their link, and the program that each runs when a group empties.
    agents: Option<(VirtAddr, u64, u64)>,
}

impl Layout for HelperLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        kernel.symbols.require("poweroff_cmd")?;
        if !kernel.symbols.is_complete() {
            // One that was not found may be the one that was changed.
            kernel.symbols.require("modprobe_path").and(kernel.symbols.require("core_pattern"))?;
        }
        let agents = || {
            let offset = |path| kernel.offset(path).ok();
            let (link, path) =
                (offset("cgroup_root.root_list")?, offset("cgroup_root.release_agent_path")?);
            Some((kernel.symbols.address("cgroup_roots")?, link, path))
        };
        let find = |(name, size)| Some((name, kernel.symbols.address(name)?, size));
        Ok(Self { settings: SETTINGS.into_iter().filter_map(find).collect(), agents: agents() })
    }
}

impl Look<'_> {
    /// Each such setting that this kernel has.
    pub fn helpers(&self) -> Result<Walk<Helper>, Missing> {
        let layout = self.kernel.layout::<HelperLayout>()?;
        Ok(Walk::gather(|helpers| {
            let mut add = |setting, address, size| {
                helpers.push(Helper { setting, address, value: self.text(address, size)? });
                Ok(())
            };
            layout
                .settings
                .iter()
                .try_for_each(|&(setting, address, size)| add(setting, address, size))?;
            layout.agents.map_or(Ok(()), |(head, link, path)| {
                self.each_listed(head, link, MAX_HIERARCHIES, |root| {
                    add("release_agent", root + path, MAX_PATH)
                })
            })
        }))
    }
}
