//! The symbols of the kernel and of its modules.

use exoscope_linux::{GuestText, Look, Missing, Module, Owner};
use exoscope_memory::VirtAddr;

use crate::error::Problem;
use crate::{ErrorKind, Guest, Result};

/// A symbol of the kernel's or of a module's.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Symbol {
    /// Its name.
    pub name: GuestText,
    /// Where it starts, in this boot.
    pub address: u64,
    /// Its module, unless it is the kernel's own.
    pub module: Option<GuestText>,
}

impl Guest {
    /// The address of a symbol, such as `init_task`, or `MODULE:NAME` for a module's. Of several with
    /// one name, it is the lowest.
    pub fn symbol(&mut self, name: &str) -> Result<u64> {
        let found = self.look(|look| {
            let Some((module, name)) = name.split_once(':') else {
                return Ok(look.kernel.symbols.address(name));
            };
            let (modules, wanted) = (look.modules()?, module.replace('-', "_"));
            let module =
                modules.census().modules.into_iter().find(|seen| seen.module.name == *wanted);
            let symbols = module.map(|seen| symbols_of(look, &seen.module)).transpose()?;
            let is_it = |symbol: &(_, VirtAddr)| {
                !symbol.1.is_null() && modules.symbol_name(symbol.1) == name
            };
            Ok(symbols.into_iter().flatten().find(is_it).map(|symbol| symbol.0))
        })?;
        found.map(|at| at.0).ok_or_else(|| {
            let hint = match self.kernel.symbols.is_complete() {
                true => "give a name as in /proc/kallsyms, or MODULE:NAME for a module's",
                false => "this kernel names only its functions; a profile names its data",
            };
            Problem::quoting(ErrorKind::NotFound, &format!("its kernel has no symbol {name}"), hint)
                .at(&self.target)
        })
    }

    /// The symbol in which an address lies, if it lies in the kernel's image or in a module.
    pub fn symbol_at(&mut self, address: u64) -> Result<Option<Symbol>> {
        let at = VirtAddr(address);
        self.look(|look| {
            if let Some(symbol) = look.kernel.symbols.containing(at) {
                return Ok(Some(Symbol {
                    name: symbol.name,
                    address: symbol.address.0,
                    module: None,
                }));
            }
            let map = look.code_map()?;
            let Some(Owner::Module(index, _)) = map.owner(at) else { return Ok(None) };
            let (modules, module) = (look.modules()?, &map.modules[index].module);
            let last =
                symbols_of(look, module)?.into_iter().take_while(|symbol| symbol.0 <= at).last();
            Ok(last.filter(|symbol| !symbol.1.is_null()).map(|(start, name)| Symbol {
                name: modules.symbol_name(name),
                address: start.0,
                module: Some(module.name.clone()),
            }))
        })
    }
}

/// A module that has just been freed has none.
fn symbols_of(
    look: &Look<'_>,
    module: &Module,
) -> std::result::Result<Vec<(VirtAddr, VirtAddr)>, Missing> {
    match look.modules()?.symbols(module) {
        Err(exoscope_linux::Unreadable::Missing(missing)) => Err(missing),
        symbols => Ok(symbols.unwrap_or_default()),
    }
}
