use exoscope_linux::{LookError, Missing, Unreadable};
use exoscope_memory::Refusal;

/// Why a breakpoint cannot be set, or why all have ended.
#[derive(Clone, Debug)]
pub enum Fault {
    /// The guest has nothing of that name or number.
    NotFound(Refusal),
    /// The host or the site does not allow it.
    Refused(Refusal),
    /// The kernel does not describe what is needed.
    Unreadable(Unreadable),
    /// The kernel is gone.
    Look(LookError),
    /// The guest is about to be saved or moved, or to start another kernel.
    Leaving,
}

impl Fault {
    pub(crate) fn refused(cause: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::Refused(Refusal::new(cause, hint))
    }

    /// A name that is not known, with those that come close.
    pub(crate) fn unknown(what: &str, name: &str, nearest: &[String], hint: &str) -> Self {
        let hint = if nearest.is_empty() {
            hint.into()
        } else {
            format!("the nearest are {}", nearest.join(", "))
        };
        Self::NotFound(Refusal::new(format!("there is no {what} \"{name}\""), hint))
    }
}

impl From<Refusal> for Fault {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<LookError> for Fault {
    fn from(error: LookError) -> Self {
        Self::Look(error)
    }
}

impl From<Unreadable> for Fault {
    fn from(error: Unreadable) -> Self {
        Self::Unreadable(error)
    }
}

impl From<Missing> for Fault {
    fn from(missing: Missing) -> Self {
        Self::Unreadable(missing.into())
    }
}
