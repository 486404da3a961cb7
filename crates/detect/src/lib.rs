//! The checks, and the watcher that schedules, compares and confirms.
//!
//! This crate knows no hypervisor and prints nothing. It is internal to exoscope, and its
//! interface may change in any release.

mod checks;
mod event;
mod finding;
mod inspect;
mod ledger;
mod name;
mod watcher;

pub use checks::availability;
pub use event::Event;
pub use finding::{Fact, Finding, Severity};
pub use inspect::{Report, inspect};
pub use name::CheckName;
pub use watcher::{WatchError, Watcher};
