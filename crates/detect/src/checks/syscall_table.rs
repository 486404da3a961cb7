//! A system call whose entry is not the function that its number stands for.
//!
//! The numbers are Linux's stable interface, so this needs no baseline.

use exoscope_linux::{Calls, Kernel, Look, Missing, Symbols, SyscallTable, Unreadable};
use exoscope_memory::VirtAddr;

use super::places::Places;
use super::{Check, Observation};
use crate::{CheckName, Finding};

#[derive(Default)]
pub(super) struct SyscallTables {
    tables: Vec<Table>,
}

struct Table {
    table: SyscallTable,
    /// How many of its calls are both known here and in this kernel.
    named: usize,
    /// The entries that were right last time, and need no second judgement.
    accepted: Vec<Option<VirtAddr>>,
}

impl Check for SyscallTables {
    fn run(&mut self, look: &Look<'_>) -> Result<Observation, Unreadable> {
        if self.tables.is_empty() {
            let native = SyscallTable::find(look.kernel, "sys_call_table")?;
            let last = (0..native.entries(look)?.len())
                .rfind(|&number| function(look.kernel, number).is_some());
            let last = last.ok_or(Missing::Symbol("sys_read"))?;
            self.tables.push(Table { table: native, named: last + 1, accepted: Vec::new() });
            // Newer kernels have no table for 32-bit calls.
            let compatible = SyscallTable::find(look.kernel, "ia32_sys_call_table").ok();
            self.tables.extend(compatible.map(|table| Table {
                table,
                named: 0,
                accepted: Vec::new(),
            }));
        }
        let (mut observation, places) = (Observation::default(), Places::new(look));
        for table in &mut self.tables {
            let entries = table.table.entries(look)?;
            table.accepted.resize(entries.len(), None);
            for (number, &entry) in entries.iter().enumerate() {
                if table.accepted[number] == Some(entry)
                    || table.is_right(look.kernel, number, entry)
                    || number >= table.named
                        && is_foreign_jump_table(&look.kernel.symbols, &entries[number..])
                {
                    table.accepted[number] = Some(entry);
                } else {
                    observation.suspects.push(table.redirected(&places, number, entry));
                }
            }
        }
        Ok(observation)
    }
}

impl Table {
    fn is_right(&self, kernel: &Kernel, number: usize, entry: VirtAddr) -> bool {
        let (symbols, calls) = (&kernel.symbols, Calls::of(kernel.architecture()));
        if number >= self.named {
            // This may be a call that has no name here, or data with no symbol behind the table.
            return !kernel.is_high(entry)
                || symbols
                    .containing(entry)
                    .is_some_and(|symbol| is_syscall_code(symbols, symbol.address));
        }
        let mut functions = calls.functions(symbols, number).peekable();
        match functions.peek() {
            None => calls.is_filler(symbols, entry),
            Some(_) => {
                functions.any(|(name, address)| address == entry || symbols.is_at(&name, entry))
            }
        }
    }

    fn redirected(&self, places: &Places<'_, '_>, number: usize, entry: VirtAddr) -> Finding {
        let SyscallTable { name: table, address, .. } = self.table;
        let slot = address + places.look.kernel.word() * number as u64;
        let (look, target) = (places.look, places.name(entry));
        let calls = Calls::of(look.kernel.architecture());
        let (call, expected) = match number < self.named {
            true => (
                calls.name(number),
                function(look.kernel, number).unwrap_or_else(|| calls.filler()),
            ),
            false => (None, "a system call's function".into()),
        };
        let label =
            call.map_or(format!("{number} of {table}"), |call| format!("{number} ({call})"));
        let summary = format!("system call {label} is redirected to {target}");
        let evidence = format!(
            "{table}[{number}] at {slot} holds {entry} ({target}); it should hold {expected}"
        );
        let finding = Finding::new(
            look.kernel,
            CheckName::SyscallTable,
            format!("{table} {number}"),
            summary,
            evidence,
        )
        .text("table", table)
        .number("number", number as u64)
        .address("address", slot)
        .address("target", entry)
        .text("target_name", target.as_str())
        .text("expected", expected.as_str());
        call.into_iter().fold(finding, |finding, call| finding.text("call", call))
    }
}

/// The function for this number, if this kernel has one.
fn function(kernel: &Kernel, number: usize) -> Option<String> {
    Calls::of(kernel.architecture())
        .functions(&kernel.symbols, number)
        .next()
        .map(|function| function.0)
}

/// A `switch` leaves data with no symbol, which may lie between a table and the next symbol. Its entries
/// all lead into the middle of the kernel's functions.
fn is_foreign_jump_table(symbols: &Symbols, rest: &[VirtAddr]) -> bool {
    let is_within = |&entry: &VirtAddr| {
        symbols.containing(entry).is_some_and(|symbol| {
            symbol.address != entry
                && symbol.kind.eq_ignore_ascii_case(&b't')
                && !is_syscall_code(symbols, symbol.address)
        })
    };
    rest.iter().filter(|entry| !entry.is_null()).all(is_within)
}

/// A system call, or the dispatcher, whose jump table may follow the table of calls.
fn is_syscall_code(symbols: &Symbols, function: VirtAddr) -> bool {
    const PREFIXES: [&str; 8] = [
        "__x64_",
        "__ia32_",
        "__x32_",
        "__arm64_",
        "sys_ni_syscall",
        "x64_sys_call",
        "x32_sys_call",
        "ia32_sys_call",
    ];
    /// Before Linux 4.17, calls had no wrappers.
    const OLD_PREFIXES: [&str; 7] = [
        "sys_",
        "sys32_",
        "compat_sys_",
        "stub",
        "ptregs_",
        "quiet_ni_syscall",
        "compat_ni_syscall",
    ];
    let old = &OLD_PREFIXES
        [..if symbols.address("sys_getpid").is_some() { OLD_PREFIXES.len() } else { 0 }];
    symbols.at(function).any(|symbol| {
        PREFIXES
            .iter()
            .chain(old)
            .any(|prefix| symbol.name.as_bytes().starts_with(prefix.as_bytes()))
    })
}
