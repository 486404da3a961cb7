//! `struct mod_kallsyms`: a module's own symbols.

use exoscope_memory::VirtAddr;
use exoscope_types::Integer;
use foldhash::HashSet;

use super::{Module, Modules};
use crate::kernel::Layout;
use crate::{GuestText, Kernel, Missing, Unreadable};

/// The largest modules have some 100,000.
const MAX_SYMBOLS: u64 = 1 << 20;
const MAX_NAME: usize = 512;
/// `Elf64_Sym`.
const SYMBOL_SIZE: usize = 24;

struct SymbolsLayout {
    table: Integer,
    count: Integer,
    names: Integer,
}

impl Layout for SymbolsLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        Ok(Self {
            table: kernel.integer("module.core_kallsyms.symtab")?,
            count: kernel.integer("module.core_kallsyms.num_symtab")?,
            names: kernel.integer("module.core_kallsyms.strtab")?,
        })
    }
}

impl Modules<'_, '_> {
    /// The address of each of its symbols and of that symbol's name, in the order of the first.
    /// Where one ends and no other starts, there is an entry with a null name.
    pub fn symbols(&self, module: &Module) -> Result<Vec<(VirtAddr, VirtAddr)>, Unreadable> {
        let (look, module) = (self.look, VirtAddr(module.address));
        let layout = look.kernel.layout::<SymbolsLayout>()?;
        let names = look.pointer(module, layout.names)?;
        let count = look.integer(module, layout.count)?.min(MAX_SYMBOLS);
        let mut table = vec![[0; SYMBOL_SIZE]; count as usize];
        look.space.read(look.pointer(module, layout.table)?, table.as_flattened_mut())?;
        let symbol = |entry: &[u8; SYMBOL_SIZE]| {
            let name = u32::from_le_bytes(entry.as_chunks().0[0]);
            (VirtAddr(u64::from_le_bytes(entry.as_chunks().0[1])), names + name.into())
        };
        let mut symbols: Vec<_> = table.iter().map(symbol).collect();
        let starts: HashSet<VirtAddr> = symbols.iter().map(|symbol| symbol.0).collect();
        let ends =
            table.iter().map(|entry| symbol(entry).0 + u64::from_le_bytes(entry.as_chunks().0[2]));
        symbols.extend(ends.filter(|end| !starts.contains(end)).map(|end| (end, VirtAddr(0))));
        symbols.sort_unstable();
        Ok(symbols)
    }

    /// The name at an address that [`Self::symbols`] gave.
    pub fn symbol_name(&self, name: VirtAddr) -> GuestText {
        self.look.text(name, MAX_NAME).unwrap_or_default()
    }
}
