use rustix::io::Errno;

/// Why tracking could not start or go on.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument makes no sense.
    Invalid,
    /// The process has exited or runs another program, or there never was one.
    Ended,
    /// The caller may not inspect the process in this way.
    Denied,
    /// The kernel or the host does not offer the method, or not at this size.
    Unavailable,
    /// Another process tracks this one by a method that serves only one.
    Busy,
    /// A call to the system failed.
    System,
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// Its class.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    pub(crate) fn unavailable(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    pub(crate) fn ended() -> Self {
        Self::new(ErrorKind::Ended, "the process has exited or runs another program")
    }

    /// For `map_err`. The action completes the words "cannot …".
    pub(crate) fn of(action: &str) -> impl Fn(Errno) -> Self {
        move |errno| match errno {
            Errno::SRCH => Self::ended(),
            Errno::PERM | Errno::ACCESS => {
                Self::new(ErrorKind::Denied, format!("cannot {action}: permission denied"))
            }
            _ => Self::new(ErrorKind::System, format!("cannot {action}: {errno}")),
        }
    }
}
