//! Symbols that the kernel's own table lacks.

use exoscope_memory::VirtAddr;
use foldhash::HashMap;

use super::Symbol;
use crate::GuestText;

#[derive(Default)]
pub(super) struct Added {
    /// By address.
    pub symbols: Vec<Symbol>,
    addresses: HashMap<GuestText, VirtAddr>,
}

impl Added {
    /// Of two with one name, a look-up gives the earlier.
    pub fn extend(&mut self, symbols: impl IntoIterator<Item = Symbol>) {
        for symbol in symbols {
            self.addresses.entry(symbol.name.clone()).or_insert(symbol.address);
            self.symbols.push(symbol);
        }
        self.symbols.sort_by_key(|symbol| symbol.address);
    }

    pub fn address(&self, name: &[u8]) -> Option<VirtAddr> {
        if self.addresses.is_empty() {
            None
        } else {
            self.addresses.get(&GuestText::from(name)).copied()
        }
    }

    /// Those below an address, and the rest.
    #[inline]
    pub fn split(&self, address: VirtAddr) -> (&[Symbol], &[Symbol]) {
        self.symbols.split_at(self.symbols.partition_point(|symbol| symbol.address < address))
    }
}
