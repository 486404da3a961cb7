use std::io;

use exoscope_memory::Refusal;

/// Why a target could not be opened, and what to do about it.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{cause}")]
pub struct OpenError {
    /// The class of the failure.
    pub kind: OpenErrorKind,
    /// What went wrong.
    pub cause: String,
    /// The next step.
    pub hint: String,
}

/// The class of an [`OpenError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpenErrorKind {
    /// There is no such guest, file or socket.
    NotFound,
    /// This process may not read it.
    PermissionDenied,
    /// It is there, but it is not something that can be read.
    Unusable,
}

impl From<OpenError> for Refusal {
    fn from(OpenError { cause, hint, .. }: OpenError) -> Self {
        Self { cause, hint }
    }
}

impl OpenError {
    pub(crate) fn not_found(cause: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { kind: OpenErrorKind::NotFound, cause: cause.into(), hint: hint.into() }
    }

    pub(crate) fn denied(cause: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { kind: OpenErrorKind::PermissionDenied, cause: cause.into(), hint: hint.into() }
    }

    pub(crate) fn unusable(cause: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { kind: OpenErrorKind::Unusable, cause: cause.into(), hint: hint.into() }
    }

    /// The failure to open a path, where `what` says what should be there.
    pub(crate) fn of_path(error: &io::Error, what: &str) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => Self::not_found(
                format!("no such {what}"),
                "check the path; `exoscope vms` lists the running guests",
            ),
            io::ErrorKind::PermissionDenied => Self::denied(
                "permission denied",
                format!("run as root, or as the owner of the {what}"),
            ),
            _ => Self::unusable(error.to_string(), format!("check that the {what} is intact")),
        }
    }
}
