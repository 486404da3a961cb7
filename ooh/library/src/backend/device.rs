//! What the back ends of the two modules share. `module/uapi.h` has their interface.

use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;

use crate::Lapse;
use crate::error::{Error, Result};
use crate::forks::ParentOnly;

/// Of every request.
pub(super) const GROUP: u8 = 0xb9;

/// Opens the device that has the module's name.
pub(super) fn open(module: &str) -> Result<ParentOnly> {
    let path = format!("/dev/{module}");
    let device = fs::open(&path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty());
    device.map(ParentOnly::new).map_err(|errno| match errno {
        Errno::NOENT | Errno::NODEV => {
            Error::unavailable(format!("the module {module} is not loaded"))
        }
        _ => refusal(&format!("open {path}"))(errno),
    })
}

/// Like [`Error::of`].
pub(super) fn refusal(action: &str) -> impl Fn(Errno) -> Error {
    move |errno| match errno {
        Errno::USERS => Error::unavailable("this user has as many trackers as the module allows"),
        _ => Error::of(action)(errno),
    }
}

/// From an `enum ooh_lapse`.
pub(super) fn lapse(number: u64) -> Option<Lapse> {
    match number {
        0 => None,
        1 => Some(Lapse::LogRestarted),
        2 => Some(Lapse::LogTaken),
        3 => Some(Lapse::NoService),
        _ => Some(Lapse::Overflow),
    }
}
