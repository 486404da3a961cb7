//! The kernel's own symbol table, as `scripts/kallsyms.c` writes it.
//!
//! Names stay compressed. A pass over them leaves a two-byte fingerprint of each, so that a
//! look-up expands only the few that may match.

mod added;
mod addresses;
mod names;
#[cfg(test)]
mod tests;
mod tokens;

use std::cell::OnceCell;
use std::ops::Range;

use exoscope_memory::{Pool, VirtAddr};
use foldhash::HashMap;

use self::added::Added;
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
    added: Added,
    /// The parts and copies that a compiler has made of functions, by their names before the dot.
    parts: OnceCell<HashMap<GuestText, Vec<VirtAddr>>>,
    /// Whether its own table names data too (`CONFIG_KALLSYMS_ALL`).
    names_data: bool,
    /// Whether all the data is named, by that table or by a profile.
    is_complete: bool,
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
    /// Searches these ranges in turn for the tables of a kernel whose pointers have `word` bytes.
    pub(crate) fn find(read: Reader<'_>, ranges: &[Range<VirtAddr>], word: u64) -> Option<Self> {
        let found = ranges.iter().flat_map(|range| Tokens::search(read, range.clone()));
        found.take(MAX_TOKEN_TABLES).find_map(|tokens| {
            let after_tokens = tokens.place.end;
            let names = Names::before(read, tokens)?;
            let addresses =
                Addresses::find(read, names.len(), names.count_address, after_tokens, word)?;
            let names_data = names.position("init_task").is_some();
            Some(Self {
                names,
                addresses,
                added: Added::default(),
                parts: OnceCell::new(),
                names_data,
                is_complete: names_data,
            })
        })
    }

    /// Takes in symbols that were found elsewhere.
    pub(crate) fn add(&mut self, symbols: impl IntoIterator<Item = (GuestText, VirtAddr)>) {
        self.added.extend(symbols.into_iter().map(|(name, address)| Symbol {
            address,
            kind: b'd',
            name,
        }));
    }

    /// Takes in all that its own table lacks, in place of any that were added.
    pub(crate) fn complete(&mut self, symbols: impl IntoIterator<Item = (GuestText, VirtAddr)>) {
        self.forget_added();
        self.add(symbols);
        self.is_complete = true;
    }

    pub(crate) fn forget_added(&mut self) {
        (self.added, self.is_complete) = (Added::default(), self.names_data);
    }

    /// Whether what has no symbol does not exist.
    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    pub(crate) fn share(&mut self, pool: Pool<'_>) {
        self.names.bytes.share(pool);
        self.addresses.offsets.share(pool);
    }

    /// How many the kernel's own table has.
    pub fn count(&self) -> usize {
        self.names.len()
    }

    /// The address of the first symbol of this name.
    pub fn address(&self, name: &str) -> Option<VirtAddr> {
        (self.names.position(name).map(|index| self.addresses.get(index)))
            .or_else(|| self.added.address(name.as_bytes()))
    }

    /// Where a function starts, and the parts that a compiler has split off it or put in its place.
    pub(crate) fn parts(&self, name: &str) -> impl Iterator<Item = VirtAddr> {
        let gather = || {
            let mut all = HashMap::<_, Vec<_>>::default();
            for symbol in self.iter().filter(|symbol| symbol.kind.eq_ignore_ascii_case(&b't')) {
                if let Some(dot) = memchr::memchr(b'.', symbol.name.as_bytes()) {
                    all.entry(symbol.name.as_bytes()[..dot].into())
                        .or_default()
                        .push(symbol.address);
                }
            }
            all
        };
        let parts = self.parts.get_or_init(gather).get(&GuestText::from(name));
        self.address(name).into_iter().chain(parts.into_iter().flatten().copied().take(MAX_ALIASES))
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
        names
            .iter()
            .map(|name| found[name].or_else(|| self.added.address(name.as_bytes())))
            .collect()
    }

    /// The address of a symbol, or the error that names it.
    pub fn require(&self, name: &'static str) -> Result<VirtAddr, Missing> {
        self.address(name).ok_or(if self.is_complete {
            Missing::Symbol(name)
        } else {
            Missing::Unnamed(name)
        })
    }

    /// The symbols that start at this very address.
    pub fn at(&self, address: VirtAddr) -> impl Iterator<Item = Symbol> {
        let aliases = self.addresses.count_below(address)..self.addresses.count_below(address + 1);
        let added =
            self.added.split(address).1.iter().take_while(move |symbol| symbol.address == address);
        aliases.map(|index| self.get(index)).chain(added.cloned()).take(MAX_ALIASES)
    }

    /// The symbol in which an address lies, unless it is outside the kernel's image.
    pub fn containing(&self, address: VirtAddr) -> Option<Symbol> {
        let (Some(start), Some(end)) = self.around(address) else { return None };
        let after = self.addresses.count_below(address + 1);
        let own = after
            .checked_sub(1)
            .filter(|&last| self.addresses.get(last) == start)
            .map(|last| self.get(last));
        // Where most data has no name, the nearest is of no use.
        let is_meant = |symbol: &Symbol| {
            self.is_complete || start == address || own.is_some() && symbol.name != "_etext"
        };
        let symbol = own
            .clone()
            .or_else(|| self.added.split(address + 1).0.last().cloned())
            .filter(is_meant);
        // The per-CPU symbols near address zero do not reach up to the image.
        symbol.filter(|_| end - start < 1 << 30)
    }

    /// Where the next symbol starts, which bounds the one at this address.
    pub fn after(&self, address: VirtAddr) -> Option<VirtAddr> {
        self.around(address).1
    }

    /// Where the symbol at or before an address starts, and where the next does.
    pub fn around(&self, address: VirtAddr) -> (Option<VirtAddr>, Option<VirtAddr>) {
        let next = self.addresses.count_below(address + 1);
        let start = |index| (index < self.count()).then(|| self.addresses.get(index));
        let (below, above) = self.added.split(address + 1);
        (
            next.checked_sub(1).and_then(start).max(below.last().map(|symbol| symbol.address)),
            start(next).into_iter().chain(above.first().map(|symbol| symbol.address)).min(),
        )
    }

    /// Whether a symbol starts at this very address.
    pub fn has_start(&self, address: VirtAddr) -> bool {
        self.after(address - 1) == Some(address)
    }

    /// Whether a symbol of this name starts at this very address.
    pub fn is_at(&self, name: &str, address: VirtAddr) -> bool {
        self.at(address).any(|symbol| symbol.name == name)
    }

    /// The addresses in a range at which symbols of its own table start, in order and with repeats.
    pub fn starts(&self, range: Range<VirtAddr>) -> impl Iterator<Item = VirtAddr> {
        let indices =
            self.addresses.count_below(range.start)..self.addresses.count_below(range.end);
        indices.map(|index| self.addresses.get(index))
    }

    /// All of its own table, by address.
    pub fn iter(&self) -> impl Iterator<Item = Symbol> {
        (0..self.count()).map(|index| self.get(index))
    }

    /// The same, and then those that were found elsewhere.
    pub fn all(&self) -> impl Iterator<Item = Symbol> {
        self.iter().chain(self.added.symbols.iter().cloned())
    }

    /// The parts of its own table, which do not name themselves. `word` is the size of its pointers.
    pub fn tables(&self, word: u64) -> impl Iterator<Item = Symbol> {
        let all = self.names.tables().into_iter().chain(self.addresses.tables(word));
        all.map(|(name, address)| Symbol { address, kind: b'R', name: name.into() })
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
