//! A guest's vCPUs: their registers, and holding them still.

use exoscope_linux::GuestText;
use exoscope_memory::x86_64::RegisterSet;
use exoscope_memory::{Paused, Refusal};

use crate::error::Problem;
use crate::{Error, ErrorKind, Guest, Result};

/// A busy QMP socket gives no answer, and each question waits only briefly.
const TRIES: usize = 10;

/// Holds a guest still until it is dropped, or until this process is killed.
#[must_use = "dropping it resumes the guest"]
pub struct Pause {
    target: GuestText,
    hold: Option<Box<dyn Paused>>,
}

impl Guest {
    /// Stops the guest, so that many reads agree with each other. An image, or a guest that is
    /// paused already, is left as it is, so pauses do not nest. This forks a child process, which does the resuming.
    pub fn pause(&mut self) -> Result<Pause> {
        self.refresh()?;
        self.opened.find_writer();
        let hold = self.opened.hold().map_err(|refusal| refused("pause", refusal, &self.target))?;
        Ok(Pause { target: self.target.clone(), hold })
    }

    /// The registers of each online vCPU of an x86 guest, as far as its source gives them. On Xen,
    /// this pauses each for a moment.
    pub fn registers(&mut self) -> Result<Vec<RegisterSet>> {
        self.refresh()?;
        let source = self.opened.source.registers.as_ref();
        source.and_then(|source| (0..TRIES).find_map(|_| source.sets())).ok_or_else(|| {
            let hint = "they come from Xen, from a free QMP socket of an x86 guest, or from a dump that has them";
            Problem::new(ErrorKind::Unreadable, "its source gives no registers", hint).at(&self.target)
        })
    }
}

impl Pause {
    /// Lets the guest run. Dropping it does so too, but cannot say if that failed.
    pub fn resume(self) -> Result<()> {
        let outcome = self.hold.map_or(Ok(()), |hold| hold.resume());
        outcome.map_err(|refusal| refused("resume", refusal, &self.target))
    }
}

fn refused(verb: &'static str, Refusal { cause, hint }: Refusal, target: &GuestText) -> Error {
    Problem::quoting(ErrorKind::Refused, &cause, &hint).at(target).in_order_to(verb)
}
