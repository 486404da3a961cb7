//! libooh in real guests, against page-by-page comparison, CRIU's restores and the collector's own test.
//!
//! A boot is slow, so each serves many scenes. `EXOSCOPE_SCENES` chooses those whose names hold one of its
//! words.

mod epml;
mod host;
mod ordeal;
mod stock;
mod uses;
mod xen;

use anyhow::Result;

const COMMAND: &str = env!("CARGO_BIN_EXE_exoscope-ooh");
