//! What a source can do. Each ability is a trait of its own, so none has to answer "unsupported".

use std::ffi::OsString;
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::x86_64::{RegisterSet, Vcpu};
use crate::{Chunk, Page, PhysAddr, ReadError, SourceLost};

/// A guest or an image, as the layers above see it.
pub struct Source {
    /// The hypervisor's name for the guest, or an image's path.
    pub name: String,
    /// The guest's UUID, if it has one.
    pub uuid: Option<String>,
    /// A target that means this very machine, where the user's may come to mean another.
    pub target: Option<OsString>,
    /// How it is read, for people.
    pub description: String,
    /// Whether its hypervisor delivers interrupts by a callback, and not as the processor would.
    pub is_paravirtualized: bool,
    /// The ways in which its RAM may be laid out, the likeliest first. The guest's kernel decides.
    pub layouts: Vec<Box<dyn PhysicalMemory>>,
    /// What an image says of itself.
    pub account: Account,
    /// Its vCPUs' registers, if it gives them.
    pub registers: Option<Box<dyn Registers>>,
    /// Whether it runs, if it can tell.
    pub run_state: Option<Box<dyn RunState>>,
    /// How long its vCPUs have run, if it can tell.
    pub cpu_clocks: Option<Box<dyn CpuClocks>>,
    /// How to hold it still, if that can be done.
    pub pause: Option<Box<dyn Pause>>,
    /// How to copy all its RAM, where its layout does not say which addresses have any.
    pub bulk: Option<Box<dyn BulkMemory>>,
    /// Whether it still exists. Only a guest that is known to be live has this.
    pub presence: Option<Box<dyn Presence>>,
    /// Its next machine, where the hypervisor makes a new one for each boot and each restore.
    pub succession: Option<Box<dyn Succession>>,
}

impl Source {
    /// A source of memory and nothing else.
    pub fn new(name: String, description: String, layouts: Vec<Box<dyn PhysicalMemory>>) -> Self {
        Self {
            name,
            uuid: None,
            target: None,
            is_paravirtualized: false,
            description,
            layouts,
            account: Account::default(),
            registers: None,
            run_state: None,
            cpu_clocks: None,
            pause: None,
            bulk: None,
            presence: None,
            succession: None,
        }
    }

    /// What the guest is doing, if the source can say so now.
    pub fn run(&self) -> Option<Run> {
        self.run_state.as_ref()?.now()
    }

    /// The same, if its machine lasts for one boot only, and so never goes back to its firmware.
    pub fn run_of_only_boot(&self) -> Option<Run> {
        self.succession.as_ref().and_then(|_| self.run())
    }

    /// Its vCPUs, if they can be read without a pause.
    pub fn vcpus_without_pause(&self) -> Option<Vec<Vcpu>> {
        self.registers.as_ref().filter(|registers| !registers.pauses())?.vcpus()
    }

    /// How much of the host's processors its vCPUs have used, if the source can say so now.
    pub fn cpu_times(&self) -> Option<Vec<CpuTime>> {
        self.cpu_clocks.as_ref()?.times().filter(|times| !times.is_empty())
    }

    /// Fails once the guest is gone. A mapping of its RAM would outlive it unnoticed.
    pub fn check_presence(&self) -> Result<(), SourceLost> {
        self.presence.as_ref().map_or(Ok(()), |presence| presence.check())
    }
}

/// What an image says of itself. A live guest says nothing.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Account {
    /// If it ends early, how many bytes of RAM that is known to have cost.
    pub cut_off: Option<u64>,
    /// Whether the tool that made it may leave RAM out on purpose.
    pub is_selective: bool,
    /// Whether nothing marks its end, so that only the guest's kernel can tell that it ends early.
    pub is_open_ended: bool,
    /// Whether it says that it has left RAM out.
    pub is_filtered: bool,
    /// The text in which the guest's kernel described itself to that tool.
    pub note: Option<String>,
    /// What else its first bytes make it out to be. In raw memory, the guest chooses those.
    pub likeness: Option<Refusal>,
    /// What its reader should know.
    pub warnings: Vec<String>,
}

/// Guest RAM. Reading it changes nothing in the guest.
pub trait PhysicalMemory: Send {
    /// The addresses that can hold RAM, in order.
    fn ranges(&self) -> Vec<Range<PhysAddr>>;

    /// How many bytes of RAM there are.
    fn size(&self) -> u64 {
        self.ranges().iter().map(|range| range.end - range.start).sum()
    }

    /// The parts of `within`, one of [`Self::ranges`] or less, that the guest may have written.
    fn populated(&self, within: Range<PhysAddr>) -> Vec<Range<PhysAddr>>;

    /// Copies bytes out, of any length.
    fn read(&self, at: PhysAddr, into: &mut [u8]) -> Result<(), ReadError>;

    /// The same, for bytes that are read time and again.
    fn read_often(&self, at: PhysAddr, into: &mut [u8]) -> Result<(), ReadError> {
        self.read(at, into)
    }

    /// The fast way to make many small reads.
    fn access(&self) -> Access<'_>;

    /// Fails if a read so far has found the source broken.
    fn health(&self) -> Result<(), SourceLost>;

    /// Maps its pages one at a time, if that can be done. The engine never does: it is how
    /// other tools read, and what they are compared by.
    fn single_pages(&self) -> Option<Box<dyn SinglePages>> {
        None
    }
}

/// RAM of which any one page can be mapped by itself.
pub trait SinglePages: Send {
    /// Makes a new mapping of the page that starts here.
    fn map(&self, start: PhysAddr) -> Option<Box<dyn SinglePage>>;
}

/// A mapping of one page, which ends when this is dropped.
pub trait SinglePage: Send {
    /// Copies bytes from the place that `at` has in the page. They must end within it.
    fn copy(&self, at: PhysAddr, into: &mut [u8]);
}

/// How a source serves many small reads.
#[derive(Clone, Copy)]
pub enum Access<'a> {
    /// A read is a load.
    Mapped(&'a dyn MappedMemory),
    /// A read is a look-up and a load.
    Paged(&'a dyn PagedMemory),
    /// A read is a system call, which can carry many.
    Batched(&'a dyn BatchedMemory),
}

/// RAM that is mapped into this process.
pub trait MappedMemory {
    /// The mapping of the chunk that starts at `start`, if there is one.
    fn chunk(&self, start: PhysAddr) -> Option<Chunk<'_>>;
}

/// RAM of which only the pages in use are mapped, each wherever it fell.
///
/// # Safety
///
/// A page that is given while the memory is held must stay readable until every hold is released.
#[allow(unsafe_code)]
pub unsafe trait PagedMemory {
    /// Begins a look. Looks may nest.
    fn hold(&self);

    /// Ends a look.
    ///
    /// # Safety
    ///
    /// It must match a call of [`Self::hold`], and no page given since may be used again.
    unsafe fn release(&self);

    /// The page of this address, if the memory is held and that page can be kept mapped.
    fn page(&self, at: PhysAddr) -> Option<Page<'_>>;
}

/// RAM that is copied out of another process.
pub trait BatchedMemory {
    /// Copies the pieces into `into`, back to back, and returns how many came before the first
    /// that failed.
    fn read_batch(&self, pieces: &[Piece], into: &mut [u8]) -> usize;
}

/// RAM that is to be read once, from end to end.
pub trait BulkMemory: Send {
    /// The addresses that have RAM now, in order.
    fn survey(&self) -> Result<Vec<Range<PhysAddr>>, Refusal>;

    /// Copies whole pages, and returns how many bytes were absent and so are zeros.
    fn copy(&self, at: PhysAddr, into: &mut [u8]) -> Result<u64, SourceLost>;
}

/// Why a hypervisor does not do what was asked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    /// What went wrong.
    pub cause: String,
    /// The next step.
    pub hint: String,
}

impl Refusal {
    /// A refusal with its cause and the next step.
    pub fn new(cause: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { cause: cause.into(), hint: hint.into() }
    }
}

/// A source that can hold its guest still.
pub trait Pause: Send {
    /// Pauses the guest. One that does not run is left as it is, and gives nothing.
    fn pause(&self) -> Result<Option<Box<dyn Paused>>, Refusal>;

    /// Pauses the guest until somebody resumes it.
    fn impose(&self) -> Result<(), Refusal>;

    /// Ends a pause that another program has left behind.
    fn lift(&self) -> Result<(), Refusal>;
}

/// A pause, which ends when this is dropped or this process is killed.
pub trait Paused: Send {
    /// Ends it, and fails unless the guest is known to run again.
    fn resume(self: Box<Self>) -> Result<(), Refusal>;
}

/// Some bytes within one page.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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

    /// The same, with every register that it has.
    fn sets(&self) -> Option<Vec<RegisterSet>> {
        Some(self.vcpus()?.into_iter().map(Into::into).collect())
    }

    /// Whether reading them holds each vCPU still for a moment.
    fn pauses(&self) -> bool {
        false
    }
}

/// A source that knows how long its vCPUs have run. Asking pauses none.
pub trait CpuClocks: Send {
    /// A time for each vCPU, or one for all. They stand still while the guest is paused.
    fn times(&self) -> Option<Vec<CpuTime>>;
}

/// Time on the host's processors, since the guest was created.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CpuTime {
    /// The vCPU's index, or `None` for all of them together.
    pub vcpu: Option<u32>,
    /// How much it has used. It may advance in steps of 10 ms.
    pub used: Duration,
}

/// A source that knows whether its guest runs.
pub trait RunState: Send {
    /// What it is doing, or nothing if the hypervisor does not answer now. Once the guest is gone,
    /// what it did last.
    fn now(&self) -> Option<Run>;
}

/// What a guest is doing. A source may not be able to tell all of these apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Run {
    /// It has yet to run its first instruction.
    Unstarted,
    /// It runs.
    Running,
    /// All its vCPUs wait for an interrupt.
    Idle,
    /// The hypervisor holds it still.
    Paused,
    /// It has stopped so as to be saved or moved.
    Suspended,
    /// It has stopped, and asked for a restart.
    Rebooting,
    /// It has stopped after a failure.
    Crashed,
    /// It has switched itself off.
    PoweredOff,
}

impl Run {
    /// Whether its vCPUs may change its memory.
    pub fn is_moving(self) -> bool {
        matches!(self, Self::Running | Self::Idle)
    }

    /// Whether its boot is over for good.
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Rebooting | Self::Crashed | Self::PoweredOff)
    }
}

/// A source whose guest can come back as another machine.
pub trait Succession: Send {
    /// That machine, once it exists.
    fn next(&self) -> Option<Source>;
}

/// A source whose guest can go away.
pub trait Presence: Send {
    /// Fails once the guest is gone.
    fn check(&self) -> Result<(), SourceLost>;
}
