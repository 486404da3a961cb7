//! Volatility 3's symbol tables, whose format it calls ISF.

mod read;
mod write;

pub use self::read::SymbolTable;
pub use self::write::{MAX_TABLE_BYTES, TableSymbol, plain_name};
