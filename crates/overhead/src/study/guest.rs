//! The guest and the host of a study.

use std::ffi::{OsStr, OsString};

use exoscope_memory::Run;
use procfs::{CpuInfo, Current};

use crate::error::quoted;
use crate::{Error, Result};

pub(super) struct Guest {
    pub name: String,
    pub description: String,
    /// A target that still means this guest after a reboot.
    pub target: OsString,
    pub is_on_xen: bool,
}

impl Guest {
    pub fn open(target: &OsStr) -> Result<Self> {
        // This gives the errors that every other command gives.
        let kernel = exoscope::Guest::open(target)?.info()?.release.unwrap_or_default();
        let unfit = |cause: &str, hint| {
            Error::new(
                format!("cannot measure {}: {cause}", quoted(&target.to_string_lossy())),
                hint,
            )
        };
        let mut opened = exoscope_sources::open(target)
            .map_err(|error| unfit(&error.to_string(), "try again"))?;
        opened.find_writer();
        let source = opened.source;
        if source.presence.is_none() {
            return Err(unfit("it is an image", "name a running guest; `exoscope vms` lists them"));
        }
        if source.run().is_some_and(|run| !Run::is_moving(run)) {
            return Err(unfit("it is not running", "resume it first"));
        }
        let is_on_xen = source.succession.is_some();
        Ok(Self {
            target: if is_on_xen { format!("xen:{}", source.name).into() } else { target.into() },
            description: format!("Linux {kernel}; {}", without_id(&source.description)),
            name: source.name,
            is_on_xen,
        })
    }

    /// Its domain's number now.
    pub fn xen_id(&self) -> Option<u32> {
        let mut guests = exoscope::vms().into_iter();
        guests.find(|vm| vm.hypervisor == "xen" && vm.name == self.name)?.id?.parse().ok()
    }
}

/// A source names its process or its domain in brackets, and that is another in each boot.
fn without_id(description: &str) -> String {
    let parts = description
        .split_once(" (")
        .and_then(|(front, rest)| Some((front, rest.split_once(')')?.1)));
    parts.map_or(description.into(), |(front, back)| format!("{front}{back}"))
}

pub(super) fn describe_host() -> String {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let Ok(cpus) = CpuInfo::current() else { return format!("Linux {release}") };
    format!(
        "{} × {}, Linux {release}",
        cpus.num_cores(),
        cpus.model_name(0).unwrap_or("a processor")
    )
}

/// In dom0, Linux gives the rate of the time-stamp counter as the processor's.
pub(super) fn host_cpu_hz() -> Option<f64> {
    let megahertz: f64 = CpuInfo::current().ok()?.get_field(0, "cpu MHz")?.parse().ok()?;
    Some(megahertz * 1e6).filter(|&rate| rate > 0.0)
}
