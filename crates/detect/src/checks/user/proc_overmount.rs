//! A mount that covers a process's part of `/proc`.

use exoscope_linux::{Damage, Files, GuestText, Holdings, Look, Mount, Mounts, Unreadable};
use exoscope_memory::VirtAddr;
use foldhash::HashMap;

use super::groups::Groups;
use super::roster::Roster;
use crate::checks::{Check, Observation};
use crate::{CheckName, Finding};

/// A process's part of `/proc` is not as deep as this.
const MAX_DEPTH: usize = 16;
/// How many mounts of one namespace are reported.
const MAX_COVERS: usize = 256;

pub(super) struct ProcOvermount {
    namespaces: Groups<VirtAddr>,
    /// By namespace: the number and the version at which it had no such mount.
    clean: HashMap<VirtAddr, (u64, u64)>,
    /// The same of those that one look has found clean. A version changes before its mounts do.
    seemed_clean: HashMap<VirtAddr, (u64, u64)>,
}

/// What a mount covers.
enum Cover {
    /// Something of the process that has this number there.
    Process(u32),
    Everything,
}

impl ProcOvermount {
    pub fn new(roster: &Roster) -> Self {
        Self {
            namespaces: Groups::new(roster),
            clean: HashMap::default(),
            seemed_clean: HashMap::default(),
        }
    }
}

impl Check for ProcOvermount {
    fn run(&mut self, look: &Look<'_>) -> Result<Observation, Unreadable> {
        let (tasks, files) = (look.tasks()?, look.files()?);
        let mounts = files.mounts()?;
        let key = |held: &Holdings| mounts.namespace(held.namespaces).map(Some);
        let (namespaces, mut observation) = self.namespaces.update(look, "namespaces", &key)?;
        let (clean, seemed_clean) =
            (std::mem::take(&mut self.clean), std::mem::take(&mut self.seemed_clean));
        for group in namespaces {
            let namespace = group.key;
            let stamp = mounts
                .number(namespace)
                .and_then(|number| Ok((number, mounts.version(namespace)?)));
            if let Some(&stamp) = clean.get(&namespace).filter(|&&known| Ok(known) == stamp) {
                self.clean.insert(namespace, stamp);
                continue;
            }
            let Some(held) = group.members(&tasks, &key).next() else { continue };
            let known = observation.suspects.len();
            let searched = stamp.map_err(Damage::from).and_then(|stamp| {
                search(look, &files, &mounts, &held, stamp.0, &mut observation.suspects)
                    .map(|()| stamp)
            });
            match searched {
                Err(damage) => observation
                    .gaps
                    .push(damage.in_table(format!("the mounts of process {}", held.task.pid))),
                Ok(_) if observation.suspects.len() > known => {}
                Ok(stamp) if seemed_clean.get(&namespace) == Some(&stamp) => {
                    _ = self.clean.insert(namespace, stamp)
                }
                Ok(stamp) => _ = self.seemed_clean.insert(namespace, stamp),
            }
        }
        Ok(observation)
    }
}

fn search(
    look: &Look<'_>,
    files: &Files<'_, '_>,
    mounts: &Mounts<'_, '_, '_>,
    held: &Holdings,
    number: u64,
    suspects: &mut Vec<Finding>,
) -> Result<(), Damage> {
    let (walk, most) =
        (mounts.list(mounts.namespace(held.namespaces)?), suspects.len() + MAX_COVERS);
    for mount in &walk.items {
        match cover(files, mount)? {
            // A sandbox may well hide all of `/proc` from itself.
            Some(Cover::Everything) if held.task.pid != 1 => {}
            Some(cover) if suspects.len() < most => {
                suspects.push(finding(look, files, mount, number, cover)?)
            }
            _ => {}
        }
    }
    walk.damage.map_or(Ok(()), Err)
}

fn cover(files: &Files<'_, '_>, mount: &Mount) -> Result<Option<Cover>, Damage> {
    let (mut address, mut dentry) = (mount.point.dentry, files.dentry(mount.point.dentry)?);
    if files.file_system_type(dentry.file_system)? != "proc" {
        return Ok(None);
    }
    if dentry.parent == address {
        // Another `/proc` on top shows the same, unless it is only a part of one.
        let root = files.dentry(mount.root.dentry)?;
        let is_proc =
            root.parent == mount.root.dentry && files.file_system_type(root.file_system)? == "proc";
        return Ok((!is_proc).then_some(Cover::Everything));
    }
    for _ in 0..MAX_DEPTH {
        let parent = files.dentry(dentry.parent)?;
        if parent.parent == dentry.parent {
            let name = files.name(address)?;
            return Ok(name.to_string_lossy().parse().ok().map(Cover::Process));
        }
        (address, dentry) = (dentry.parent, parent);
    }
    Ok(None)
}

fn finding(
    look: &Look<'_>,
    files: &Files<'_, '_>,
    mount: &Mount,
    namespace: u64,
    cover: Cover,
) -> Result<Finding, Damage> {
    let path = files.path(mount.point)?;
    let file_system = files.file_system_type(files.dentry(mount.root.dentry)?.file_system)?;
    let (id, object) = (mount.id, format!("{namespace} {} {path}", mount.id));
    let evidence =
        format!("mount {id}, of type {file_system}, lies on {path} in mount namespace {namespace}");
    let new = |summary, identity: GuestText| {
        Finding::new(look.kernel, CheckName::ProcOvermount, &object, summary, evidence.clone())
            .text("path", path.clone())
            .text("file_system", file_system.clone())
            .number("namespace", namespace)
            .identity(identity)
    };
    let Cover::Process(shown) = cover else {
        return Ok(new(format!("a mount covers all of {path}"), path.clone()));
    };
    // The number differs in each boot.
    let number = shown.to_string();
    let names = path
        .as_bytes()
        .split(|&byte| byte == b'/')
        .map(|name| if name == number.as_bytes() { b"PID" } else { name });
    let identity = Vec::from_iter(names).join(&b'/')[..].into();
    Ok(match files.owner_in_proc(mount.point.dentry) {
        Some(task) => {
            let (pid, name) = (task.pid, task.name());
            new(format!("a mount on {path} hides process {pid} ({name})"), identity)
                .number("pid", pid)
                .text("name", name)
        }
        None => new(format!("a mount on {path} hides process {shown}"), identity),
    })
}
