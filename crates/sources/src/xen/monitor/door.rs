//! Asks what a domain allows, before anything in it is changed.

use std::sync::Arc;

use exoscope_memory::{PhysAddr, Refusal};

use super::calls::{Calls, RingOrder, Topic};
use super::channel::DeviceModel;
use super::ring::VERSION;
use super::undo::undo;
use super::{Lookout, Monitor, refused, store};
use crate::traps::{Claim, Shelf};
use crate::xen::domain::Domain;

/// The way to a domain's breakpoints.
#[derive(Clone)]
pub struct MonitorDoor(pub(in crate::xen) Arc<Domain>);

/// What a domain and its host can do beyond an `int3`, or why not.
#[derive(Clone, Debug)]
pub struct Abilities {
    /// How many vCPUs the domain has.
    pub vcpus: u32,
    /// Single steps.
    pub steps: Result<(), Refusal>,
    /// Rights for frames.
    pub rights: Result<(), Refusal>,
    /// Several views of memory.
    pub views: Result<(), Refusal>,
}

/// A domain that nobody else traces, and in which nothing has been changed yet.
pub struct Claimed {
    /// What it can do.
    pub abilities: Abilities,
    pub(super) domain: Arc<Domain>,
    pub(super) claim: Claim,
}

impl MonitorDoor {
    fn calls(&self) -> Calls {
        Calls { xen: self.0.xen, id: self.0.id }
    }

    pub(crate) fn shelf(&self) -> Shelf {
        Shelf::of(&format!("xen-{}-{:032x}", self.0.id, u128::from_be_bytes(self.0.info().uuid)))
    }

    /// What the domain can do, unless it can have no breakpoints at all.
    pub fn abilities(&self) -> Result<Abilities, Refusal> {
        let (calls, info) = (self.calls(), self.0.info());
        if info.is_paravirtualized() {
            return Err(Refusal::new(
                "it is a PV guest, for which Xen sends no events",
                r#"run it with type="pvh" or type="hvm""#,
            ));
        }
        let version = calls.ring(RingOrder::Version).map_err(refused("offer events"))?;
        if version != VERSION {
            let cause = format!("Xen's events have version {version}, and not {VERSION}");
            return Err(Refusal::new(cause, "upgrade whichever of Xen and exoscope is older"));
        }
        let require = |has, cause, hint| if has { Ok(()) } else { Err(Refusal::new(cause, hint)) };
        let can_step = calls.offers(Topic::Step).map_err(refused("offer events"))?;
        let views = match calls.are_views_on().map_err(|error| error.raw_os_error()) {
            Ok(is_on) => {
                require(!is_on, "another program uses its altp2m views", "stop that program")
            }
            Err(Some(libc::EINVAL | libc::EPERM)) => Err(Refusal::new(
                "the domain may not have altp2m views",
                r#"add altp2m="external" to its configuration, and restart it"#,
            )),
            Err(_) => Err(Refusal::new(
                "this Xen has no altp2m views",
                "add altp2m=1 to Xen's command line, on an Intel processor",
            )),
        };
        Ok(Abilities {
            vcpus: info.vcpus().end,
            steps: require(
                can_step,
                "Xen cannot single-step on this processor",
                "that takes Intel's monitor trap flag; on AMD, use the methods skip and emulation",
            ),
            rights: require(
                calls.has_rights(),
                "Xen cannot trap reads of a page in this domain",
                "that takes an Intel processor and hap=1; on AMD, breakpoints cannot be hidden",
            ),
            views,
        })
    }

    /// Writes bytes that lie within one page.
    pub fn store(&self, at: PhysAddr, bytes: &[u8]) -> Result<(), Refusal> {
        store(self.calls(), &DeviceModel::open()?, at, bytes)
            .map_err(refused("map the page for writing"))
    }

    /// What sees a live migration of the domain coming.
    pub fn lookout(&self) -> Lookout {
        Lookout::new(self.0.id)
    }

    /// Takes the domain, and undoes whatever an earlier tracer has left in it.
    pub fn claim(&self) -> Result<Claimed, Refusal> {
        self.abilities()?;
        let claim = self.shelf().claim()?;
        claim.shelf.load().map_err(|error| claim.shelf.trouble(&error))?;
        undo(self.calls(), self.0.info().uuid, &claim.shelf, None)
            .map_err(refused("remove what an earlier tracer has left"))?;
        if self.calls().has_ring() {
            return Err(Refusal::new(
                "another program listens to its events",
                "stop that program; Xen allows one for each domain",
            ));
        }
        Ok(Claimed { abilities: self.abilities()?, domain: self.0.clone(), claim })
    }
}

impl Claimed {
    /// Starts to listen. With views, every vCPU is put in [`View::Trapped`](super::View::Trapped).
    pub fn listen(self, with_views: bool) -> Result<Monitor, Refusal> {
        let monitor = Monitor::start(self, with_views)?;
        monitor.report_breakpoints(true).map(|()| monitor)
    }

    /// The same, but no vCPU stops until that is asked for.
    pub fn listen_quietly(self) -> Result<Monitor, Refusal> {
        Monitor::start(self, false)
    }
}
