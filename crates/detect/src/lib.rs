//! The checks, and the watcher that schedules, compares and confirms.
//!
//! This crate knows no hypervisor and prints nothing. It is internal to exoscope, and its
//! interface may change in any release.

mod allow;
mod archive;
mod checks;
mod event;
mod finding;
mod fold;
mod hook;
mod inspect;
mod ledger;
mod malware;
mod name;
mod options;
mod panel;
mod watcher;

pub use allow::{AllowList, AllowListError};
pub use archive::Archive;
pub use checks::{availability, hooks};
pub use event::Event;
pub use finding::{Fact, Finding, Severity};
pub use hook::Hook;
pub use inspect::{Report, inspect};
pub use malware::{FileUse, malware_in_file, malware_in_memory};
pub use name::CheckName;
pub use options::CheckOptions;
pub use watcher::{Feed, Progress, WatchError, Watcher, usual_period};
