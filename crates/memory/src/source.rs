//! What a source can do. Each ability is a trait of its own, so none has to answer "unsupported".

use std::ops::Range;

use crate::x86_64::Vcpu;
use crate::{Chunk, PhysAddr, ReadError, SourceLost};

/// A guest or an image, as the layers above see it.
pub struct Source {
    /// The ways in which its RAM may be laid out, the likeliest first. The guest's kernel decides.
    pub layouts: Vec<Box<dyn PhysicalMemory>>,
    /// Its vCPUs' registers, if it gives them.
    pub registers: Option<Box<dyn Registers>>,
    /// Whether it is paused, if it can tell.
    pub run_state: Option<Box<dyn RunState>>,
    /// Whether it still exists. Only a guest that is known to be live has this.
    pub presence: Option<Box<dyn Presence>>,
}

impl Source {
    /// A source of memory and nothing else.
    pub fn new(layouts: Vec<Box<dyn PhysicalMemory>>) -> Self {
        Self { layouts, registers: None, run_state: None, presence: None }
    }

    /// Fails once the guest is gone. A mapping of its RAM would outlive it unnoticed.
    pub fn check_presence(&self) -> Result<(), SourceLost> {
        self.presence.as_ref().map_or(Ok(()), |presence| presence.check())
    }
}

/// Guest RAM. Reading it changes nothing in the guest.
pub trait PhysicalMemory: Send {
    /// The addresses that hold RAM, in order.
    fn ranges(&self) -> Vec<Range<PhysAddr>>;

    /// The parts of `within`, one of [`Self::ranges`] or less, that the guest may have written.
    fn populated(&self, within: Range<PhysAddr>) -> Vec<Range<PhysAddr>>;

    /// Copies bytes out, of any length.
    fn read(&self, at: PhysAddr, into: &mut [u8]) -> Result<(), ReadError>;

    /// The fast way to make many small reads.
    fn access(&self) -> Access<'_>;

    /// Fails if a read so far has found the source broken.
    fn health(&self) -> Result<(), SourceLost>;
}

/// How a source serves many small reads.
#[derive(Clone, Copy)]
pub enum Access<'a> {
    /// A read is a load.
    Mapped(&'a dyn MappedMemory),
    /// A read is a system call, which can carry many.
    Batched(&'a dyn BatchedMemory),
}

/// RAM that is mapped into this process.
pub trait MappedMemory {
    /// The mapping of the chunk that starts at `start`, if there is one.
    fn chunk(&self, start: PhysAddr) -> Option<Chunk<'_>>;
}

/// RAM that is copied out of another process.
pub trait BatchedMemory {
    /// Copies the pieces into `into`, back to back, and returns how many came before the first
    /// that failed.
    fn read_batch(&self, pieces: &[Piece], into: &mut [u8]) -> usize;
}

/// Some bytes within one page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    /// The first of them.
    pub at: PhysAddr,
    /// How many there are.
    pub len: usize,
}

/// A source that gives its vCPUs' registers.
pub trait Registers: Send {
    /// The state of each vCPU, or nothing if the hypervisor does not answer now.
    fn vcpus(&self) -> Option<Vec<Vcpu>>;
}

/// A source that knows whether its guest runs.
pub trait RunState: Send {
    /// Whether the hypervisor holds the guest still, or nothing if it does not answer now.
    fn is_paused(&self) -> Option<bool>;
}

/// A source whose guest can go away.
pub trait Presence: Send {
    /// Fails once the guest is gone.
    fn check(&self) -> Result<(), SourceLost>;
}
