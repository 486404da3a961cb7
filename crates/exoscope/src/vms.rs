/// A guest that runs on this host.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Vm {
    /// The hypervisor's name for it.
    pub name: String,
    /// A target that means this guest and no other.
    pub target: String,
    /// What runs it: `qemu`, `libvirt` or `proxmox`.
    pub hypervisor: &'static str,
    /// The process that runs it.
    pub pid: Option<u32>,
    /// Its UUID.
    pub uuid: Option<String>,
    /// Its Proxmox VMID.
    pub id: Option<String>,
}

/// The guests that run on this host. Listing them touches none.
pub fn vms() -> Vec<Vm> {
    let vm = |found: exoscope_sources::Discovered| Vm {
        name: found.name,
        target: found.target,
        hypervisor: found.hypervisor,
        pid: found.pid,
        uuid: found.uuid,
        id: found.id,
    };
    exoscope_sources::discover().into_iter().map(vm).collect()
}
