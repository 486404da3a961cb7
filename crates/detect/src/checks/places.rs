//! Says whose code an address is.

use std::cell::OnceCell;

use exoscope_linux::{CodeMap, Look, Owner, Symbol};
use exoscope_memory::VirtAddr;

pub(super) struct Places<'l, 'a> {
    pub look: &'l Look<'a>,
    /// Read when first needed.
    map: OnceCell<CodeMap>,
}

impl<'l, 'a> Places<'l, 'a> {
    pub fn new(look: &'l Look<'a>) -> Self {
        Self { look, map: OnceCell::new() }
    }

    pub fn name(&self, at: VirtAddr) -> String {
        let symbols = &self.look.kernel.symbols;
        // kallsyms puts the most telling alias first, except for a system call's entry point.
        let rank = |alias: &Symbol| !alias.name.as_bytes().starts_with(b"__x64_");
        match symbols.containing(at).and_then(|symbol| symbols.at(symbol.address).min_by_key(rank))
        {
            Some(symbol) if symbol.address == at => symbol.name.to_string(),
            Some(symbol) => format!("{}+{:#x}", symbol.name, at - symbol.address),
            None => self
                .in_module(at)
                .unwrap_or("memory that neither the kernel nor a module owns".into()),
        }
    }

    fn in_module(&self, at: VirtAddr) -> Option<String> {
        let map = self.map.get_or_init(|| self.look.code_map().unwrap_or_default());
        let Owner::Module(index, _) = map.owner(at)? else { return None };
        let module = &map.modules[index].module;
        Some(format!("module {}+{:#x}", module.name, at - VirtAddr(module.base)))
    }
}
