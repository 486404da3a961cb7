//! `struct mod_kallsyms`: a module's own symbols.

use exoscope_memory::VirtAddr;
use exoscope_types::Integer;
use foldhash::HashSet;

use super::{Module, Modules};
use crate::kernel::Layout;
use crate::look::little_endian;
use crate::{GuestText, Kernel, Missing, Unreadable};

/// The largest modules have some 100,000.
const MAX_SYMBOLS: u64 = 1 << 20;
const MAX_NAME: usize = 512;

struct SymbolsLayout {
    table: Integer,
    count: Integer,
    names: Integer,
}

impl Layout for SymbolsLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        Ok(Self {
            table: kernel.integer_among(&["module.core_symtab", "module.core_kallsyms.symtab"])?,
            count: kernel
                .integer_among(&["module.core_num_syms", "module.core_kallsyms.num_symtab"])?,
            names: kernel.integer_among(&["module.core_strtab", "module.core_kallsyms.strtab"])?,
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
        // In `Elf32_Sym` as in `Elf64_Sym`, the address is the second word and the size the third.
        let word = look.kernel.word() as usize;
        let mut table = vec![0; count as usize * (2 * word + 8)];
        look.space.read(look.pointer(module, layout.table)?, &mut table)?;
        let entries = table.chunks(2 * word + 8);
        let start = |entry: &[u8]| VirtAddr(little_endian(&entry[word..2 * word]));
        let mut symbols = Vec::from_iter(
            entries.clone().map(|entry| (start(entry), names + little_endian(&entry[..4]))),
        );
        let starts: HashSet<VirtAddr> = symbols.iter().map(|symbol| symbol.0).collect();
        let ends = entries.map(|entry| start(entry) + little_endian(&entry[2 * word..3 * word]));
        symbols.extend(ends.filter(|end| !starts.contains(end)).map(|end| (end, VirtAddr(0))));
        symbols.sort_unstable();
        Ok(symbols)
    }

    /// The name at an address that [`Self::symbols`] gave.
    pub fn symbol_name(&self, name: VirtAddr) -> GuestText {
        self.look.text(name, MAX_NAME).unwrap_or_default()
    }
}
