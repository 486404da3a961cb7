//! A task's container. Linux knows no such thing, only control groups and namespaces.

use exoscope_memory::{ReadError, VirtAddr};
use exoscope_types::Integer;

use super::Tasks;
use super::pid_table::own_pid;
use crate::kernel::Layout;
use crate::{GuestText, Kernel, Missing};

/// `MAX_PID_NS_LEVEL`. Control groups are followed no higher either.
const MAX_DEPTH: u64 = 32;
const MAX_NAME: usize = 255;
/// Docker, Podman, containerd and CRI-O all make ids of this many hexadecimal digits.
const ID_DIGITS: usize = 64;

struct ContainerLayout {
    leader: Integer,
    pid: Integer,
    level: Integer,
    numbers_stride: u64,
    number: Integer,
    namespace: Integer,
    namespace_number: Integer,
}

struct GroupLayout {
    groups: Integer,
    unified_group: Integer,
    /// Where version 1 of control groups is in use: the first controller's state, and its group.
    first_controller: Integer,
    controller_group: Integer,
    directory: Integer,
    parent: Integer,
    name: Integer,
}

impl Layout for ContainerLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let numbers = kernel.member("pid.numbers")?.array()?;
        Ok(Self {
            leader: kernel.integer("task_struct.group_leader")?,
            pid: own_pid(kernel)?,
            level: kernel.integer("pid.level")?,
            numbers_stride: numbers.stride,
            number: numbers.element(0)?.require("nr")?.integer()?,
            namespace: numbers.element(0)?.require("ns")?.integer()?,
            namespace_number: kernel.namespace_number("pid_namespace")?,
        })
    }
}

impl Layout for GroupLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let node = kernel.structure("kernfs_node")?;
        Ok(Self {
            groups: kernel.integer("task_struct.cgroups")?,
            unified_group: kernel.integer("css_set.dfl_cgrp")?,
            first_controller: kernel.member("css_set.subsys")?.array()?.element(0)?.integer()?,
            controller_group: kernel.integer("cgroup_subsys_state.cgroup")?,
            directory: kernel.integer("cgroup.kn")?,
            // Renamed in Linux 6.15.
            parent: node.integer("parent").or_else(|_| node.integer("__parent"))?,
            name: node.integer("name")?,
        })
    }
}

impl Tasks<'_, '_> {
    /// The name of a task's container, and its process's id in there.
    pub(super) fn container(&self, task: VirtAddr) -> (Option<GuestText>, Option<u32>) {
        let Ok(layout) = self.look.kernel.layout::<ContainerLayout>() else { return (None, None) };
        let inner = self.inner_pid(layout, task).ok().flatten();
        let by_namespace =
            || inner.map(|(namespace, _)| format!("pid:[{namespace}]").as_str().into());
        let groups = self.look.kernel.layout::<GroupLayout>().ok();
        let by_group =
            groups.and_then(|layout| container_in(&self.group_names(layout, task).ok()?));
        (by_group.or_else(by_namespace), inner.map(|(_, pid)| pid))
    }

    /// The number of its pid namespace and its id there, unless that is the first.
    fn inner_pid(
        &self,
        layout: &ContainerLayout,
        task: VirtAddr,
    ) -> Result<Option<(u64, u32)>, ReadError> {
        let look = self.look;
        let pid = look.pointer(look.pointer(task, layout.leader)?, layout.pid)?;
        let level @ 1..=MAX_DEPTH = look.integer(pid, layout.level)? else { return Ok(None) };
        let innermost = pid + level * layout.numbers_stride;
        let namespace =
            look.integer(look.pointer(innermost, layout.namespace)?, layout.namespace_number)?;
        Ok(Some((namespace, look.integer(innermost, layout.number)? as u32)))
    }

    /// The names in the path of its control group, the innermost first.
    fn group_names(
        &self,
        layout: &GroupLayout,
        task: VirtAddr,
    ) -> Result<Vec<GuestText>, ReadError> {
        let look = self.look;
        let groups = look.pointer(task, layout.groups)?;
        let controller = look.pointer(groups, layout.first_controller)?;
        let mut names = Vec::new();
        for group in [
            look.pointer(groups, layout.unified_group),
            look.pointer(controller, layout.controller_group),
        ] {
            let mut directory = look.pointer(group?, layout.directory)?;
            while !directory.is_null() && names.len() < MAX_DEPTH as usize {
                let parent = look.pointer(directory, layout.parent)?;
                if !parent.is_null() {
                    names.push(look.text(look.pointer(directory, layout.name)?, MAX_NAME)?);
                }
                directory = parent;
            }
            if !names.is_empty() {
                break;
            }
        }
        Ok(names)
    }
}

/// The innermost container that the names of a control group's path, innermost first, tell of.
fn container_in(names: &[GuestText]) -> Option<GuestText> {
    names.iter().enumerate().find_map(|(index, name)| {
        let name = name.as_bytes();
        if names.get(index + 1).is_some_and(|parent| parent == "lxc") {
            return Some(name.into());
        }
        let unit = name.strip_suffix(b".scope").unwrap_or(name);
        let mut words = unit.rsplit(|byte| b"-:".contains(byte));
        let is_id =
            |word: &&[u8]| word.len() == ID_DIGITS && word.iter().all(u8::is_ascii_hexdigit);
        // A container's monitor has a group of its own, named after it.
        let id = words.next().filter(is_id).filter(|_| words.next() != Some(b"conmon"));
        let nspawn = || name.strip_prefix(b"systemd-nspawn@")?.strip_suffix(b".service");
        id.or_else(|| name.strip_prefix(b"lxc.payload.")).or_else(nspawn).map(Into::into)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_runtime_names_its_containers_in_its_own_way() {
        let id = "0123456789abcdef".repeat(4);
        for (path, expected) in [
            ("docker/ID", Some("ID")),
            ("system.slice/docker-ID.scope/init.scope", Some("ID")),
            ("kubepods.slice/kubepods-pod12.slice/cri-containerd-ID.scope", Some("ID")),
            ("system.slice/containerd.service/kubepods-pod12.slice:cri-containerd:ID", Some("ID")),
            ("machine.slice/libpod-ID.scope/container", Some("ID")),
            ("machine.slice/libpod-conmon-ID.scope", None),
            ("lxc.payload.web/system.slice/cron.service", Some("web")),
            ("lxc.payload.web/docker/ID", Some("ID")),
            ("lxc.monitor.web", None),
            ("lxc/101/ns", Some("101")),
            ("machine.slice/systemd-nspawn@build.service/payload", Some("build")),
            ("user.slice/user-1000.slice/session-3.scope", None),
        ] {
            let names: Vec<GuestText> =
                path.replace("ID", &id).rsplit('/').map(Into::into).collect();
            let expected = expected.map(|name| name.replace("ID", &id).as_str().into());
            assert_eq!(container_in(&names), expected, "{path}");
        }
    }
}
