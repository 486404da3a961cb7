//! One domain id, from its creation to its end.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::SystemTime;

use exoscope_memory::x86_64::{RegisterSet, Vcpu};
use exoscope_memory::{CpuClocks, CpuTime, Presence, Registers, Run, RunState, SourceLost};

use super::control::DomainInfo;
use super::host::Xen;
use super::store;
use crate::OpenError;

pub(super) struct Domain {
    pub xen: &'static Xen,
    pub id: u16,
    /// What Xen last said of it.
    last: Mutex<DomainInfo>,
    /// When it was last seen to run.
    ran_at: Mutex<SystemTime>,
    lost: OnceLock<SourceLost>,
}

impl Domain {
    pub fn open(xen: &'static Xen, id: u16) -> Result<Self, OpenError> {
        let info = xen.control.domain(id).map_err(|error| match error.raw_os_error() {
            Some(libc::EACCES) => OpenError::unusable(
                format!("this Xen {} refuses that release's control interface", xen.version),
                "use a release build of Xen; if it is one, check its XSM policy",
            ),
            _ => OpenError::denied(
                format!("Xen does not tell the domain's state: {error}"),
                "run as root in dom0, and check Xen's XSM policy",
            ),
        })?;
        let last = Mutex::new(info.ok_or_else(super::no_such_domain)?);
        Ok(Self { xen, id, last, ran_at: Mutex::new(SystemTime::now()), lost: OnceLock::new() })
    }

    /// Asks Xen for its state. Once it is gone, this gives the last.
    pub fn info(&self) -> DomainInfo {
        let mut last = lock(&self.last);
        if self.lost.get().is_none() {
            match self.xen.control.domain(self.id) {
                // An id is used again in time.
                Ok(Some(info)) if info.uuid == last.uuid && !info.is_dying() => {
                    *last = info;
                    if matches!(info.run(), Run::Running | Run::Idle) {
                        *lock(&self.ran_at) = SystemTime::now();
                    }
                }
                Ok(dead) => {
                    // While a page of it is mapped, Xen still knows why it ended.
                    *last = dead.filter(|info| info.uuid == last.uuid).unwrap_or(*last);
                    self.lose(epitaph(last.run()));
                }
                Err(error) => {
                    self.lose(&format!("Xen no longer tells the domain's state: {error}"))
                }
            }
        }
        *last
    }

    pub fn ran_at(&self) -> SystemTime {
        *lock(&self.ran_at)
    }

    /// Fails once it is gone.
    pub fn check(&self) -> Result<(), SourceLost> {
        self.info();
        self.health()
    }

    /// Fails once it is known to be gone.
    pub fn health(&self) -> Result<(), SourceLost> {
        self.lost.get().cloned().map_or(Ok(()), Err)
    }

    /// Tells a frame that it never had from one that its end has taken. Xen calls a domain dying
    /// only after all of them are gone.
    pub fn explain_absence(&self) {
        let run = self.info().run();
        if !matches!(run, Run::Running | Run::Idle)
            && self.health().is_ok()
            && matches!(store::guest(self.id), Ok(None))
        {
            self.lose(epitaph(run));
        }
    }

    pub fn lose(&self, reason: &str) {
        let _ = self.lost.set(SourceLost(reason.into()));
    }
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn epitaph(last: Run) -> &'static str {
    match last {
        Run::Suspended => "the domain was saved, or moved to another host",
        Run::Rebooting => "the domain has ended, to reboot",
        Run::Crashed => "the domain has crashed",
        Run::PoweredOff => "the domain has shut down",
        Run::Unstarted | Run::Running | Run::Idle | Run::Paused => "the domain was destroyed",
    }
}

/// A domain's abilities as a source.
pub(super) struct Handle(pub Arc<Domain>);

impl Registers for Handle {
    fn vcpus(&self) -> Option<Vec<Vcpu>> {
        let Domain { xen, id, .. } = *self.0;
        let info = self.0.info();
        let read = |vcpu| xen.control.vcpu(id, vcpu, info.is_paravirtualized());
        Some(info.vcpus().filter_map(read).collect())
    }

    fn sets(&self) -> Option<Vec<RegisterSet>> {
        let (Domain { xen, id, .. }, info) = (&*self.0, self.0.info());
        Some(
            info.vcpus()
                .filter_map(|vcpu| xen.control.registers(*id, vcpu, info.is_paravirtualized()))
                .collect(),
        )
    }

    fn pauses(&self) -> bool {
        true
    }
}

impl CpuClocks for Handle {
    fn times(&self) -> Option<Vec<CpuTime>> {
        let Domain { xen, id, .. } = *self.0;
        let vcpus = self.0.info().vcpus();
        self.0.health().ok()?;
        vcpus.map(|vcpu| xen.control.cpu_time(id, vcpu)).collect()
    }
}

impl RunState for Handle {
    fn now(&self) -> Option<Run> {
        Some(self.0.info().run())
    }
}

impl Presence for Handle {
    fn check(&self) -> Result<(), SourceLost> {
        self.0.check()
    }
}
