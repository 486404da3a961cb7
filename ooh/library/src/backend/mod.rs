//! The methods, behind one interface, and the choice among them.

mod device;
mod epml;
mod pagemap;
mod soft_dirty;
mod spml;
mod userfaultfd;

use std::num::NonZeroU64;

use crate::error::{Error, Result};
use crate::layout::Layout;
use crate::process::Process;
use crate::{Changes, Method};

pub(crate) trait Backend: Send {
    /// Names what has changed in the private areas of `layout` since the last call, and watches
    /// them from now on. For areas that the last call did not have, any answer will do.
    fn collect(&mut self, layout: &Layout, is_held: bool) -> Result<Changes>;

    /// One that finds the areas by itself, and names the new ones, is given none.
    fn needs_layout(&self) -> bool {
        true
    }

    /// If two collections have the same, no area has changed between them.
    fn revision(&self) -> Option<NonZeroU64> {
        None
    }
}

pub(crate) fn open(method: Method, process: &Process) -> Result<Box<dyn Backend>> {
    Ok(match method {
        Method::SoftDirty => Box::new(soft_dirty::SoftDirty::open(process)?),
        Method::Userfaultfd => Box::new(userfaultfd::Protector::with_handler(process)?),
        Method::PagemapScan => Box::new(userfaultfd::Protector::with_scan(process)?),
        Method::Spml => Box::new(spml::Spml::open(process)?),
        Method::Epml => Box::new(epml::Epml::open(process)?),
    })
}

/// The methods from the best to the worst, each with any reason not to use it unasked.
///
/// SPML costs more for each written page than those before it, and costs every process of the guest.
/// Userfaultfd is the slowest by far, and stalls the process whenever its tracker is stopped.
pub(crate) const PREFERENCES: [(Method, Objection); 4] = [
    (Method::Epml, || None),
    (Method::PagemapScan, || None),
    (Method::SoftDirty, soft_dirty::objection),
    (Method::Spml, || None),
];

type Objection = fn() -> Option<Error>;
