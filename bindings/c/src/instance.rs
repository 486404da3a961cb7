//! One guest that a program has opened.

use std::collections::HashMap;
use std::ffi::{CString, OsString};

use exoscope::internal::bare::{self, Control};
use exoscope::{Architecture, Guest, Pause};

use crate::events::Events;
use crate::failure::{Failure, Outcome, Status};
use crate::handles::Handle;
use crate::init::Mode;

pub struct Instance {
    pub guest: Guest,
    pub target: OsString,
    pub mode: Mode,
    pub id: u64,
    pub architecture: Architecture,
    pub page_mode: u32,
    pub paging_levels: u8,
    pub may_write: bool,
    /// It is there from the start with events, and else from the first write.
    pub control: Option<Control>,
    pub events: Option<Events>,
    /// The symbols' names that the program has been lent.
    pub names: HashMap<Vec<u8>, CString>,
    pub pauses: Pauses,
}

/// They are counted, as Xen's are.
#[derive(Default)]
pub struct Pauses {
    count: usize,
    /// With none, the control holds the guest.
    own: Option<Pause>,
}

impl Instance {
    pub fn ensure_may_write(&self) -> Outcome {
        self.may_write.then_some(()).ok_or_else(|| {
            Failure::loud("changing a guest needs an opt-in; set EXOSCOPE_ALLOW_WRITES=1, or give the flag VMI_INIT_EXOSCOPE_WRITES")
        })
    }

    pub fn control(&mut self) -> Outcome<&mut Control> {
        let control =
            self.control.take().map_or_else(|| bare::control(&mut self.guest, false), Ok)?;
        Ok(self.control.insert(control))
    }

    /// A pause that QEMU's stub does not know of would end with its next order.
    fn holder(&mut self) -> Option<&mut Control> {
        self.control.as_mut().filter(|_| self.events.is_some() || self.mode == Mode::Kvm)
    }

    fn pause(&mut self) -> Outcome {
        if self.pauses.count == 0 {
            match self.holder() {
                Some(control) => control.hold(true)?,
                None => self.pauses.own = Some(self.guest.pause()?),
            }
        }
        self.pauses.count += 1;
        Ok(())
    }

    /// Without a pause it does nothing, since programs resume on every way out.
    fn resume(&mut self) -> Outcome {
        let was_last = self.pauses.count == 1;
        self.pauses.count = self.pauses.count.saturating_sub(1);
        match self.pauses.own.take_if(|_| was_last) {
            Some(pause) => Ok(pause.resume()?),
            None => Ok(self
                .holder()
                .filter(|_| was_last)
                .map_or(Ok(()), |control| control.hold(false))?),
        }
    }

    pub fn close(self) -> Outcome {
        let released = self.control.map_or(Ok(()), Control::close);
        self.pauses.own.map_or(Ok(()), Pause::resume)?;
        Ok(released?)
    }
}

#[unsafe(no_mangle)]
extern "C" fn vmi_pause_vm(vmi: Handle) -> Status {
    vmi.status(Instance::pause)
}

#[unsafe(no_mangle)]
extern "C" fn vmi_resume_vm(vmi: Handle) -> Status {
    vmi.status(Instance::resume)
}
