//! A page of the guest's that has traps, and the copy that holds them if there is one.

use exoscope_memory::x86_64::INT3;
use exoscope_memory::{PAGE_SIZE, PhysAddr};
use exoscope_sources::Frame;

use super::plan::Plan;
use crate::Method;
use crate::code::Code;

pub(super) const SIZE: usize = PAGE_SIZE as usize;

pub(super) struct Page {
    pub frame: u64,
    real: Frame,
    pub shadow: Option<(u64, Frame)>,
    pub traps: Vec<Trap>,
    /// Whether a vCPU may be writing to it, or reading it unaided.
    pub is_open: bool,
}

pub(super) struct Trap {
    pub offset: usize,
    pub code: Code,
    pub wanted: Option<Method>,
    pub method: Method,
    pub is_armed: bool,
    /// How many vCPUs are stepping through the instruction in its place.
    pub steppers: u32,
    /// Whether its page can be freed, and then filled by a device.
    pub may_move: bool,
}

impl Trap {
    /// Whether the instruction goes on in the next page, where writes are not seen.
    pub fn straddles(&self) -> bool {
        self.offset + self.code.instruction.len() > SIZE
    }
}

impl Page {
    pub fn new(frame: u64, real: Frame, shadow: Option<(u64, Frame)>) -> Self {
        Self { frame, real, shadow, traps: Vec::new(), is_open: false }
    }

    pub fn address(&self, trap: &Trap) -> PhysAddr {
        PhysAddr(self.frame * PAGE_SIZE) + trap.offset as u64
    }

    #[inline]
    pub fn find(&self, offset: usize) -> Option<usize> {
        self.traps.iter().position(|trap| trap.offset == offset)
    }

    /// The bytes of the guest's own page that may hold an `int3` of ours.
    pub fn patches(&self) -> impl Iterator<Item = (PhysAddr, u8)> {
        let in_place = self.traps.iter().filter(|_| self.shadow.is_none() && !self.is_open);
        in_place.map(|trap| (self.address(trap), trap.code.bytes[0]))
    }

    /// Puts a trap's `int3` there or takes it away, as its state demands.
    pub fn apply(&self, trap: &Trap) {
        let is_due = trap.is_armed && trap.steppers == 0;
        let (offset, original) = (trap.offset, trap.code.bytes[0]);
        match &self.shadow {
            Some((_, shadow)) => shadow.set(offset, if is_due { INT3 } else { original }),
            // While it is open, an `int3` there is the guest's.
            None if self.is_open => {}
            None if is_due => self.real.replace(offset, original, INT3),
            None => self.real.replace(offset, INT3, original),
        }
    }

    /// Takes every `int3` of ours out of the guest's own page, until it is closed.
    pub fn open(&mut self) {
        for (at, original) in self.patches() {
            self.real.replace(at.page_offset() as usize, INT3, original);
        }
        self.is_open = true;
    }

    /// The byte that the guest has put at an offset.
    pub fn byte(&self, offset: usize) -> u8 {
        let byte = self.real.get(offset);
        let may_be_ours = byte == INT3 && self.shadow.is_none() && !self.is_open;
        let trap = may_be_ours.then(|| self.find(offset)).flatten();
        trap.map_or(byte, |index| self.traps[index].code.bytes[0])
    }

    /// The bytes of an instruction, with those beyond the page as they were.
    pub fn instruction(&self, offset: usize, mut bytes: [u8; 16]) -> [u8; 16] {
        (offset..SIZE).zip(&mut bytes).for_each(|(offset, byte)| *byte = self.byte(offset));
        bytes
    }

    /// Whether the guest's page has changed unseen.
    pub fn is_stale(&self) -> bool {
        let has_changed =
            |trap: &Trap| self.instruction(trap.offset, trap.code.bytes) != trap.code.bytes;
        let is_lost =
            |trap: &Trap| trap.is_armed && trap.steppers == 0 && self.real.get(trap.offset) != INT3;
        match &self.shadow {
            Some((_, shadow)) => {
                (0..SIZE).any(|at| shadow.get(at) != self.real.get(at) && self.find(at).is_none())
            }
            None => self.traps.iter().any(|trap| has_changed(trap) || is_lost(trap)),
        }
    }

    /// Takes in what the guest has written. No vCPU may be running in the copy.
    pub fn refresh(&mut self, plan: &Plan) {
        for index in 0..self.traps.len() {
            let Trap { offset, code, .. } = self.traps[index];
            let code = Code::new(self.instruction(offset, code.bytes), true);
            let trap = &mut self.traps[index];
            (trap.code, trap.method) = (code, plan.method(&code, trap.wanted));
        }
        if let Some((_, shadow)) = &self.shadow {
            (0..SIZE).for_each(|offset| shadow.set(offset, self.real.get(offset)));
        }
    }
}
