//! Where the functions of the kernel or of one module start, and what they are called.

use std::ops::Range;

use exoscope_linux::{Look, Module, Unreadable};
use exoscope_memory::VirtAddr;

use crate::checks::places::Places;

pub(super) struct Functions {
    range: Range<VirtAddr>,
    /// With the address of each of its symbols, and of that symbol's name.
    module: Option<(Module, Vec<(VirtAddr, VirtAddr)>)>,
}

impl Functions {
    pub fn new(
        look: &Look<'_>,
        module: Option<&Module>,
        range: &Range<VirtAddr>,
    ) -> Result<Self, Unreadable> {
        let with_symbols = |module: &Module| {
            Ok::<_, Unreadable>((module.clone(), look.modules()?.symbols(module)?))
        };
        Ok(Self { range: range.clone(), module: module.map(with_symbols).transpose()? })
    }

    pub fn without_data(mut self) -> Self {
        if let Some((_, symbols)) = &mut self.module {
            symbols.retain(|symbol| self.range.contains(&symbol.0));
            symbols.shrink_to_fit();
        }
        self
    }

    pub fn range(&self) -> &Range<VirtAddr> {
        &self.range
    }

    pub fn module(&self) -> Option<&Module> {
        self.module.as_ref().map(|(module, _)| module)
    }

    pub fn symbols(&self) -> &[(VirtAddr, VirtAddr)] {
        self.module.as_ref().map_or(&[], |(_, symbols)| symbols)
    }

    /// From the symbol at or before an address to the next. It holds the address, whatever they say.
    pub fn extent(&self, look: &Look<'_>, at: VirtAddr) -> Range<VirtAddr> {
        let (start, end) = match &self.module {
            None => look.kernel.symbols.around(at),
            Some((_, symbols)) => {
                let (before, after) =
                    symbols.split_at(symbols.partition_point(|symbol| symbol.0 <= at));
                (before.last().map(|symbol| symbol.0), after.first().map(|symbol| symbol.0))
            }
        };
        let start = start.map_or(self.range.start, |start| start.max(self.range.start));
        let end = end.map_or(self.range.end, |end| end.min(self.range.end));
        start.min(at)..end.max(at + 1)
    }

    /// Whether a function starts here. Between a module's functions lie its unused alternatives,
    /// some of which lead to code that it has freed.
    pub fn has_start(&self, at: VirtAddr) -> bool {
        self.module.is_none()
            || self
                .symbols()
                .binary_search_by_key(&at, |symbol| symbol.0)
                .is_ok_and(|index| !self.symbols()[index].1.is_null())
    }

    pub fn name(&self, places: &Places<'_, '_>, start: VirtAddr) -> String {
        let Some((module, symbols)) = &self.module else { return places.name(start) };
        let names = symbols
            .iter()
            .filter(|symbol| symbol.0 == start)
            .filter_map(|symbol| Some(places.look.modules().ok()?.symbol_name(symbol.1)));
        let name = names.take(8).find(|name| !name.as_bytes().is_empty());
        format!("{}:{}", module.name, name.unwrap_or_else(|| ".text".into()))
    }
}
