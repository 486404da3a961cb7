//! Whether this machine is the dom0 of a Xen whose interfaces are known.

use std::fs;
use std::sync::OnceLock;

use super::control::Control;
use super::foreign::Foreign;
use super::store;
use crate::OpenError;

/// `XENFEAT_dom0`.
const DOM0: u64 = 1 << 11;

/// Each release's `XEN_DOMCTL_INTERFACE_VERSION`. Before adding one, compare its headers with the
/// structures in `control.rs`, `vcpu.rs`, `bulk.rs`, `dirty_log.rs`, `vchan.rs` and `monitor`.
const INTERFACES: [(&str, u32); 7] = [
    ("4.16", 0x14),
    ("4.17", 0x15),
    ("4.18", 0x16),
    ("4.19", 0x17),
    ("4.20", 0x17),
    ("4.21", 0x17),
    ("4.22", 0x18),
];

/// The Xen beneath this machine.
#[derive(Clone, Debug)]
pub struct XenHost {
    /// Its release, such as `4.17`.
    pub version: String,
    /// Whether this machine is its control domain, and not one of its guests.
    pub is_dom0: bool,
    /// Why its guests cannot be read from here.
    pub problem: Option<OpenError>,
}

/// The Xen beneath this machine, if there is one.
pub fn xen_host() -> Option<XenHost> {
    let problem = || Xen::get().and_then(|_| store::guests()).err();
    version().map(|version| XenHost { version, is_dom0: is_dom0(), problem: problem() })
}

/// The process's connection to Xen.
pub(super) struct Xen {
    pub version: String,
    pub control: Control,
    pub foreign: Foreign,
}

impl Xen {
    /// Connects, unless an earlier call has. A failure is not remembered.
    pub fn get() -> Result<&'static Self, OpenError> {
        static XEN: OnceLock<Xen> = OnceLock::new();
        match XEN.get() {
            Some(xen) => Ok(xen),
            None => Self::connect().map(|xen| XEN.get_or_init(|| xen)),
        }
    }

    /// Makes a connection of its own, as the child of a fork needs.
    pub fn connect() -> Result<Self, OpenError> {
        let version = ensure_dom0()?;
        let Some(&(_, interface)) = INTERFACES.iter().find(|(known, _)| *known == version) else {
            let [(oldest, _), .., (newest, _)] = INTERFACES;
            return Err(OpenError::unusable(
                format!("the control interface of Xen {version} is not known"),
                format!("this exoscope knows Xen {oldest} to {newest}; upgrade whichever is older"),
            ));
        };
        Ok(Self { version, control: Control::open(interface)?, foreign: Foreign::open()? })
    }
}

/// Xen's version, if this is its control domain.
pub(super) fn ensure_dom0() -> Result<String, OpenError> {
    const HINT: &str = "run exoscope in dom0 of the host that runs the guest";
    match version() {
        None => Err(OpenError::not_found("this machine does not run on Xen", HINT)),
        Some(_) if !is_dom0() => {
            Err(OpenError::denied("this machine is a Xen guest, not dom0", HINT))
        }
        Some(version) => Ok(version),
    }
}

pub(crate) fn is_dom0() -> bool {
    let features = property("properties/features").and_then(|bits| {
        // The lowest word of the features comes last.
        u64::from_str_radix(bits.get(bits.len().saturating_sub(8)..)?, 16).ok()
    });
    features.is_some_and(|features| features & DOM0 != 0)
}

fn version() -> Option<String> {
    property("type").filter(|hypervisor| hypervisor == "xen")?;
    Some(format!("{}.{}", property("version/major")?, property("version/minor")?))
}

fn property(name: &str) -> Option<String> {
    Some(fs::read_to_string(format!("/sys/hypervisor/{name}")).ok()?.trim().to_owned())
}
