//! The kernel's own symbol table, as `scripts/kallsyms.c` writes it.
//!
//! Names stay compressed. A pass over them leaves a two-byte fingerprint of each, so that a
//! look-up expands only the few that may match.

mod addresses;
mod names;
#[cfg(test)]
mod tests;
mod tokens;

use std::ops::Range;

use exoscope_memory::{Pool, VirtAddr};
use foldhash::HashMap;

use self::addresses::Addresses;
use self::names::Names;
use self::tokens::Tokens;
use crate::{GuestText, Missing};

/// How many token tables are followed up. A kernel has one.
const MAX_TOKEN_TABLES: usize = 4;
/// A function has a few aliases at most.
const MAX_ALIASES: usize = 32;

/// Copies kernel memory, with zeros for what cannot be read. Each table validates itself.
pub(crate) type Reader<'a> = &'a dyn Fn(VirtAddr, &mut [u8]);

/// The symbols of a kernel, without those of its modules.
pub struct Symbols {
    names: Names,
    addresses: Addresses,
}

/// One line of `/proc/kallsyms`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Symbol {
    /// Its address.
    pub address: VirtAddr,
    /// Its type, as `nm` shows it.
    pub kind: u8,
    /// Its name.
    pub name: GuestText,
}

impl Symbols {
    /// Searches these ranges in turn for the tables.
    pub(crate) fn find(read: Reader<'_>, ranges: &[Range<VirtAddr>]) -> Option<Self> {
        let found = ranges.iter().flat_map(|range| Tokens::search(read, range.clone()));
        found.take(MAX_TOKEN_TABLES).find_map(|tokens| {
            let after_tokens = tokens.place.end;
            let names = Names::before(read, tokens)?;
            let addresses = Addresses::find(read, names.len(), names.count_address, after_tokens)?;
            Some(Self { names, addresses })
        })
    }

    pub(crate) fn share(&mut self, pool: Pool<'_>) {
        self.names.bytes.share(pool);
        self.addresses.offsets.share(pool);
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.names.len()
    }

    /// The address of the first symbol of this name.
    pub fn address(&self, name: &str) -> Option<VirtAddr> {
        self.names.position(name).map(|index| self.addresses.get(index))
    }

    /// The address of each of many names.
    pub(crate) fn addresses_of(&self, names: &[GuestText]) -> Vec<Option<VirtAddr>> {
        let mut found: HashMap<&GuestText, Option<VirtAddr>> =
            names.iter().map(|name| (name, None)).collect();
        for symbol in self
            .names
            .candidates(names.iter().map(GuestText::as_bytes))
            .map(|index| self.get(index))
        {
            found.get_mut(&symbol.name).map(|address| address.get_or_insert(symbol.address));
        }
        names.iter().map(|name| found[name]).collect()
    }

    /// The address of a symbol, or the error that names it.
    pub fn require(&self, name: &'static str) -> Result<VirtAddr, Missing> {
        self.address(name).ok_or(Missing::Symbol(name))
    }

    /// The symbols that start at this very address.
    pub fn at(&self, address: VirtAddr) -> impl Iterator<Item = Symbol> {
        let aliases = self.addresses.count_below(address)..self.addresses.count_below(address + 1);
        aliases.take(MAX_ALIASES).map(|index| self.get(index))
    }

    /// The symbol in which an address lies, unless it is outside the kernel's image.
    pub fn containing(&self, address: VirtAddr) -> Option<Symbol> {
        let after = self.addresses.count_below(address + 1);
        let (start, end) = (self.addresses.get(after.checked_sub(1)?), self.after(address)?);
        // The per-CPU symbols near address zero do not reach up to the image.
        (end - start < 1 << 30).then(|| self.get(after - 1))
    }

    /// Where the next symbol starts, which bounds the one at this address.
    pub fn after(&self, address: VirtAddr) -> Option<VirtAddr> {
        let index = self.addresses.count_below(address + 1);
        (index < self.count()).then(|| self.addresses.get(index))
    }

    /// Where the symbol at or before an address starts, and where the next does.
    pub fn around(&self, address: VirtAddr) -> (Option<VirtAddr>, Option<VirtAddr>) {
        let next = self.addresses.count_below(address + 1);
        let start = |index| (index < self.count()).then(|| self.addresses.get(index));
        (next.checked_sub(1).and_then(start), start(next))
    }

    /// Whether a symbol starts at this very address.
    pub fn has_start(&self, address: VirtAddr) -> bool {
        self.after(address - 1) == Some(address)
    }

    /// Whether a symbol of this name starts at this very address.
    pub fn is_at(&self, name: &str, address: VirtAddr) -> bool {
        self.at(address).any(|symbol| symbol.name == name)
    }

    /// The addresses in a range at which symbols start, in order and with repeats.
    pub fn starts(&self, range: Range<VirtAddr>) -> impl Iterator<Item = VirtAddr> {
        let indices =
            self.addresses.count_below(range.start)..self.addresses.count_below(range.end);
        indices.map(|index| self.addresses.get(index))
    }

    /// All of them, by address.
    pub fn iter(&self) -> impl Iterator<Item = Symbol> {
        (0..self.count()).map(|index| self.get(index))
    }

    fn get(&self, index: usize) -> Symbol {
        let text = self.names.expand(index);
        let (&kind, name) = text.split_first().unwrap_or((&b'?', &[]));
        Symbol { address: self.addresses.get(index), kind, name: name.into() }
    }
}

fn read_array<const N: usize>(read: Reader<'_>, at: VirtAddr) -> [u8; N] {
    let mut bytes = [0; N];
    read(at, &mut bytes);
    bytes
}

fn align_up(at: VirtAddr, alignment: u64) -> VirtAddr {
    VirtAddr((at + (alignment - 1)).0 & !(alignment - 1))
}
