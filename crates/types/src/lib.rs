//! Structure layouts, from BTF.
//!
//! This crate knows nothing of guests, except that they forge things. It is internal to exoscope,
//! and its interface may change in any release.

mod btf;
mod layout;
mod prototype;

pub use btf::{BtfError, MAX_BTF_BYTES};
pub use layout::{Array, Flag, Integer, Member, MissingType, Structure, Types};
pub use prototype::{Prototype, Scalar};
