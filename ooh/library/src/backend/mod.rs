//! The methods, behind one interface, and the choice among them.

mod pagemap;
mod soft_dirty;
mod spml;
mod userfaultfd;

use crate::error::{Error, Result};
use crate::layout::Layout;
use crate::process::Process;
use crate::{Changes, Method};

pub(crate) trait Backend: Send {
    /// Names what has changed in the private areas of `layout` since the last call, and watches
    /// them from now on. For areas that the last call did not have, any answer will do.
    fn collect(&mut self, layout: &Layout, is_held: bool) -> Result<Changes>;
}

pub(crate) fn open(method: Method, process: &Process) -> Result<Box<dyn Backend>> {
    Ok(match method {
        Method::SoftDirty => Box::new(soft_dirty::SoftDirty::open(process)?),
        Method::Userfaultfd => Box::new(userfaultfd::Protector::with_handler(process)?),
        Method::PagemapScan => Box::new(userfaultfd::Protector::with_scan(process)?),
        Method::Spml => Box::new(spml::Spml::open(process)?),
    })
}

/// The methods from the best to the worst, each with any reason not to use it unasked.
///
/// SPML costs more for each written page than the first two, and costs every process of the guest.
/// Userfaultfd is the slowest by far, and stalls the process whenever its tracker is stopped.
pub(crate) const PREFERENCES: [(Method, Objection); 3] = [
    (Method::PagemapScan, || None),
    (Method::SoftDirty, soft_dirty::objection),
    (Method::Spml, || None),
];

type Objection = fn() -> Option<Error>;
