use exoscope_memory::{PhysAddr, ReadError, SourceLost};
use exoscope_types::{BtfError, MissingType};

/// Something that a feature needs and this kernel lacks. Nothing else is disabled by it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Missing {
    /// A symbol.
    #[error("the kernel has no symbol {0}")]
    Symbol(&'static str),
    /// A symbol that lies where no kernel has it.
    #[error("the kernel's symbol {0} is out of place")]
    SoundSymbol(&'static str),
    /// A type or member.
    #[error(transparent)]
    Type(#[from] MissingType),
    /// All of its types.
    #[error("the kernel has no BTF (CONFIG_DEBUG_INFO_BTF)")]
    Btf,
    /// All of its types, since they are damaged.
    #[error("the kernel's BTF is damaged: {0}")]
    SoundBtf(#[from] BtfError),
    /// All of its types, since they are not in memory.
    #[error("the kernel's BTF cannot be read: {0}")]
    ReadableBtf(ReadError),
    /// A mechanism that it does not use.
    #[error("the kernel does not use {0}")]
    Mechanism(&'static str),
    /// What only a hypervisor can give.
    #[error("it needs {0}")]
    Source(&'static str),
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
    /// No vCPU is in a mode that a 64-bit kernel runs in.
    #[error(
        "the guest runs no 64-bit kernel: it is in its firmware or boot loader, or is not x86-64 Linux"
    )]
    NoLongMode,
    /// The guest has not run yet.
    #[error("the guest has not started: it is still being built, or was created paused")]
    Unstarted,
    /// Nothing looks like Linux.
    #[error("no running x86-64 Linux kernel was found in its memory")]
    NoKernel,
    /// The kernel lies in memory that the source lacks.
    #[error("it is cut off: its Linux kernel lies at physical address {0}, where it has no memory")]
    CutOff(PhysAddr),
    /// Something is mapped where Linux would be, but has no symbols that can be decoded.
    #[error(
        "its kernel has no readable kallsyms: it is not Linux, lacks CONFIG_KALLSYMS, or is damaged"
    )]
    NoSymbols,
    /// The kernel names its functions only.
    #[error(
        "its kernel's symbols do not lead to its data: it lacks CONFIG_KALLSYMS_ALL, or is damaged"
    )]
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
