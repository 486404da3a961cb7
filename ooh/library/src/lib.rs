//! Tells which pages of a Linux process have changed, by the fastest method at hand.
//!
//! ```no_run
//! use exoscope_ooh::Options;
//!
//! let mut tracker = Options::new().pid(4121).start()?;
//! loop {
//!     std::thread::sleep(std::time::Duration::from_secs(1));
//!     let changes = tracker.collect()?;
//!     println!("{} found {} pages in {:x?}", tracker.method(), changes.pages(), changes.ranges());
//! }
//! # Ok::<(), exoscope_ooh::Error>(())
//! ```
//!
//! A collection names every page whose bytes differ from what they were at the one before, and
//! may name more. A write that happens during a collection is named by that one or the next, so
//! pages are copied after the call that names them. Where the method has lost track, all pages are
//! named and [`Changes::lapse`] says why.
#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

mod backend;
mod changes;
mod error;
mod feed;
mod forks;
mod helper;
mod layout;
mod method;
mod pages;
mod process;
mod ptrace;
mod tracker;

pub use changes::{Changes, Lapse};
pub use error::{Error, ErrorKind};
pub use method::Method;
pub use tracker::{Options, Tracker};

/// The unit of tracking, in bytes.
pub const PAGE_SIZE: u64 = 4096;

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
