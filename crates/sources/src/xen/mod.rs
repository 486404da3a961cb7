//! A guest of Xen's, read from dom0 through Xen's stable libraries, which are loaded on first use.
//!
//! A physical address here is what the guest's page tables hold: a guest frame under PVH and HVM,
//! and a machine frame under PV. Xen takes both as they are, and refuses any that the guest does
//! not own. So a PV guest's own list of its frames is never read.

mod bulk;
mod control;
mod dirty_log;
mod domain;
mod foreign;
mod host;
mod leases;
mod library;
mod monitor;
mod pause;
mod ram;
mod store;
mod vchan;
mod vcpu;

use std::sync::Arc;

use exoscope_memory::{Source, Succession};

pub use self::dirty_log::{DirtyLog, LogReading};
use self::domain::{Domain, Handle};
use self::host::Xen;
pub(crate) use self::host::is_dom0;
pub use self::host::{XenHost, xen_host};
pub use self::monitor::*;
use self::ram::ForeignRam;
use self::store::Entry;
pub use self::vchan::Vchan;
use crate::traps::unpatch;
use crate::{Door, OpenError, Opened, Vm};

/// The guests of the Xen whose dom0 this is.
pub fn vms() -> Result<Vec<Vm>, OpenError> {
    host::ensure_dom0()?;
    Ok(store::guests()?.iter().map(vm).collect())
}

fn vm(entry: &Entry) -> Vm {
    Vm {
        name: entry.name.clone(),
        target: format!("xen:{}", entry.id),
        hypervisor: "xen",
        pid: None,
        uuid: entry.uuid.clone(),
        id: Some(entry.id.to_string()),
    }
}

/// Opens a domain by id, name or UUID, if there is one.
pub(crate) fn open(name: &str) -> Result<Option<Opened>, OpenError> {
    let xen = Xen::get()?;
    if name == "0" || name == "Domain-0" {
        let hint = "name one of its guests; `exoscope vms` lists them";
        return Err(OpenError::unusable("that is dom0, in which exoscope runs", hint));
    }
    // As for `xl`, a number is an id first.
    let entry = match name.parse().ok().map(store::guest).transpose()?.flatten() {
        None => store::guests()?.into_iter().find(|entry| vm(entry).answers_to(name)),
        by_id => by_id,
    };
    entry.map(|entry| open_entry(xen, entry)).transpose()
}

pub(crate) fn no_such_domain() -> OpenError {
    OpenError::not_found(
        "no such Xen domain",
        "`exoscope vms` lists the running guests; names are case-sensitive",
    )
}

fn open_entry(xen: &'static Xen, entry: Entry) -> Result<Opened, OpenError> {
    let domain = Arc::new(Domain::open(xen, entry.id)?);
    let kind = entry.kind.as_deref().map(|kind| format!(", {kind}")).unwrap_or_default();
    let description = format!("Xen {} (domain {}){kind}", xen.version, entry.id);
    let memory = Box::new(ForeignRam::new(domain.clone())?);
    let door = MonitorDoor(domain.clone());
    let source = Source {
        target: Some(format!("xen:{}", entry.id).into()),
        uuid: entry.uuid.clone(),
        is_paravirtualized: domain.info().is_paravirtualized(),
        registers: Some(Box::new(Handle(domain.clone()))),
        run_state: Some(Box::new(Handle(domain.clone()))),
        cpu_clocks: Some(Box::new(Handle(domain.clone()))),
        pause: Some(Box::new(Handle(domain.clone()))),
        bulk: Some(Box::new(Handle(domain.clone()))),
        presence: Some(Box::new(Handle(domain.clone()))),
        succession: Some(Box::new(Heir { domain, entry: entry.clone() })),
        ..Source::new(entry.name, description, vec![memory])
    };
    Ok(Opened {
        source: unpatch(source, &door.shelf()),
        door: Some(Door::Xen(door)),
        file: None,
        files: None,
    })
}

/// Finds the domain that takes the place of one that has ended.
struct Heir {
    domain: Arc<Domain>,
    entry: Entry,
}

impl Succession for Heir {
    fn next(&self) -> Option<Source> {
        let mut guests = store::guests().ok()?;
        // A restore may ask for the old id again.
        guests.retain(|entry| entry.id != self.entry.id || self.domain.check().is_err());
        // The UUID survives a reboot, a restore and `xl rename`, but not a fresh `xl create`.
        let has_uuid = |entry: &&Entry| entry.uuid.is_some() && entry.uuid == self.entry.uuid;
        // One that got the name while the last still ran is another guest.
        let took_name = |entry: &&Entry| {
            entry.name == self.entry.name
                && entry.started.is_none_or(|time| time >= self.domain.ran_at())
        };
        let heir = guests.iter().find(has_uuid).or_else(|| guests.iter().find(took_name))?;
        let source = open_entry(self.domain.xen, heir.clone()).ok()?.source;
        source.check_presence().is_ok().then_some(source)
    }
}
