//! How the program ends.

use std::io;
use std::process::ExitCode;

use crate::output::diagnostics;

/// The exit status, from the best to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Status {
    Success,
    /// A success that has warned of what it could not read.
    Partial,
    Findings,
    Error,
}

impl Status {
    pub fn code(self) -> u8 {
        match self {
            Self::Success | Self::Partial => 0,
            Self::Findings => 1,
            Self::Error => 2,
        }
    }
}

impl From<Status> for ExitCode {
    fn from(status: Status) -> Self {
        status.code().into()
    }
}

pub enum Failure {
    /// What went wrong, and the next step.
    Explained { message: String, hint: String },
    /// Nobody reads the output any more.
    ClosedPipe,
}

impl Failure {
    pub fn new(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::Explained { message: message.into(), hint: hint.into() }
    }

    pub fn report(self) -> Status {
        match self {
            Self::Explained { message, hint } => {
                diagnostics::error(&message, &hint);
                Status::Error
            }
            Self::ClosedPipe => Status::Success,
        }
    }
}

impl From<exoscope::Error> for Failure {
    fn from(error: exoscope::Error) -> Self {
        Self::new(error.to_string(), error.hint())
    }
}

impl From<exoscope_overhead::Error> for Failure {
    fn from(error: exoscope_overhead::Error) -> Self {
        Self::new(error.message, error.hint)
    }
}

impl From<exoscope_service::Error> for Failure {
    fn from(error: exoscope_service::Error) -> Self {
        Self::new(exoscope_service::tame(&error.message), error.hint)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Self::ClosedPipe,
            _ => Self::new(
                format!("cannot write the output: {error}"),
                "check where standard output goes",
            ),
        }
    }
}
