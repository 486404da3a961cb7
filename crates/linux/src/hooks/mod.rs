//! Who has asked the kernel's tracing mechanisms to run code, and where.

mod bpf;
mod bpf_code;
mod fprobes;
mod ftrace;
mod kprobes;
mod tracepoints;

use std::fmt;

use exoscope_memory::VirtAddr;

pub use self::bpf::BpfProgram;
use self::bpf::Programs;
use crate::{Damage, GuestText, Look, Missing, Unreadable};

/// Tools that probe every function set some 70,000.
const MAX_HOOKS: usize = 1 << 18;

/// A way to hook the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Mechanism {
    /// A call from the entry of a function.
    Ftrace,
    /// A breakpoint on an instruction, or on the return of a function.
    Kprobe,
    /// A call from a place that the kernel has named.
    Tracepoint,
    /// A BPF program, however it is attached.
    Bpf,
    /// A function that replaces another.
    LivePatch,
}

impl fmt::Display for Mechanism {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ftrace => "ftrace",
            Self::Kprobe => "kprobe",
            Self::Tracepoint => "tracepoint",
            Self::Bpf => "bpf",
            Self::LivePatch => "livepatch",
        })
    }
}

/// Where a hook runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HookSite {
    /// At this instruction.
    Code(VirtAddr),
    /// At a tracepoint or function of this name, or wherever this type of program runs.
    Named(GuestText),
    /// In every function.
    Everywhere,
}

/// What a hook runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Handler {
    /// The function at this address.
    Code(VirtAddr),
    /// A BPF program.
    Program(BpfProgram),
}

/// One hook, as the kernel records it.
#[derive(Clone, Debug)]
pub struct Attachment {
    /// How it is attached.
    pub mechanism: Mechanism,
    /// Where.
    pub site: HookSite,
    /// What it runs.
    pub handler: Handler,
    /// Whether it has said that it takes the place of what it hooks.
    pub redirects: bool,
}

/// The hooks that one look shows.
#[derive(Default)]
pub struct Attachments {
    /// The hooks.
    pub all: Vec<Attachment>,
    /// The records that could not be read to their end.
    pub damage: Vec<(&'static str, Damage)>,
    /// The records that this kernel has, but does not describe.
    pub missing: Vec<(&'static str, Missing)>,
}

/// Why one record could not be read.
pub(crate) enum Fault {
    Missing(Missing),
    Damage(Damage),
}

impl From<Missing> for Fault {
    fn from(missing: Missing) -> Self {
        Self::Missing(missing)
    }
}

impl<D: Into<Damage>> From<D> for Fault {
    fn from(damage: D) -> Self {
        Self::Damage(damage.into())
    }
}

impl From<Unreadable> for Fault {
    fn from(error: Unreadable) -> Self {
        match error {
            Unreadable::Missing(missing) => missing.into(),
            Unreadable::Memory(error) => error.into(),
        }
    }
}

struct Gatherer<'l, 'a> {
    look: &'l Look<'a>,
    programs: Programs,
    all: Vec<Attachment>,
}

impl Gatherer<'_, '_> {
    fn add(
        &mut self,
        mechanism: Mechanism,
        site: HookSite,
        handler: Handler,
        redirects: bool,
    ) -> Result<(), Damage> {
        if self.all.len() >= MAX_HOOKS {
            return Err(Damage::TooLong(MAX_HOOKS));
        }
        self.all.push(Attachment { mechanism, site, handler, redirects });
        Ok(())
    }

    fn add_observer(
        &mut self,
        mechanism: Mechanism,
        site: HookSite,
        function: VirtAddr,
    ) -> Result<(), Damage> {
        if function.is_null() {
            Ok(())
        } else {
            self.add(mechanism, site, Handler::Code(function), false)
        }
    }
}

impl Look<'_> {
    /// Reads every record of hooks.
    pub fn attachments(&self) -> Attachments {
        let mut gatherer = Gatherer { look: self, programs: Programs::default(), all: Vec::new() };
        let outcomes = [
            ("the table of BPF programs", gatherer.list_programs()),
            ("ftrace's list", gatherer.ftrace()),
            ("the table of fprobes", gatherer.fprobes()),
            ("the table of kprobes", gatherer.kprobes()),
            ("the tracepoints", gatherer.tracepoints()),
            ("the table of BPF links", gatherer.links()),
            ("the list of trace events", gatherer.trace_events()),
            ("the table of BPF programs", gatherer.other_programs()),
        ];
        let mut found = Attachments { all: gatherer.all, ..Attachments::default() };
        for (record, outcome) in outcomes {
            match outcome {
                // A mechanism that is not built in has no symbol.
                Ok(()) | Err(Fault::Missing(Missing::Symbol(_) | Missing::Mechanism(_))) => {}
                Err(Fault::Missing(missing)) => found.missing.push((record, missing)),
                Err(Fault::Damage(damage)) => found.damage.push((record, damage)),
            }
        }
        found
    }
}
