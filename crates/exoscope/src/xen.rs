use crate::Error;
use crate::error::Problem;

/// The Xen hypervisor beneath this machine.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Xen {
    /// Its release, such as `4.17`.
    pub version: String,
    /// Whether this machine is its control domain, and not one of its guests.
    pub is_dom0: bool,
    /// Why its guests cannot be read from here. [`vms`](crate::vms) may then leave them out.
    pub problem: Option<Error>,
}

/// The Xen hypervisor beneath this machine, if there is one.
pub fn xen() -> Option<Xen> {
    let host = exoscope_sources::xen_host()?;
    let problem = host.problem.map(|error| Problem::from(error).at(&"Xen".into()));
    Some(Xen { version: host.version, is_dom0: host.is_dom0, problem })
}
