//! libooh, whose interface is `include/ooh.h`. Its Rust items serve only the command beside it.

mod c;
pub mod keeper;

use exoscope_ooh::ErrorKind;
use serde::{Deserialize, Serialize};

/// A collector calls this library with other threads stopped, and one may hold the lock of `malloc`.
#[global_allocator]
static ALLOCATOR: dlmalloc::GlobalDlmalloc = dlmalloc::GlobalDlmalloc;

/// What one collection found.
#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    ranges: Vec<[u64; 2]>,
    lapse: Option<String>,
    method: String,
}

/// A failure, as C is told of it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Failure {
    errno: i32,
    /// Its cause.
    pub message: String,
}

impl Report {
    fn new(changes: &exoscope_ooh::Changes, method: exoscope_ooh::Method) -> Self {
        Self {
            ranges: changes.ranges().iter().map(|range| [range.start, range.end]).collect(),
            lapse: changes.lapse().map(|lapse| lapse.to_string()),
            method: method.name().into(),
        }
    }
}

impl Failure {
    fn invalid(message: impl Into<String>) -> Self {
        Self { errno: libc::EINVAL, message: message.into() }
    }

    /// For `map_err`. The action completes the words "cannot …".
    fn of<E: std::fmt::Display>(action: &str) -> impl Fn(E) -> Self {
        move |error| Self { errno: libc::EIO, message: format!("cannot {action}: {error}") }
    }
}

impl From<exoscope_ooh::Error> for Failure {
    fn from(error: exoscope_ooh::Error) -> Self {
        let errno = match error.kind() {
            ErrorKind::Invalid => libc::EINVAL,
            ErrorKind::Ended => libc::ESRCH,
            ErrorKind::Denied => libc::EPERM,
            ErrorKind::Unavailable => libc::ENOTSUP,
            ErrorKind::Busy => libc::EBUSY,
            _ => libc::EIO,
        };
        Self { errno, message: error.to_string() }
    }
}
