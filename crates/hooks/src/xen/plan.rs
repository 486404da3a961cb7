//! Which methods and which hiding a domain allows.

use exoscope_memory::Refusal;
use exoscope_sources::{Abilities, Rights};

use crate::backend::cannot_skip;
use crate::code::Code;
use crate::site::Place;
use crate::{BreakpointOptions, Hiding, Method};

#[derive(Clone, Copy)]
pub(crate) struct Plan {
    pub hiding: Hiding,
    /// Whether traps lie in copies of the guest's pages.
    pub has_views: bool,
    /// Whether writes to a trapped page stop the vCPU.
    pub has_rights: bool,
    pub vcpus: u32,
    force: bool,
    may_repair: bool,
    can_step: bool,
}

impl Plan {
    pub fn new(abilities: &Abilities, options: &BreakpointOptions) -> Result<Self, Refusal> {
        if options.gdb.is_some() {
            return Err(Refusal::new("it runs on Xen, which has no GDB stub", "leave --gdb out"));
        }
        let needs_views = matches!(options.method, Some(Method::Altp2m | Method::Altp2mFast));
        let has_rights = abilities.rights.is_ok() && abilities.steps.is_ok();
        // A view does not survive a live migration, so one is used only on request.
        let best = if needs_views {
            Hiding::View
        } else if has_rights {
            Hiding::Answer
        } else {
            Hiding::Off
        };
        let hiding = options.hiding.unwrap_or(best);
        if hiding == Hiding::Hardware {
            return Err(Refusal::new(
                "Xen offers no hardware breakpoints",
                "hide them with answer or view",
            ));
        }
        let has_views = needs_views || hiding == Hiding::View;
        if has_views || hiding != Hiding::Off {
            abilities.rights.clone()?;
        }
        if has_views || hiding != Hiding::Off || options.method == Some(Method::Repair) {
            abilities.steps.clone()?;
        }
        if has_views {
            abilities.views.clone()?;
        }
        let (vcpus, can_step) = (abilities.vcpus, abilities.steps.is_ok());
        let may_repair = can_step && (vcpus == 1 || options.force);
        if options.method == Some(Method::Repair) && !may_repair {
            return Err(Refusal::new(
                format!(
                    "it has {vcpus} vCPUs, and repair misses the calls of one while another steps"
                ),
                "leave the method out, or accept that with --force",
            ));
        }
        Ok(Self {
            hiding,
            has_views,
            has_rights,
            vcpus,
            force: options.force,
            may_repair,
            can_step,
        })
    }

    /// The method for a site, if it allows the one that is wanted or else any that is safe.
    pub fn vet(&self, place: &Place, wanted: Option<Method>) -> Result<Method, Refusal> {
        if place.process.is_some() && self.hiding == Hiding::Off && !self.force {
            return Err(Refusal::new(
                "a breakpoint in a process is not hidden here, so a copy of its page would keep it, and kill a program",
                "hide it, which takes an Intel processor, or accept that with --force",
            ));
        }
        let method = self.method(&place.code, wanted);
        match wanted {
            _ if place.code.is_int3() => Ok(wanted.unwrap_or(Method::Skip)),
            Some(Method::Skip) if method != Method::Skip => Err(cannot_skip(place)),
            _ if wanted.is_some_and(|wanted| wanted != method)
                || !self.is_safe(method, &place.code) =>
            {
                Err(Refusal::new(
                    format!("the instruction at {} is not safe to emulate", place.at),
                    "step through it with the method altp2m-fast, or choose an instruction next to it",
                ))
            }
            _ => Ok(method),
        }
    }

    fn is_safe(&self, method: Method, code: &Code) -> bool {
        match method {
            Method::Repair => self.may_repair,
            Method::Emulation => code.is_ordinary(),
            _ => true,
        }
    }

    /// The guest may patch a site at any time, so there must always be one.
    pub fn method(&self, code: &Code, wanted: Option<Method>) -> Method {
        // A store would take a writable mapping of the stack, and Xen's emulator needs none.
        let can_skip = code.skip.is_some_and(|skip| !skip.stores());
        match wanted {
            None | Some(Method::Skip) if can_skip => Method::Skip,
            None | Some(Method::Skip | Method::Emulation) => self.without_skip(code),
            Some(stepping) => stepping,
        }
    }

    pub fn without_skip(&self, code: &Code) -> Method {
        if code.is_ordinary() || !self.can_step { Method::Emulation } else { self.stepping() }
    }

    pub fn stepping(&self) -> Method {
        if self.has_views { Method::Altp2mFast } else { Method::Repair }
    }

    /// What a vCPU may do to a trapped page without stopping.
    pub fn rights(&self) -> Rights {
        if self.hiding == Hiding::Off { Rights::ReadAndExecute } else { Rights::Execute }
    }
}
