//! A domain's memory. Between looks, a thread of its own keeps the mappings from doing harm.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};
use std::{io, thread};

use exoscope_memory::{
    Access, Hold, PAGE_SIZE, Page, PagedMemory, PhysAddr, PhysicalMemory, ReadError, Run,
    SinglePage, SinglePages, SourceLost,
};

use super::domain::{Domain, Handle, lock};
use super::foreign::ForeignMapping;
use super::leases::{Leases, Mapper, Mapping};
use crate::OpenError;

/// Page tables can name no higher address.
const END: PhysAddr = PhysAddr(1 << 52);
/// A finding takes longer than this to confirm, so none rests on pages that a balloon has replaced.
const STATE_HOLDS: Duration = Duration::from_millis(40);
const MAP_TRIES: usize = 10;
const MAP_RETRY: Duration = Duration::from_millis(100);
const KEEPER_PERIOD: Duration = Duration::from_millis(250);

pub(super) struct ForeignRam {
    domain: Arc<Domain>,
    /// Where the mappings lie between looks, within the keeper's reach.
    parked: Arc<Parking>,
    /// Where they lie during one.
    held: RefCell<Option<Box<Mappings>>>,
    holds: Cell<usize>,
    /// Whether a read has failed since the domain's health was last looked into.
    has_missed: Cell<bool>,
}

type Parking = Mutex<Option<Box<Mappings>>>;

struct Mappings {
    domain: Arc<Domain>,
    leases: Leases<Arc<Domain>>,
    /// One page that is never read. While it is mapped, Xen remembers why the domain ended.
    witness: Option<ForeignMapping>,
    /// How many pages the domain owned when Xen was last asked, and when that was.
    size: u64,
    asked_at: Instant,
}

impl Mapper for Arc<Domain> {
    type Mapping = ForeignMapping;

    fn map(&self, frames: &[u64]) -> Option<ForeignMapping> {
        self.health().ok()?;
        let map = || self.xen.foreign.map(self.id, frames);
        // A shortage of memory in dom0 may pass.
        let again = |outcome: io::Result<_>, _| {
            outcome.or_else(|_| {
                thread::sleep(MAP_RETRY);
                map()
            })
        };
        let mapping = (1..MAP_TRIES).fold(map(), again);
        mapping.map_err(|error| self.lose(&format!("dom0 cannot map its memory: {error}"))).ok()
    }

    fn has_room(&self) -> bool {
        self.xen.foreign.has_room()
    }
}

impl Mappings {
    /// May unmap anything.
    fn tend(&mut self) {
        let now = Instant::now();
        if now - self.asked_at >= STATE_HOLDS {
            self.ask_xen(now);
        }
    }

    fn ask_xen(&mut self, now: Instant) {
        self.asked_at = now;
        let info = self.domain.info();
        // Xen backs a frame when it is mapped, and crashes the guest if it has no page left for
        // that. The danger passes for good once the guest's balloon has first filled.
        self.leases.is_sparing = self.leases.is_sparing
            && (info.run() == Run::Unstarted
                || self.domain.xen.control.is_overcommitted(self.domain.id));
        let is_gone = self.domain.health().is_err();
        // A balloon that moves may have taken any page, or put a new one behind any frame.
        if std::mem::replace(&mut self.size, info.pages) != info.pages || is_gone {
            self.leases.clear();
        }
        self.leases.upkeep(now);
        if is_gone {
            self.witness = None;
        } else if self.witness.is_none() {
            self.witness = self.leases.any_frame().and_then(|frame| self.domain.map(&[frame]));
        }
    }
}

impl ForeignRam {
    pub fn new(domain: Arc<Domain>) -> Result<Self, OpenError> {
        let now = Instant::now();
        let mut mappings = Box::new(Mappings {
            domain: domain.clone(),
            leases: Leases::new(domain.clone(), now),
            witness: None,
            size: 0,
            asked_at: now,
        });
        mappings.leases.is_sparing = true;
        mappings.ask_xen(now);
        let parked = Arc::new(Mutex::new(Some(mappings)));
        let reach = Arc::downgrade(&parked);
        (thread::Builder::new().name("xen-keeper".into()).spawn(move || keep(&reach)))
            .map_err(|error| OpenError::unusable(error.to_string(), "try again"))?;
        Ok(Self {
            domain,
            parked,
            held: RefCell::new(None),
            holds: Cell::new(0),
            has_missed: Cell::new(false),
        })
    }
}

/// The reader may be asleep, or blocked on its output, when the domain dies or balloons.
fn keep(parked: &Weak<Parking>) {
    loop {
        thread::sleep(KEEPER_PERIOD);
        let Some(parked) = parked.upgrade() else { return };
        lock(&parked).iter_mut().for_each(|mappings| mappings.tend());
    }
}

impl PhysicalMemory for ForeignRam {
    fn ranges(&self) -> Vec<Range<PhysAddr>> {
        vec![PhysAddr(0)..END]
    }

    fn size(&self) -> u64 {
        self.domain.info().pages * PAGE_SIZE
    }

    /// Xen does not say. Its registers find the kernel, so nothing needs to search.
    fn populated(&self, _: Range<PhysAddr>) -> Vec<Range<PhysAddr>> {
        Vec::new()
    }

    fn read(&self, mut at: PhysAddr, mut into: &mut [u8]) -> Result<(), ReadError> {
        if at >= END {
            return Err(ReadError::Absent(at));
        }
        let _hold = Hold::new(self);
        let mut held = self.held.borrow_mut();
        let leases = &mut held.as_mut().ok_or(ReadError::Absent(at))?.leases;
        leases.prepare(at.0 / PAGE_SIZE..=(at.0 + into.len().saturating_sub(1) as u64) / PAGE_SIZE);
        while !into.is_empty() {
            let (part, rest) =
                into.split_at_mut(into.len().min((PAGE_SIZE - at.page_offset()) as usize));
            let Some(page) = leases.passing(at.0 / PAGE_SIZE) else {
                self.has_missed.set(true);
                return Err(ReadError::Absent(at));
            };
            // SAFETY: the page stays mapped until the next call to `leases`.
            unsafe { Page::new(page).copy(at, part) };
            (at, into) = (at + part.len() as u64, rest);
        }
        Ok(())
    }

    fn access(&self) -> Access<'_> {
        Access::Paged(self)
    }

    fn health(&self) -> Result<(), SourceLost> {
        if self.has_missed.take() {
            self.domain.explain_absence();
        }
        self.domain.health()
    }

    fn single_pages(&self) -> Option<Box<dyn SinglePages>> {
        Some(Box::new(Handle(self.domain.clone())))
    }
}

impl SinglePages for Handle {
    fn map(&self, start: PhysAddr) -> Option<Box<dyn SinglePage>> {
        let mapping = self.0.map(&[start.0 / PAGE_SIZE])?;
        mapping.page(0).is_some().then(|| Box::new(mapping) as _)
    }
}

// SAFETY: only `tend` unmaps a page that was kept, and it runs only while there is no hold.
unsafe impl PagedMemory for ForeignRam {
    fn hold(&self) {
        if self.holds.replace(self.holds.get() + 1) == 0 {
            let mut mappings = lock(&self.parked).take();
            mappings.iter_mut().for_each(|mappings| mappings.tend());
            self.held.replace(mappings);
        }
    }

    unsafe fn release(&self) {
        if self.holds.replace(self.holds.get() - 1) == 1 {
            *lock(&self.parked) = self.held.take();
        }
    }

    #[inline]
    fn page(&self, at: PhysAddr) -> Option<Page<'_>> {
        let mut held = self.held.borrow_mut();
        held.as_mut().filter(|_| at < END)?.leases.kept(at.0 / PAGE_SIZE).map(Page::new)
    }
}
