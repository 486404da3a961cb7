//! Structure layouts. They are read from BTF, into which DWARF, Volatility's symbol tables and
//! inferred layouts are first turned.
//!
//! This crate knows nothing of guests, except that they forge things. It is internal to exoscope,
//! and its interface may change in any release.

mod btf;
mod dwarf;
mod explore;
mod isf;
mod layout;
mod prototype;
mod sketch;
mod writer;

pub use btf::{BtfError, MAX_BTF_BYTES};
pub use dwarf::btf_of_dwarf;
pub use explore::{Field, Form, TypeRef};
pub use isf::{MAX_TABLE_BYTES, SymbolTable, TableSymbol, plain_name};
pub use layout::{Array, Flag, Integer, Member, MissingType, Structure, Types};
pub use prototype::{Prototype, Scalar};
pub use sketch::{Shape, Sketch};
