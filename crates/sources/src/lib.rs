//! Guest memory from images and hypervisors, and the discovery of guests.
//!
//! This crate knows nothing of what a guest runs. It is internal to exoscope, and its interface
//! may change in any release.

mod error;
mod image;
mod qemu;
mod ram;
mod target;

use exoscope_memory::Source;

pub use error::{OpenError, OpenErrorKind};
pub use target::{Discovered, discover, open, writer_of};

/// A target that has been opened.
pub struct Opened {
    /// What can be read from it.
    pub source: Source,
    /// The hypervisor's name for the guest, or an image's path.
    pub name: String,
    /// The guest's UUID, if it has one.
    pub uuid: Option<String>,
    /// How it is read, for people.
    pub description: String,
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        cases: 2000,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
