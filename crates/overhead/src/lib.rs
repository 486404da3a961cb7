//! Measures what introspection costs a guest, and explains it from Xen's trace.
//!
//! This crate knows no kernel's layout. It is internal to exoscope, and its interface may change in
//! any release.

mod error;
mod job;
mod journal;
mod mode;
pub mod monitor;
pub mod report;
mod stats;
pub mod study;
mod workload;
pub mod xentrace;

pub use error::{Error, Result};
pub use mode::Mode;
pub use workload::{Measure, Workload};

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
