//! Which kernel functions to trap for named system calls, and the decoding of their arguments.
//!
//! A [`Selection`] gives the [`Entry`] points. At a trap, a [`Capture`] copies what the arguments
//! point to, and nothing more. It is turned into [`Argument`]s later, while the guest runs.

mod capture;
mod constants;
mod copy;
mod decode;
mod nearest;
mod selection;
mod table;
#[cfg(test)]
mod tests;
mod value;

pub use capture::Capture;
pub use nearest::nearest;
pub use selection::{Entry, Selection};
pub use value::{Argument, Value};
