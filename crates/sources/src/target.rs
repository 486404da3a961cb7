//! Turns what the user typed into a source.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::qemu::{self, QemuProcess};
use crate::{OpenError, Opened, Progress, image, xen};

/// A guest that runs on this host.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Vm {
    /// The hypervisor's name for it.
    pub name: String,
    /// A target that means this guest and no other.
    pub target: String,
    /// What runs it: `qemu`, `libvirt`, `proxmox` or `xen`.
    pub hypervisor: &'static str,
    /// The process that runs it.
    pub pid: Option<u32>,
    /// Its UUID.
    pub uuid: Option<String>,
    /// Its Proxmox VMID, or its Xen domain id.
    pub id: Option<String>,
}

impl Vm {
    pub(crate) fn answers_to(&self, name: &str) -> bool {
        self.name == name
            || self.id.as_deref() == Some(name)
            || self.uuid.as_ref().is_some_and(|uuid| uuid.eq_ignore_ascii_case(name))
    }
}

/// The guests that run on this host, as far as this process may know. Listing them touches none.
pub fn vms() -> Vec<Vm> {
    qemu::processes().iter().map(QemuProcess::vm).chain(xen::vms().unwrap_or_default()).collect()
}

/// Opens a target in any of its forms.
pub fn open(target: &OsStr) -> Result<Opened, OpenError> {
    open_with(target, &mut |_, _| {})
}

/// The same, with news of any pass through a file that has no index.
pub fn open_with(target: &OsStr, progress: Progress<'_>) -> Result<Opened, OpenError> {
    if let Some(socket) = target.as_bytes().strip_prefix(b"qmp:") {
        return qemu::open_socket(Path::new(OsStr::from_bytes(socket)));
    }
    let (path, text) = (Path::new(target), target.to_string_lossy());
    match text.split_once(':') {
        Some(("pid", pid)) => qemu::open_pid(pid),
        Some(("xen", name)) => xen::open(name)?.ok_or_else(xen::no_such_domain),
        Some(("libvirt", name)) => open_one(named(name, |guest| guest.hypervisor == "libvirt")),
        // A guest's name may hold a slash too, but a file that is there comes first.
        _ if text.contains('/') && path.try_exists().unwrap_or(true) => image::open(path, progress),
        _ => match named(&text, |_| true) {
            guests if guests.is_empty() && (text.contains('/') || path.exists()) => {
                image::open(path, progress)
            }
            guests if !guests.is_empty() && path.is_file() => Err(OpenError::unusable(
                "both a file and a running guest have this name",
                format!("say ./{text} for the file, or {} for the guest", guests[0].target),
            )),
            // In dom0, the cause may be that Xen's guests cannot be listed.
            guests if guests.is_empty() && xen::is_dom0() => {
                xen::open(&text)?.map_or_else(|| open_one(guests), Ok)
            }
            guests => open_one(guests),
        },
    }
}

fn named(name: &str, is_wanted: impl Fn(&Vm) -> bool) -> Vec<Vm> {
    vms().into_iter().filter(|guest| guest.answers_to(name) && is_wanted(guest)).collect()
}

fn open_one(guests: Vec<Vm>) -> Result<Opened, OpenError> {
    match &guests[..] {
        [] => Err(OpenError::not_found(
            "no such running guest or file",
            "`exoscope vms` lists the running guests; names are case-sensitive",
        )),
        [guest] => open(guest.target.as_ref()),
        _ => {
            let targets: Vec<&str> = guests.iter().map(|guest| guest.target.as_str()).collect();
            Err(OpenError::unusable(
                format!("{} running guests have this name", guests.len()),
                format!("say which: {}", targets.join(" or ")),
            ))
        }
    }
}
