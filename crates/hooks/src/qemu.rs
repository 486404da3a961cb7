//! Breakpoints on QEMU, through its GDB stub. They lie at virtual addresses, in every process.

use std::time::{Duration, Instant};

use exoscope_memory::x86_64::Context;
use exoscope_memory::{PageTables, PhysAddr, Refusal, View, VirtAddr};
use exoscope_sources::{Kind, Stub, StubDoor, Waker};
use foldhash::HashMap;

use crate::backend::{Backend, Judge, Key, Stop, cannot_skip};
use crate::code::Code;
use crate::sight::{Sight, reach};
use crate::site::Place;
use crate::skip::Data;
use crate::{BreakpointOptions, Hiding, Method};

/// A migration would take a software breakpoint along, so one is looked for this often.
const BETWEEN_SURVEYS: Duration = Duration::from_millis(200);

pub(crate) struct Qemu {
    stub: Stub,
    traps: HashMap<Key, Trap>,
    wanted: Option<Hiding>,
    has_software: bool,
    surveyed_at: Instant,
}

struct Trap {
    physical: PhysAddr,
    original: u8,
    is_fixed: bool,
    is_in_process: bool,
    may_skip: bool,
    armed_as: Option<Kind>,
    is_in_record: bool,
}

/// The memory of the vCPU that has stopped.
struct Memory<'a, 'v> {
    stub: &'a mut Stub,
    view: &'a View<'v>,
    context: &'a Context,
}

impl Data for Memory<'_, '_> {
    fn load(&mut self, at: VirtAddr, into: &mut [u8]) -> bool {
        let found =
            reach(self.view, self.context, at, into.len()).filter(|reach| reach.loads_plainly);
        found.is_some_and(|reach| self.view.read(reach.at, into).is_ok())
    }

    fn store(&mut self, at: VirtAddr, bytes: &[u8]) -> bool {
        reach(self.view, self.context, at, bytes.len()).is_some_and(|reach| reach.stores_plainly)
            && matches!(self.stub.store(at, bytes), Ok(true))
    }
}

pub(crate) fn vet_options(options: &BreakpointOptions) -> Result<(), Refusal> {
    let method = options.method.filter(|method| !matches!(method, Method::Skip | Method::Repair));
    let hiding = options.hiding.filter(|hiding| matches!(hiding, Hiding::Answer | Hiding::View));
    match (method, hiding) {
        (Some(method), _) => Err(Refusal::new(
            format!("the method {method} needs Xen"),
            "QEMU allows skip and repair",
        )),
        (_, Some(hiding)) => Err(Refusal::new(
            format!("the hiding {hiding} needs Xen"),
            "QEMU allows hardware and off",
        )),
        _ => Ok(()),
    }
}

/// Repair is safe here, since the other vCPUs stand still during the step.
pub(crate) fn vet(place: &Place, wanted: Option<Method>) -> Result<Method, Refusal> {
    match (wanted, place.code.skip.is_some() || place.code.is_int3()) {
        (None | Some(Method::Skip), true) => Ok(Method::Skip),
        (Some(Method::Skip), false) => Err(cannot_skip(place)),
        _ => Ok(Method::Repair),
    }
}

impl Qemu {
    pub fn start(door: &StubDoor, options: &BreakpointOptions) -> Result<Self, Refusal> {
        Ok(Self {
            stub: door.open(options.gdb.as_deref())?,
            traps: HashMap::default(),
            wanted: options.hiding,
            has_software: options.hiding == Some(Hiding::Off),
            surveyed_at: Instant::now(),
        })
    }

    fn insert(&mut self, key: Key) -> Result<Kind, Refusal> {
        let at = VirtAddr(key.0);
        if self.wanted != Some(Hiding::Off) && self.stub.insert(at, Kind::Hardware)? {
            return Ok(Kind::Hardware);
        }
        let trap = self.traps.get_mut(&key).expect("it is being armed");
        // KVM would write the `int3` into whichever process runs, and into pages that others share.
        if self.wanted == Some(Hiding::Hardware) || self.stub.has_kvm && trap.is_in_process {
            let cause = format!("no hardware breakpoint is left for {at}: KVM has four");
            return Err(Refusal::new(
                cause,
                "trace fewer calls, or leave --hiding out; an address in a process needs one",
            ));
        }
        if self.stub.has_kvm && !trap.is_in_record {
            self.stub.note_patch(trap.physical, Some(trap.original))?;
            trap.is_in_record = true;
        }
        self.has_software = true;
        let cause = || {
            let hint = "with page-table isolation, KVM can only while the guest is in its kernel; try again, or trace fewer calls";
            Refusal::new(format!("QEMU sets no software breakpoint at {at}"), hint)
        };
        self.stub.insert(at, Kind::Software)?.then_some(Kind::Software).ok_or_else(cause)
    }
}

impl Backend for Qemu {
    fn waker(&self) -> Waker {
        self.stub.waker()
    }

    fn key(&self, place: &Place) -> Key {
        Key(place.at.0)
    }

    fn is_bound_to_pages(&self) -> bool {
        false
    }

    fn hiding(&self) -> Hiding {
        if self.has_software { Hiding::Off } else { Hiding::Hardware }
    }

    fn add(&mut self, place: &Place, method: Option<Method>) -> Result<(), Refusal> {
        let trap = Trap {
            physical: place.physical,
            original: place.code.bytes[0],
            is_fixed: place.is_fixed,
            is_in_process: place.process.is_some(),
            may_skip: method != Some(Method::Repair),
            armed_as: None,
            is_in_record: false,
        };
        self.traps.insert(self.key(place), trap);
        Ok(())
    }

    fn has(&self, key: Key) -> bool {
        self.traps.contains_key(&key)
    }

    fn arm(&mut self, key: Key, is_armed: bool) -> Result<(), Refusal> {
        let armed_as = match self.traps.get(&key).map(|trap| trap.armed_as) {
            Some(None) if is_armed => Some(self.insert(key)?),
            Some(Some(kind)) if !is_armed => {
                self.stub.remove(VirtAddr(key.0), kind).map(|_| None)?
            }
            _ => return Ok(()),
        };
        self.traps.entry(key).and_modify(|trap| trap.armed_as = armed_as);
        Ok(())
    }

    fn remove(&mut self, key: Key) -> Result<(), Refusal> {
        let Some(trap) = self.traps.remove(&key) else { return Ok(()) };
        let is_gone =
            trap.armed_as.map_or(Ok(true), |kind| self.stub.remove(VirtAddr(key.0), kind))?;
        if is_gone && trap.is_in_record {
            self.stub.note_patch(trap.physical, None)
        } else {
            Ok(())
        }
    }

    fn wait(&mut self, sight: &Sight<'_>, _: Judge<'_>) -> Result<Option<Stop>, Refusal> {
        let Some((vcpu, context)) = self.stub.wait()? else { return Ok(None) };
        let stop = Stop { key: Key(context.rip), vcpu, context };
        if self.traps.get(&stop.key).is_none_or(|trap| trap.armed_as.is_none()) {
            // One that somebody has left would stop this vCPU again and again.
            for kind in [Kind::Hardware, Kind::Software] {
                self.stub.remove(VirtAddr(context.rip), kind)?;
            }
        }
        // After a reboot, another kernel's code lies at the same address.
        let is_ours = |trap: &Trap| {
            let found = |tables: PageTables| {
                sight.view(|view| tables.reach(view, VirtAddr(context.rip)).ok())
            };
            trap.armed_as.is_some()
                && (!trap.is_fixed
                    || context
                        .page_tables()
                        .and_then(found)
                        .is_some_and(|reach| reach.at == trap.physical))
        };
        if self.traps.get(&stop.key).is_some_and(is_ours) {
            Ok(Some(stop))
        } else {
            self.resume(sight, &stop).map(|()| None)
        }
    }

    fn resume(
        &mut self,
        sight: &Sight<'_>,
        &Stop { key, ref context, .. }: &Stop,
    ) -> Result<(), Refusal> {
        let Some(trap) = self.traps.get(&key).filter(|trap| trap.armed_as.is_some()) else {
            return self.stub.resume(None);
        };
        let mut after = *context;
        // No write of the guest's is seen, so its code is read afresh.
        let is_done = trap.may_skip
            && sight.view(|view| {
                let at = VirtAddr(context.rip);
                let is_code = reach(view, context, at, 1).is_some_and(|reach| reach.is_executable);
                let code = context
                    .page_tables()
                    .and_then(|tables| Code::read(view, tables, at, context.is_64_bit));
                let skip = code.and_then(|code| code.skip).filter(|_| is_code);
                skip.is_some_and(|skip| {
                    skip.run(&mut after, &mut Memory { stub: &mut self.stub, view, context })
                })
            });
        if is_done {
            return self.stub.resume(Some(&after));
        }
        self.arm(key, false)?;
        self.stub.step()?;
        self.arm(key, true)?;
        self.stub.resume(None)
    }

    fn divert(&mut self, context: &Context) -> Result<(), Refusal> {
        self.stub.resume(Some(context))
    }

    fn store(&mut self, (at, _): (VirtAddr, PhysAddr), bytes: &[u8]) -> bool {
        matches!(self.stub.store(at, bytes), Ok(true))
    }

    /// Each hit stops them all.
    fn pause(&mut self, _: bool) -> Result<(), Refusal> {
        Ok(())
    }

    fn tend(&mut self, _: Judge<'_>) -> Result<(), Refusal> {
        if self.has_software && self.surveyed_at.elapsed() >= BETWEEN_SURVEYS {
            self.surveyed_at = Instant::now();
            self.stub.halt()?;
        }
        Ok(())
    }

    fn close(self: Box<Self>) -> Result<(), Refusal> {
        self.stub.close()
    }
}
