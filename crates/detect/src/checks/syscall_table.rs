//! A system call whose entry is not the function that its number stands for.
//!
//! The numbers are Linux's stable interface, so this needs no baseline.

use exoscope_linux::x86::{SyscallTable, syscall_function, syscall_name};
use exoscope_linux::{Look, Symbols, Unreadable};
use exoscope_memory::VirtAddr;

use super::places::Places;
use super::{Check, Observation};
use crate::{CheckName, Finding};

const NOT_IMPLEMENTED: &str = "__x64_sys_ni_syscall";
const KERNEL_HALF: VirtAddr = VirtAddr(0xff00_0000_0000_0000);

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
        let symbols = &look.kernel.symbols;
        if self.tables.is_empty() {
            symbols.require("__x64_sys_read")?;
            let native = SyscallTable::find(look.kernel, "sys_call_table")?;
            let last = (0..native.entries(look)?.len())
                .rfind(|&number| function(symbols, number).is_some());
            self.tables.push(Table {
                table: native,
                named: last.map_or(0, |last| last + 1),
                accepted: Vec::new(),
            });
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
            for (number, entry) in entries.into_iter().enumerate() {
                if table.accepted[number] == Some(entry) || table.is_right(symbols, number, entry) {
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
    fn is_right(&self, symbols: &Symbols, number: usize, entry: VirtAddr) -> bool {
        if number >= self.named {
            // This may be a call that has no name here, or data with no symbol behind the table.
            return entry < KERNEL_HALF
                || symbols
                    .containing(entry)
                    .is_some_and(|symbol| is_syscall_code(symbols, symbol.address));
        }
        let is = |name: &str| symbols.at(entry).any(|symbol| symbol.name == name);
        let name = function_name(number);
        name.as_deref().is_some_and(is)
            // Before Linux 5.7 the filler had no prefix.
            || (is(NOT_IMPLEMENTED) || is("sys_ni_syscall")) && function(symbols, number).is_none()
    }

    fn redirected(&self, places: &Places<'_, '_>, number: usize, entry: VirtAddr) -> Finding {
        let SyscallTable { name: table, address, .. } = self.table;
        let slot = address + 8 * number as u64;
        let (look, target) = (places.look, places.name(entry));
        let (call, expected) = match number < self.named {
            true => (
                syscall_name(number),
                function(&look.kernel.symbols, number).unwrap_or(NOT_IMPLEMENTED.into()),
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

pub(super) fn function_name(number: usize) -> Option<String> {
    Some(format!("__x64_sys_{}", syscall_function(syscall_name(number)?)?))
}

/// The function for this number, if this kernel has one.
fn function(symbols: &Symbols, number: usize) -> Option<String> {
    function_name(number).filter(|name| symbols.address(name).is_some())
}

/// A system call, or the dispatcher, whose jump table may follow the table of calls.
fn is_syscall_code(symbols: &Symbols, function: VirtAddr) -> bool {
    const PREFIXES: [&str; 6] =
        ["__x64_", "__ia32_", "__x32_", "sys_ni_syscall", "x64_sys_call", "x32_sys_call"];
    symbols.at(function).any(|symbol| {
        PREFIXES.iter().any(|prefix| symbol.name.as_bytes().starts_with(prefix.as_bytes()))
    })
}
