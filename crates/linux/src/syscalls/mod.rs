//! `sys_call_table`, and the numbers that Linux has fixed for its system calls.
//!
//! Each list has a word for each number: `-` if it is unused, or else the call's name. Where the
//! function has another, a colon follows, and the names that it has had, or none if there is none.

use exoscope_memory::{Architecture, ReadError, VirtAddr};

use crate::kernel::Layout;
use crate::{Kernel, Look, Missing, Symbols};

pub(crate) const TABLE: &str = "sys_call_table";
/// Linux has fewer than 500.
const MAX_ENTRIES: u64 = 1024;
/// All architectures number their calls alike from here on.
const FIRST_SHARED: usize = 424;

/// The system calls of one architecture.
#[derive(Clone, Copy)]
pub struct Calls {
    list: &'static str,
    /// What has come before and after a call's name in that of the function in the table. Of two that
    /// a kernel has, the table holds the first.
    wrappings: &'static [(&'static str, &'static str)],
}

impl Calls {
    /// Those of x86-64.
    pub const X86_64: Self = Self {
        list: include_str!("x86_64.txt"),
        wrappings: &[("__x64_sys_", ""), ("ptregs_sys_", ""), ("stub_", ""), ("sys_", "")],
    };

    /// Those of an architecture.
    pub fn of(architecture: Architecture) -> Self {
        match architecture {
            Architecture::X86 => Self {
                list: include_str!("x86.txt"),
                wrappings: &[("__ia32_sys_", ""), ("sys_", "")],
            },
            Architecture::Arm64 => Self {
                list: include_str!("arm64.txt"),
                wrappings: &[("__arm64_sys_", ""), ("sys_", "_wrapper"), ("sys_", "")],
            },
            _ => Self::X86_64,
        }
    }

    /// A call's name and the stems of its functions' names.
    fn entry(self, number: usize) -> Option<(&'static str, &'static str)> {
        let (list, index) = number
            .checked_sub(FIRST_SHARED)
            .map_or((self.list, number), |index| (include_str!("shared.txt"), index));
        let word = list.split_ascii_whitespace().nth(index).filter(|&word| word != "-")?;
        Some(word.split_once(':').unwrap_or((word, word)))
    }

    /// The name of a call, unless its number is unused or newer than this program.
    pub fn name(self, number: usize) -> Option<&'static str> {
        self.entry(number).map(|entry| entry.0)
    }

    /// What follows the prefix in the name of a call's function, unless it never has one.
    pub fn stem(self, name: &str) -> Option<&str> {
        let renamed = self
            .list
            .split_ascii_whitespace()
            .find_map(|word| word.strip_prefix(name)?.strip_prefix(':'));
        Some(renamed.unwrap_or(name)).filter(|stem| !stem.is_empty())
    }

    /// The functions of a kernel that the table may hold for a number, the likeliest first.
    pub fn functions(
        self,
        symbols: &Symbols,
        number: usize,
    ) -> impl Iterator<Item = (String, VirtAddr)> {
        let stems = self
            .entry(number)
            .map_or("", |entry| entry.1)
            .split('/')
            .filter(|stem| !stem.is_empty());
        // A kernel that wraps its calls holds only the wrappers.
        let newest = self.wrappings[0].0;
        let count = if symbols.address(&format!("{newest}getpid")).is_some() {
            1
        } else {
            self.wrappings.len()
        };
        let names = stems.flat_map(move |stem| {
            self.wrappings[..count]
                .iter()
                .map(move |(before, after)| format!("{before}{stem}{after}"))
        });
        names.filter_map(|name| symbols.address(&name).map(|address| (name, address)))
    }

    /// Whether the function that starts here only says that there is no such call.
    pub fn is_filler(self, symbols: &Symbols, function: VirtAddr) -> bool {
        // Before Linux 5.7 it had no prefix.
        symbols.is_at(&self.filler(), function) || symbols.is_at("sys_ni_syscall", function)
    }

    /// The name of that function today.
    pub fn filler(self) -> String {
        format!("{}ni_syscall", self.wrappings[0].0)
    }
}

/// A table of system calls.
#[derive(Clone, Copy, Debug)]
pub struct SyscallTable {
    /// Its symbol.
    pub name: &'static str,
    /// The address of its first entry.
    pub address: VirtAddr,
    slots: u64,
}

impl SyscallTable {
    /// Finds a table by its symbol. It ends where the next symbol starts, or else with the last call
    /// that the kernel has.
    pub fn find(kernel: &Kernel, name: &'static str) -> Result<Self, Missing> {
        let (symbols, address) = (&kernel.symbols, kernel.symbols.require(name)?);
        let slots = if symbols.is_complete() {
            (symbols.after(address).ok_or(Missing::Symbol(name))? - address) / kernel.word()
        } else {
            let calls = Calls::of(kernel.architecture());
            (0..MAX_ENTRIES)
                .rfind(|&number| calls.functions(symbols, number as usize).next().is_some())
                .map_or(0, |last| last + 1)
        };
        Ok(Self { name, address, slots: slots.min(MAX_ENTRIES) })
    }

    /// Its entries, by number, without the zeros that pad it.
    pub fn entries(self, look: &Look<'_>) -> Result<Vec<VirtAddr>, ReadError> {
        let mut entries = look.pointers(self.address, self.slots)?;
        entries.truncate(
            entries.iter().rposition(|entry| !entry.is_null()).map_or(0, |last| last + 1),
        );
        Ok(entries)
    }
}

struct Dispatcher(Option<VirtAddr>);

impl Layout for Dispatcher {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        Ok(Self(kernel.symbols.address("x64_sys_call")))
    }
}

impl Look<'_> {
    /// The function that branches to each call, in a kernel that no longer uses the table.
    pub fn syscall_dispatcher(&self) -> Option<VirtAddr> {
        self.kernel.layout::<Dispatcher>().ok()?.0
    }
}
