//! `struct mount`, and the tree of them that each namespace has.

use exoscope_memory::{ReadError, VirtAddr};
use exoscope_types::Integer;

use super::{Files, Place};
use crate::kernel::Layout;
use crate::{Damage, Kernel, Missing, Walk};

/// Ten times the default of `fs.mount-max`.
const MAX_MOUNTS: usize = 1_000_000;

/// A mount that lies on another.
#[derive(Clone, Copy, Debug)]
pub struct Mount {
    /// Its id, as in `/proc/PID/mountinfo`.
    pub id: u32,
    /// The place that it covers.
    pub point: Place,
    /// The place that shows there.
    pub root: Place,
}

pub(super) struct MountLayout {
    /// Its `struct vfsmount`, at which the rest of the kernel points.
    pub public: u64,
    pub file_system: Integer,
    root: Integer,
    parent: Integer,
    point: Integer,
}

impl MountLayout {
    pub fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let mount = kernel.structure("mount")?;
        Ok(Self {
            public: mount.offset("mnt")?,
            file_system: mount.integer("mnt.mnt_sb")?,
            root: mount.integer("mnt.mnt_root")?,
            parent: mount.integer("mnt_parent")?,
            point: mount.integer("mnt_mountpoint")?,
        })
    }
}

struct NamespaceLayout {
    of_task: Integer,
    number: Integer,
    root: Integer,
    version: Integer,
    id: Integer,
    children: u64,
    sibling: u64,
}

impl Layout for NamespaceLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        Ok(Self {
            of_task: kernel.integer("nsproxy.mnt_ns")?,
            number: kernel.namespace_number("mnt_namespace")?,
            root: kernel.integer("mnt_namespace.root")?,
            version: kernel.integer("mnt_namespace.event")?,
            id: kernel.integer("mount.mnt_id")?,
            children: kernel.offset("mount.mnt_mounts")?,
            sibling: kernel.offset("mount.mnt_child")?,
        })
    }
}

/// The mount namespaces of a kernel, in one look.
pub struct Mounts<'f, 'l, 'a> {
    files: &'f Files<'l, 'a>,
    layout: &'l NamespaceLayout,
}

impl<'l, 'a> Files<'l, 'a> {
    /// The mount namespaces, unless the kernel does not describe them.
    pub fn mounts(&self) -> Result<Mounts<'_, 'l, 'a>, Missing> {
        Ok(Mounts { files: self, layout: self.look.kernel.layout()? })
    }

    pub(super) fn mount_root(&self, mount: VirtAddr) -> Result<Place, ReadError> {
        Ok(Place { mount, dentry: self.look.pointer(mount, self.layout.mount.root)? })
    }

    /// The place that a mount covers. One that covers nothing is its own parent.
    pub(super) fn mount_point(&self, mount: VirtAddr) -> Result<Place, ReadError> {
        Ok(Place {
            mount: self.look.pointer(mount, self.layout.mount.parent)?,
            dentry: self.look.pointer(mount, self.layout.mount.point)?,
        })
    }
}

impl Mounts<'_, '_, '_> {
    /// The mount namespace among a task's namespaces.
    pub fn namespace(&self, namespaces: VirtAddr) -> Result<VirtAddr, ReadError> {
        self.files.look.pointer(namespaces, self.layout.of_task)
    }

    /// The number by which `/proc/PID/ns` knows a namespace.
    pub fn number(&self, namespace: VirtAddr) -> Result<u64, ReadError> {
        self.files.look.integer(namespace, self.layout.number)
    }

    /// A number that changes with a namespace's mounts.
    pub fn version(&self, namespace: VirtAddr) -> Result<u64, ReadError> {
        self.files.look.integer(namespace, self.layout.version)
    }

    /// All of a namespace's mounts but its root. Damage to one branch spares the others.
    pub fn list(&self, namespace: VirtAddr) -> Walk<Mount> {
        let (files, look, layout) = (self.files, self.files.look, self.layout);
        Walk::gather(|items| {
            let root = look.pointer(namespace, layout.root)?;
            let (mut pending, mut outcome) = (vec![root], Ok(()));
            while let Some(parent) = pending.pop() {
                let (head, room) = (parent + layout.children, MAX_MOUNTS - items.len());
                let walked = look.each_listed(head, layout.sibling, room, |mount| {
                    files.allowance.spend(1)?;
                    let point = files.mount_point(mount)?;
                    // Each mount has one parent, so only the root could come up twice.
                    if point.mount != parent || mount == root {
                        return Err(Damage::BrokenLink { from: parent, to: mount });
                    }
                    let id = look.integer(mount, layout.id)? as u32;
                    items.push(Mount { id, point, root: files.mount_root(mount)? });
                    pending.push(mount);
                    Ok(())
                });
                if let Err(Damage::TooLong(_)) = walked {
                    return Err(Damage::TooLong(MAX_MOUNTS));
                }
                outcome = outcome.and(walked);
            }
            outcome
        })
    }
}
