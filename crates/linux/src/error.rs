use exoscope_memory::{PhysAddr, ReadError, Refusal, SourceLost};
use exoscope_types::MissingType;

/// Something that a feature needs and this kernel lacks. Nothing else is disabled by it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Missing {
    /// A symbol.
    #[error("the kernel has no symbol {0}")]
    Symbol(&'static str),
    /// A symbol that it may well have, but does not name.
    #[error("the kernel does not name its data (CONFIG_KALLSYMS_ALL), and {0} was not found")]
    Unnamed(&'static str),
    /// The names of most of its data.
    #[error("the kernel does not name its data (CONFIG_KALLSYMS_ALL)")]
    DataSymbols,
    /// A symbol that lies where no kernel has it.
    #[error("the kernel's symbol {0} is out of place")]
    SoundSymbol(&'static str),
    /// A type or member.
    #[error(transparent)]
    Type(#[from] MissingType),
    /// Most of its types.
    #[error("the kernel has no BTF (CONFIG_DEBUG_INFO_BTF)")]
    Btf,
    /// A mechanism that it does not use.
    #[error("the kernel does not use {0}")]
    Mechanism(&'static str),
    /// What only guests on other processors have.
    #[error("it applies only to {0} guests")]
    Processor(&'static str),
    /// What only a hypervisor can give.
    #[error("it needs {0}")]
    Source(&'static str),
}

impl Missing {
    /// Whether a profile would supply it.
    pub fn needs_profile(&self) -> bool {
        matches!(
            self,
            Self::Unnamed(_)
                | Self::DataSymbols
                | Self::Btf
                | Self::Type(MissingType { is_unknown: true, .. })
        )
    }
}

/// Why a structure could not be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unreadable {
    /// This kernel does not describe it.
    #[error(transparent)]
    Missing(#[from] Missing),
    /// It is not where it should be.
    #[error(transparent)]
    Memory(#[from] ReadError),
}

/// Why no kernel was found.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AttachError {
    /// No vCPU has paging on.
    #[error("the guest runs no kernel: it is in its firmware or boot loader")]
    NoPaging,
    /// It is known to be something else.
    #[error("{}", .0.cause)]
    Stranger(Refusal),
    /// The guest has not run yet.
    #[error("the guest has not started: it is still being built, or was created paused")]
    Unstarted,
    /// Nothing looks like Linux.
    #[error("no running Linux kernel was found in its memory")]
    NoKernel,
    /// The kernel lies in memory that the source lacks.
    #[error("it is cut off: its Linux kernel lies at physical address {0}, where it has no memory")]
    CutOff(PhysAddr),
    /// The image ends early, and at least this many bytes of RAM went with the rest.
    #[error("it is cut off, and its kernel is not in what is left{}", if *.0 == 0 { String::new() } else { format!(": at least {} MiB of the guest's RAM are missing", .0.div_ceil(1 << 20)) })]
    Beheaded(u64),
    /// Something is mapped where Linux would be, but has no symbols that can be decoded.
    #[error(
        "its kernel has no readable kallsyms: it is not Linux, lacks CONFIG_KALLSYMS, or is damaged"
    )]
    NoSymbols,
    /// The kernel's own page tables cannot be found.
    #[error("its kernel's symbols do not lead to its page tables: it is booting, or is damaged")]
    NoDataSymbols,
    /// The source broke.
    #[error(transparent)]
    Lost(#[from] SourceLost),
}

/// Why a look at the kernel counts for nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LookError {
    /// The kernel is no longer in memory.
    #[error("the guest's kernel has been replaced")]
    Replaced,
    /// The source broke.
    #[error(transparent)]
    Lost(#[from] SourceLost),
}
