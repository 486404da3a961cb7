use std::fmt;

use exoscope_detect::WatchError;
use exoscope_hooks::Fault;
use exoscope_linux::{
    AttachError, GuestText, LookError, Missing, Unreadable, WrongKernel, WrongProfile,
};
use exoscope_memory::Refusal;
use exoscope_sources::{OpenError, OpenErrorKind};

/// The result of reading a guest.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure, with its target, its cause and the next step. It displays as the first two.
#[derive(Clone, Debug)]
pub struct Error {
    target: GuestText,
    problem: Problem,
    /// What could not be done, where its class does not say.
    verb: Option<&'static str>,
}

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// There is no such guest, file or socket, or no such object in the guest.
    NotFound,
    /// This process may not read the target.
    PermissionDenied,
    /// The target is ambiguous, damaged, or no source of memory.
    BadTarget,
    /// No running Linux kernel was found. A guest that is booting gives this too.
    NoKernel,
    /// The kernel does not describe, or no longer holds, what was asked for.
    Unreadable,
    /// The guest went away while it was being read.
    Gone,
    /// A file could not be written: its name is taken, there is no room, or the host refused.
    Unwritable,
    /// The hypervisor would not pause, resume or map the guest, or cannot give it such a breakpoint.
    Refused,
    /// The caller asked for the work to stop.
    Interrupted,
    /// The kernel's file is not the one that the guest booted.
    WrongKernel,
    /// Rules do not compile, or a scan engine cannot be reached.
    BadEngine,
    /// The profile is not of the guest's kernel.
    WrongProfile,
    /// Nothing is mapped at an address, or the source has no memory there.
    BadAddress,
    /// An object is not of a type that allows what was asked of it.
    WrongType,
}

/// An error that does not yet know its target.
#[derive(Clone, Debug)]
pub(crate) struct Problem {
    kind: ErrorKind,
    cause: String,
    hint: String,
}

const COPY_AGAIN: &str =
    "copy the whole image again; for a guest with several RAM files, give its name";

impl Error {
    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.problem.kind
    }

    /// What went wrong.
    pub fn cause(&self) -> &str {
        &self.problem.cause
    }

    /// What to do next.
    pub fn hint(&self) -> &str {
        &self.problem.hint
    }

    pub(crate) fn in_order_to(self, verb: &'static str) -> Self {
        Self { verb: Some(verb), ..self }
    }

    /// The same, where breakpoints were wanted for a guard.
    pub(crate) fn of_guard(self) -> Self {
        Self { verb: self.verb.and(Some("guard")), ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = match self.problem.kind {
            ErrorKind::Unwritable => "write",
            ErrorKind::Refused | ErrorKind::Interrupted => "dump",
            ErrorKind::WrongKernel => "check",
            ErrorKind::BadEngine => "scan with",
            _ => "read",
        };
        write!(
            f,
            "cannot {} \"{}\": {}",
            self.verb.unwrap_or(verb),
            self.target,
            self.problem.cause
        )
    }
}

impl std::error::Error for Error {}

impl Problem {
    pub fn new(kind: ErrorKind, cause: impl ToString, hint: &str) -> Self {
        Self { kind, cause: cause.to_string(), hint: hint.into() }
    }

    /// For texts that may quote a name, a path or a peer.
    pub fn quoting(kind: ErrorKind, cause: &str, hint: &str) -> Self {
        Self::new(kind, GuestText::from(cause), &GuestText::from(hint).to_string())
    }

    /// The same, as the reason for something else.
    pub fn because(self, effect: &str) -> Self {
        Self { cause: format!("{}: {}", GuestText::from(effect), self.cause), ..self }
    }

    pub fn cut_off(missing_bytes: u64) -> Self {
        let cause = format!(
            "it is cut off: at least {} MiB of the guest's RAM are missing",
            missing_bytes.div_ceil(1 << 20)
        );
        Self::new(ErrorKind::BadTarget, cause, COPY_AGAIN)
    }

    pub fn at(self, target: &GuestText) -> Error {
        Error { target: target.clone(), problem: self, verb: None }
    }
}

/// The error for what went wrong with breakpoints.
pub(crate) fn untraceable(fault: impl Into<Fault>, target: &GuestText) -> Error {
    let quoting = |kind, Refusal { cause, hint }| Problem::quoting(kind, &cause, &hint);
    let problem = match fault.into() {
        Fault::NotFound(refusal) => quoting(ErrorKind::NotFound, refusal),
        Fault::Refused(refusal) => quoting(ErrorKind::Refused, refusal),
        Fault::Unreadable(error) => error.into(),
        Fault::Look(error) => error.into(),
        Fault::Leaving => Problem::new(
            ErrorKind::Gone,
            "it is being saved, moved or restarted, so it can have no breakpoints",
            "attach again once it runs",
        ),
    };
    problem.at(target).in_order_to("trace")
}

impl From<OpenError> for Problem {
    fn from(error: OpenError) -> Self {
        let kind = match error.kind {
            OpenErrorKind::NotFound => ErrorKind::NotFound,
            OpenErrorKind::PermissionDenied => ErrorKind::PermissionDenied,
            OpenErrorKind::Unusable => ErrorKind::BadTarget,
        };
        Self::quoting(kind, &error.cause, &error.hint)
    }
}

impl From<AttachError> for Problem {
    fn from(error: AttachError) -> Self {
        match error {
            AttachError::Lost(lost) => LookError::Lost(lost).into(),
            AttachError::Stranger(Refusal { cause, hint }) => {
                Self::quoting(ErrorKind::NoKernel, &cause, &hint)
            }
            AttachError::CutOff(_) | AttachError::Beheaded(_) => {
                Self::new(ErrorKind::BadTarget, error, COPY_AGAIN)
            }
            AttachError::NoSymbols | AttachError::NoDataSymbols => Self::new(
                ErrorKind::NoKernel,
                error,
                "the guest must run Linux 3.10 or later, built with CONFIG_KALLSYMS; if it is booting, try again",
            ),
            AttachError::Unstarted => Self::new(
                ErrorKind::NoKernel,
                error,
                "try again once it has booted; `xl unpause` starts one that was created paused",
            ),
            AttachError::NoPaging | AttachError::NoKernel => Self::new(
                ErrorKind::NoKernel,
                error,
                "only Linux on x86 and arm64 can be read; if the guest is booting, try again; if this is a file, \
                check that it is a whole image of memory",
            ),
        }
    }
}

impl From<LookError> for Problem {
    fn from(error: LookError) -> Self {
        match error {
            LookError::Replaced => {
                Self::new(ErrorKind::NoKernel, error, "the guest is rebooting; try again")
            }
            LookError::Lost(_) => {
                Self::new(ErrorKind::Gone, error, "`exoscope vms` lists the running guests")
            }
        }
    }
}

impl From<Unreadable> for Problem {
    fn from(error: Unreadable) -> Self {
        let hint = match &error {
            Unreadable::Missing(missing) if missing.needs_profile() => {
                "give --profile FILE: the kernel's vmlinux from its debug package, or its Volatility symbol table"
            }
            Unreadable::Missing(
                Missing::Symbol(_)
                | Missing::Type(_)
                | Missing::Mechanism(_)
                | Missing::Processor(_),
            ) => "`exoscope info` shows what this kernel supports",
            _ => {
                "check that the image is whole; if it is, suspect that the kernel was tampered with"
            }
        };
        Self::new(ErrorKind::Unreadable, error, hint)
    }
}

impl From<Missing> for Problem {
    fn from(missing: Missing) -> Self {
        Unreadable::from(missing).into()
    }
}

impl From<WrongKernel> for Problem {
    fn from(wrong: WrongKernel) -> Self {
        let hint = "give the vmlinuz of that very build, from the distribution's package";
        Self::new(ErrorKind::WrongKernel, wrong, hint)
    }
}

impl From<WrongProfile> for Problem {
    fn from(wrong: WrongProfile) -> Self {
        Self::new(
            ErrorKind::WrongProfile,
            wrong,
            "give the profile of that very build, or none; `exoscope info` shows its banner",
        )
    }
}

impl From<WatchError> for Problem {
    fn from(error: WatchError) -> Self {
        match error {
            WatchError::Attach(error) => error.into(),
            WatchError::Unreadable(error) => error.into(),
            WatchError::WrongKernel(wrong) => wrong.into(),
            WatchError::WrongProfile(wrong) => wrong.into(),
            WatchError::CutOff(missing_bytes) => Self::cut_off(missing_bytes),
        }
    }
}
