//! The tables of places that a running kernel patches: jump labels, static calls and lock prefixes.

use std::ops::Range;

use exoscope_memory::{ReadError, VirtAddr};
use exoscope_types::Integer;
use foldhash::HashMap;

use crate::kernel::Layout;
use crate::look::little_endian;
use crate::{GuestText, Kernel, Look, Missing, Module, Unreadable};

/// A kernel has some 15,000 of a kind.
const MAX_SITES: u64 = 1 << 20;
/// The low bits of the address of a key are flags.
const KEY_FLAGS: u64 = 3;
const TRAMPOLINE_PREFIX: &[u8] = b"__SCT__";
const KEY_PREFIX: &[u8] = b"__SCK__";

/// A place in the code that the kernel patches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Site {
    /// Its first byte.
    pub address: VirtAddr,
    /// Who patches it.
    pub kind: SiteKind,
}

/// The mechanism that patches a site, with what its table says of that site.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SiteKind {
    /// The entry of a function.
    Ftrace,
    /// A call or jump inside ftrace's own entry code.
    FtraceDispatch,
    /// A no-op or a jump, as a key says.
    JumpLabel {
        /// Where the jump leads.
        target: VirtAddr,
        /// The `static_key`.
        key: VirtAddr,
        /// Whether it jumps while the key is off.
        is_inverted: bool,
    },
    /// A call of the function in this `static_call_key`, or the trampoline that jumps to it.
    StaticCall(Option<VirtAddr>),
}

/// A table of entries that start with two offsets from themselves.
struct Table {
    in_kernel: Range<VirtAddr>,
    in_module: Option<(Integer, Integer)>,
    entry_size: u64,
}

impl Table {
    fn resolve(
        kernel: &Kernel,
        bounds: [&'static str; 2],
        entry: &str,
        member: &str,
    ) -> Result<Option<Self>, Missing> {
        let [Some(start), Some(end)] = bounds.map(|name| kernel.symbols.address(name)) else {
            return Ok(None);
        };
        // Linux 5.10 has the bounds, and no type, where static calls are not inlined.
        if start == end {
            return Ok(None);
        }
        let field = |prefix| kernel.integer(&format!("module.{prefix}{member}")).ok();
        Ok(Some(Self {
            in_kernel: start..end,
            in_module: field("").zip(field("num_")),
            entry_size: kernel.structure(entry)?.size().clamp(8, 64),
        }))
    }

    /// Where its entries start in a module, and how many there are.
    fn of_module(&self, look: &Look<'_>, module: &Module) -> Result<(VirtAddr, u64), ReadError> {
        let Some((start, count)) = self.in_module else { return Ok((VirtAddr(0), 0)) };
        let module = VirtAddr(module.address);
        Ok((look.pointer(module, start)?, look.integer(module, count)?))
    }

    /// Visits each entry with its address.
    fn each(
        &self,
        module: Option<(&Look<'_>, &Module)>,
        read: Reader<'_>,
        mut visit: impl FnMut(VirtAddr, &[u8]),
    ) -> Result<(), ReadError> {
        let in_kernel =
            (self.in_kernel.start, (self.in_kernel.end - self.in_kernel.start) / self.entry_size);
        let (start, count) =
            module.map_or(Ok(in_kernel), |(look, module)| self.of_module(look, module))?;
        let mut bytes = vec![0; (count.min(MAX_SITES) * self.entry_size) as usize];
        read(start, &mut bytes)?;
        for (index, entry) in (0..).zip(bytes.chunks_exact(self.entry_size as usize)) {
            visit(start + index * self.entry_size, entry);
        }
        Ok(())
    }
}

type Reader<'r> = &'r dyn Fn(VirtAddr, &mut [u8]) -> Result<(), ReadError>;

struct SiteLayout {
    jumps: Option<Table>,
    /// Before Linux 4.20 its entries hold addresses, and not offsets.
    has_plain_jumps: bool,
    calls: Option<Table>,
}

impl Layout for SiteLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let jumps = ["__start___jump_table", "__stop___jump_table"];
        let calls = ["__start_static_call_sites", "__stop_static_call_sites"];
        Ok(Self {
            jumps: Table::resolve(kernel, jumps, "jump_entry", "jump_entries")?,
            has_plain_jumps: kernel.is_before((4, 20))
                && (kernel.word() == 4 || kernel.offset("jump_entry.target") == Ok(8)),
            calls: Table::resolve(kernel, calls, "static_call_site", "static_call_sites")?,
        })
    }
}

/// The address that the offset at `index` of an entry leads to.
fn relative(kernel: &Kernel, entry: VirtAddr, bytes: &[u8], index: usize) -> VirtAddr {
    kernel.wrap(
        entry + 4 * index as u64 + i64::from(i32::from_le_bytes(bytes.as_chunks().0[index])) as u64,
    )
}

pub(crate) fn listed_sites(
    kernel: &Kernel,
    module: Option<(&Look<'_>, &Module)>,
    read: Reader<'_>,
) -> Result<Vec<Site>, Unreadable> {
    let (layout, mut sites) = (kernel.layout::<SiteLayout>()?, Vec::new());
    if let Some(jumps) = &layout.jumps {
        jumps.each(module, read, |entry, bytes| {
            let word = kernel.word() as usize;
            let long = |at: usize| VirtAddr(bytes.get(at..at + word).map_or(0, little_endian));
            let [address, target, key] = match layout.has_plain_jumps {
                true => [0, word, 2 * word].map(long),
                false => [
                    relative(kernel, entry, bytes, 0),
                    relative(kernel, entry, bytes, 1),
                    kernel.wrap(entry + 8 + long(8).0),
                ],
            };
            let kind = SiteKind::JumpLabel {
                target,
                key: VirtAddr(key.0 & !KEY_FLAGS),
                is_inverted: key.0 & 1 != 0,
            };
            sites.push(Site { address, kind });
        })?;
    }
    if let Some(calls) = &layout.calls {
        calls.each(module, read, |entry, bytes| {
            let key = VirtAddr(relative(kernel, entry, bytes, 1).0 & !KEY_FLAGS);
            sites.push(Site {
                address: relative(kernel, entry, bytes, 0),
                kind: SiteKind::StaticCall(Some(key)),
            });
        })?;
    }
    Ok(sites)
}

impl Look<'_> {
    /// The jump labels and static calls of a module, or else of the kernel, in no order.
    pub fn listed_sites(&self, module: Option<&Module>) -> Result<Vec<Site>, Unreadable> {
        listed_sites(self.kernel, module.map(|module| (self, module)), &|at, into| {
            self.space.read(at, into)
        })
    }

    /// The sites that only the kernel's symbols show.
    pub fn named_sites(&self) -> Vec<Site> {
        let symbols = &self.kernel.symbols;
        let section = (symbols.address("__static_call_text_start"))
            .zip(symbols.address("__static_call_text_end"));
        let starts = section.into_iter().flat_map(|(start, end)| symbols.starts(start..end));
        let (trampolines, keys): (Vec<_>, Vec<GuestText>) = starts
            .take(MAX_SITES as usize / 64)
            .flat_map(|start| symbols.at(start))
            .filter_map(|symbol| {
                let key =
                    [KEY_PREFIX, symbol.name.as_bytes().strip_prefix(TRAMPOLINE_PREFIX)?].concat();
                Some((symbol.address, GuestText::from(&key[..])))
            })
            .unzip();
        let trampolines = (trampolines.into_iter().zip(symbols.addresses_of(&keys)))
            .map(|(address, key)| Site { address, kind: SiteKind::StaticCall(key) });
        let dispatch = ["ftrace_call", "ftrace_regs_call", "ftrace_graph_call"]
            .into_iter()
            .filter_map(|name| {
                Some(Site { address: symbols.address(name)?, kind: SiteKind::FtraceDispatch })
            });
        trampolines.chain(dispatch).collect()
    }

    /// The trampolines of a module's own static calls, from its symbols.
    pub fn named_sites_of(&self, symbols: &[(VirtAddr, VirtAddr)]) -> Vec<Site> {
        let Ok(modules) = self.modules() else { return Vec::new() };
        let starts_as = |name: VirtAddr, prefix: &[u8]| {
            let mut start = [0; TRAMPOLINE_PREFIX.len()];
            self.space.read(name, &mut start).is_ok() && start == prefix
        };
        let named = |prefix| {
            let found = symbols.iter().filter(move |&&(_, name)| starts_as(name, prefix));
            found.map(|&(address, name)| (modules.symbol_name(name + prefix.len() as u64), address))
        };
        let keys: HashMap<_, _> = named(KEY_PREFIX).collect();
        named(TRAMPOLINE_PREFIX)
            .map(|(name, address)| Site {
                address,
                kind: SiteKind::StaticCall(keys.get(&name).copied()),
            })
            .collect()
    }

    /// Whether a `static_key` is on. It starts with a count of its users.
    pub fn is_key_on(&self, key: VirtAddr) -> Result<bool, ReadError> {
        Ok(self.space.word::<u32>(key)? != 0)
    }

    /// The lock prefixes, in order, that a kernel which booted on one CPU restores for a second.
    pub fn lock_prefixes(&self) -> Vec<VirtAddr> {
        let kernel = self.kernel;
        let field = |name| kernel.integer(&format!("smp_alt_module.{name}")).ok();
        let layout = || {
            let link = kernel.offset("smp_alt_module.next").ok()?;
            Some((
                kernel.symbols.address("smp_alt_modules")?,
                link,
                field("locks")?,
                field("locks_end")?,
            ))
        };
        let Some((head, link, first, last)) = layout() else { return Vec::new() };
        let mut prefixes = Vec::new();
        // What cannot be read excuses nothing.
        let _ = self.each_listed(head, link, MAX_SITES as usize, |entry| {
            let start = self.pointer(entry, first)?;
            let count =
                ((self.pointer(entry, last)? - start) / 4).min(MAX_SITES - prefixes.len() as u64);
            let mut offsets = vec![[0; 4]; count as usize];
            self.space.read(start, offsets.as_flattened_mut())?;
            prefixes.extend(
                (0..)
                    .zip(&offsets)
                    .map(|(index, bytes)| relative(kernel, start + 4 * index, bytes, 0)),
            );
            Ok(())
        });
        prefixes.sort_unstable();
        prefixes
    }
}
