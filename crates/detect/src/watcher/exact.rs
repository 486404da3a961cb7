//! What breakpoints have caught between two sweeps.

use exoscope_linux::Happening;

use crate::Event;

/// Gives all that has happened since it was last called, and how much more it had no room for.
pub type Feed = Box<dyn Fn() -> (Vec<Happening>, u64) + Send>;

pub(super) fn take(feed: &Feed, events: &mut Vec<Event>) -> Vec<Happening> {
    let (happenings, dropped) = feed();
    let warning = || {
        Event::Warning(format!("{dropped} execs, exits or module loads could not be read or kept"))
    };
    events.extend((dropped > 0).then(warning));
    happenings
}
