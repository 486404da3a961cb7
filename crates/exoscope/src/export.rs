//! Descriptions of a guest's kernel, for other tools.

use std::fmt::Write;

use base64::Engine;
use exoscope_linux::{Look, Missing, Symbol, Unreadable};
use exoscope_memory::Architecture;
use exoscope_types::{MAX_TABLE_BYTES, TableSymbol, plain_name};

use crate::error::Problem;
use crate::{ErrorKind, Guest, Result};

/// `__START_KERNEL_map`, where x86-64 maps the physical addresses that its image was linked for.
const IMAGE_BASE: u64 = 0xffff_ffff_8000_0000;

impl Guest {
    /// The JSON of the symbol table that Volatility 3 needs. It serves every boot of this build.
    pub fn volatility_table(&mut self) -> Result<String> {
        let table = self.describe(|look, symbols| {
            look.kernel.ensure_described()?;
            let banner = [look.banner()?.as_bytes(), b"\n\0"].concat();
            let entry = |(symbol, address): &(Symbol, u64)| TableSymbol {
                name: plain_name(symbol.name.as_bytes()),
                address: *address,
                of_type: look.type_of_variable(symbol.name.as_bytes(), symbol.address),
                contents: (symbol.name == "linux_banner")
                    .then(|| base64::prelude::BASE64_STANDARD.encode(&banner)),
            };
            let tables =
                Vec::from_iter(look.kernel.symbols.tables(look.kernel.word()).map(|table| {
                    let address = table.address.0.wrapping_sub(slide(look));
                    (table, address)
                }));
            Ok(look
                .kernel
                .types()
                .symbol_table(&Vec::from_iter(symbols.iter().chain(&tables).map(entry))))
        })?;
        table.ok_or_else(|| {
            let cause =
                format!("its symbol table would exceed the limit of {} MiB", MAX_TABLE_BYTES >> 20);
            Problem::new(
                ErrorKind::Unreadable,
                cause,
                "suspect that its BTF was tampered with, and give a profile",
            )
            .at(&self.target)
        })
    }

    /// The kernel's symbols in the form of a `System.map`. It serves every boot of this build.
    pub fn system_map(&mut self) -> Result<String> {
        self.describe(|look, symbols| {
            let (mut map, width) = (String::new(), 2 * look.kernel.word() as usize);
            let mut line = |address: u64, kind: u8, name: &str| {
                let kind = if kind.is_ascii_alphabetic() { kind.into() } else { '?' };
                writeln!(map, "{address:0width$x} {kind} {name}").expect("a string takes anything");
            };
            // LibVMI seeks the page tables by this one, which kallsyms leaves out.
            if let Some((_, start)) = symbols.iter().find(|(symbol, _)| symbol.name == "startup_64")
                && look.kernel.architecture() == Architecture::X86_64
            {
                line(start.wrapping_sub(IMAGE_BASE), b'A', "phys_startup_64");
            }
            for (symbol, address) in symbols {
                line(*address, symbol.kind, &plain_name(symbol.name.as_bytes()));
            }
            Ok(map)
        })
    }

    /// How far this boot has moved the kernel from the addresses in those descriptions.
    pub fn kaslr_offset(&mut self) -> Result<u64> {
        self.look(|look| Ok(slide(look)))
    }

    /// Gives a job each symbol, with the address that it was linked for.
    fn describe<T>(
        &mut self,
        job: impl Fn(&Look<'_>, &[(Symbol, u64)]) -> std::result::Result<T, Unreadable>,
    ) -> Result<T> {
        let outcome = self.look(|look| {
            let (start, slide) = (look.kernel.symbols.require("_stext")?.0, slide(look));
            // The per-CPU symbols of x86-64 count from zero, and stay.
            let linked = |at: u64| if at < start / 2 { at } else { at.wrapping_sub(slide) };
            let mut symbols = Vec::from_iter(look.kernel.symbols.all().map(|symbol| {
                let address = linked(symbol.address.0);
                (symbol, address)
            }));
            symbols.sort_by_key(|symbol| symbol.1);
            Ok::<_, Missing>(job(look, &symbols))
        })?;
        outcome.map_err(|unreadable| Problem::from(unreadable).at(&self.target))
    }
}

/// A kernel that does not say is described as it lies, which holds for this boot at least.
fn slide(look: &Look<'_>) -> u64 {
    look.kaslr_offset().unwrap_or(0)
}
