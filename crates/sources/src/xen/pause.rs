//! Holds a domain still. Xen counts pauses, so one that somebody adds meanwhile outlasts ours.
#![allow(unsafe_code)]

use exoscope_memory::{Pause, Paused, Refusal};

use super::domain::{Domain, Handle};
use crate::guardian::Guardian;

pub(super) const PAUSE_DOMAIN: u32 = 3;
pub(super) const UNPAUSE_DOMAIN: u32 = 4;
const BY_HAND: &str = "`xl unpause` resumes it";

impl Pause for Handle {
    fn pause(&self) -> Result<Option<Box<dyn Paused>>, Refusal> {
        let Domain { xen, id, .. } = *self.0;
        if !self.0.info().run().is_moving() {
            return Ok(None);
        }
        // SAFETY: the command takes no body.
        let resume = move || match unsafe { xen.control.bare_domctl(UNPAUSE_DOMAIN, id) } {
            Ok(()) => true,
            // Somebody has unpaused it already, or destroyed it.
            Err(error) => matches!(error.raw_os_error(), Some(libc::EINVAL | libc::ESRCH)),
        };
        let device = Some(xen.control.descriptor);
        // SAFETY: `resume` makes one system call, on that device.
        let guardian = unsafe { Guardian::start(resume, device, BY_HAND) }?;
        if let Err(refusal) = self.pause_once() {
            guardian.dismiss();
            return Err(refusal);
        }
        Ok(Some(Box::new(guardian)))
    }

    fn impose(&self) -> Result<(), Refusal> {
        if self.0.info().run().is_moving() { self.pause_once() } else { Ok(()) }
    }

    fn lift(&self) -> Result<(), Refusal> {
        // SAFETY: the command takes no body.
        unsafe { self.0.xen.control.bare_domctl(UNPAUSE_DOMAIN, self.0.id) }.map_err(|error| {
            Refusal {
                cause: format!("Xen does not resume the domain: {error}"),
                hint: BY_HAND.into(),
            }
        })
    }
}

impl Handle {
    fn pause_once(&self) -> Result<(), Refusal> {
        let Domain { xen, id, .. } = *self.0;
        // SAFETY: the command takes no body.
        let outcome = unsafe { xen.control.domctl(PAUSE_DOMAIN, id, |_: *mut ()| 0_u64) };
        outcome.map(drop).map_err(|error| Refusal {
            cause: format!("Xen does not pause the domain: {error}"),
            hint: "check Xen's XSM policy, or dump it as it runs".into(),
        })
    }
}
