//! Where a breakpoint goes: from what the user names to a byte of memory.

use std::fmt;

use exoscope_linux::{Look, Symbol, TaskId};
use exoscope_memory::x86_64::Context;
use exoscope_memory::{PAGE_SIZE, PageTables, PhysAddr, Refusal, VirtAddr};

use crate::Fault;
use crate::calls::nearest;
use crate::code::{Code, LONGEST, ends_with_call, leads_to, read_some, seems_a_start};
use crate::owner::Owner;

/// How far before an address in a process the decoding starts.
pub(crate) const LOOK_BACK: usize = 128;
/// No function of the kernel's is longer.
const LONGEST_FUNCTION: u64 = 1 << 20;
/// `endbr64`, and the two no-ops with which Linux seals it.
const LANDING_PADS: [[u8; 4]; 3] =
    [[0xf3, 0x0f, 0x1e, 0xfa], [0x66, 0x0f, 0x1f, 0x00], [0x0f, 0x1f, 0x40, 0xd6]];

/// A place in a guest's code.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Site {
    /// The start of the function of this name, in the kernel or in a module.
    Function(String),
    /// An instruction of the kernel's.
    Kernel(u64),
    /// An instruction of one 64-bit process, which must be in memory. Its threads hit it, and no
    /// other process does.
    Process {
        /// The process's id, as seen from outside any container.
        pid: u32,
        /// The instruction's address.
        address: u64,
    },
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Function(name) => f.write_str(name),
            Self::Kernel(address) | Self::Process { address, .. } => write!(f, "{address:#x}"),
        }
    }
}

/// A site that has been found, and is fit for a breakpoint.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub at: VirtAddr,
    pub physical: PhysAddr,
    pub tables: PageTables,
    pub process: Option<TaskId>,
    module: Option<Owner>,
    /// Whether an instruction starts there whatever is patched around it.
    is_anchored: bool,
    /// Whether it lies in the kernel's own code, which never moves.
    pub is_fixed: bool,
    pub code: Code,
}

impl Place {
    pub fn find(look: &Look<'_>, site: &Site, force: bool) -> Result<Self, Fault> {
        let place = match *site {
            Site::Function(ref name) => return Self::function(look, function(look, name)?),
            Site::Kernel(address) => Self::new(look, VirtAddr(address), None)?,
            Site::Process { pid, address } => {
                let task = look.tasks()?.list().items.into_iter().find(|task| task.pid == pid);
                let hint = "`exoscope ps` lists the guest's processes";
                let missing =
                    || Fault::NotFound(Refusal::new(format!("there is no process {pid}"), hint));
                Self::new(look, VirtAddr(address), Some(task.ok_or_else(missing)?))?
            }
        };
        if force || place.starts_an_instruction(look) {
            return Self { is_anchored: force, ..place }.vetted();
        }
        Err(Fault::refused(
            format!("{} lies inside an instruction", place.at),
            "give the address of an instruction's first byte, as a disassembler shows it; --force overrules this",
        ))
    }

    /// An indirect call must land on `endbr64`, and a direct one may pass over it.
    pub fn function(look: &Look<'_>, start: VirtAddr) -> Result<Self, Fault> {
        let has_pad = look
            .space
            .word(start)
            .is_ok_and(|word: u32| LANDING_PADS.contains(&word.to_le_bytes()));
        Self { is_anchored: true, ..Self::new(look, start + if has_pad { 4 } else { 0 }, None)? }
            .vetted()
    }

    /// Where a function of the kernel's returns to, if this word from its stack is such a place.
    pub fn after_call(look: &Look<'_>, at: VirtAddr) -> Option<Self> {
        let mut before = [0; 7];
        look.space.read(at - before.len() as u64, &mut before).ok()?;
        let place = Self::new(look, at, None).ok().filter(|_| ends_with_call(&before))?;
        Self { is_anchored: true, ..place }.vetted().ok()
    }

    fn new(look: &Look<'_>, at: VirtAddr, process: Option<TaskId>) -> Result<Self, Fault> {
        let (view, no_memory) = (look.space.view(), |_| {
            Fault::refused(
                "that process has no memory: it is a kernel thread, or has exited",
                "name another",
            )
        });
        let tables = match process {
            Some(task) => look.tasks()?.page_tables(task.address).map_err(no_memory)?,
            None => look.kernel.page_tables,
        };
        let hint = match process {
            Some(_) => {
                "`exoscope maps` lists the process's code; a page is in memory once it has run"
            }
            None => {
                "give the address of code in the kernel or a module; one in a process needs --pid"
            }
        };
        let refuse = |cause: &str| Fault::refused(format!("{cause} at {at}"), hint);
        let unmapped = || refuse("nothing is mapped");
        let reach = tables.reach(view, at).ok().filter(|reach| reach.is_user == process.is_some());
        let reach = reach.ok_or_else(unmapped)?;
        if !reach.is_executable {
            return Err(refuse("there is data, and no code,"));
        }
        let code = Code::read(view, tables, at, true).ok_or_else(unmapped)?;
        let is_fixed = look.kernel.image().is_ok_and(|image| image.text.contains(&at));
        let module = if is_fixed || process.is_some() {
            None
        } else {
            Some(
                Owner::of(look, at)
                    .ok_or_else(|| refuse("there is code of neither the kernel nor a module"))?,
            )
        };
        Ok(Self {
            at,
            physical: reach.at,
            tables,
            process,
            module,
            is_anchored: false,
            is_fixed,
            code,
        })
    }

    fn vetted(self) -> Result<Self, Fault> {
        let refuse = |obstacle| {
            Fault::refused(format!("{obstacle} at {}", self.at), "choose an instruction next to it")
        };
        self.code.obstacle().map_or(Ok(self), |obstacle| Err(refuse(obstacle)))
    }

    fn starts_an_instruction(&self, look: &Look<'_>) -> bool {
        let read = |from: VirtAddr| {
            let (offset, view) = ((self.at - from) as usize, look.space.view());
            let mut bytes = vec![0; offset + LONGEST];
            (read_some(view, self.tables, from, &mut bytes) > offset).then_some((bytes, offset))
        };
        let function = look
            .kernel
            .symbols
            .around(self.at)
            .0
            .filter(|&start| self.is_fixed && self.at - start < LONGEST_FUNCTION);
        if let Some(verdict) =
            function.and_then(read).and_then(|(bytes, offset)| leads_to(&bytes, offset))
        {
            return verdict;
        }
        let around = read(self.at - LOOK_BACK as u64)
            .or_else(|| read(self.at - self.at.page_offset().min(LOOK_BACK as u64)));
        around.is_some_and(|(bytes, offset)| match offset {
            LOOK_BACK => seems_a_start(&bytes, offset),
            // The code starts with this page.
            _ => leads_to(&bytes, offset).unwrap_or(true),
        })
    }

    /// Whether the process that it belongs to has exited, or runs another program.
    pub fn is_orphaned(&self, look: &Look<'_>) -> bool {
        self.process.zip(look.tasks().ok()).is_some_and(|(task, tasks)| {
            tasks.id(task.address).map(|now| (now.process(), now.execs))
                != Ok((task.process(), task.execs))
                || !tasks.is_alive(task)
        })
    }

    /// Whether its address still leads to its byte.
    pub fn is_mapped(&self, look: &Look<'_>) -> bool {
        !self.is_orphaned(look)
            && self.module.is_none_or(|module| module.holds(look, self.at))
            && self
                .tables
                .reach(look.space.view(), self.at)
                .is_ok_and(|reach| reach.at == self.physical)
    }

    /// Whether a breakpoint may stay after the guest has written to its page.
    pub fn is_sound(&self, look: &Look<'_>) -> bool {
        self.is_mapped(look) && (self.is_anchored || self.starts_an_instruction(look))
    }

    /// Whether its address leads to another page now. An entry can be empty for a moment.
    pub fn has_moved(&self, look: &Look<'_>) -> bool {
        self.tables.reach(look.space.view(), self.at).is_ok_and(|reach| reach.at != self.physical)
    }

    /// The same site in a process, wherever its page is now.
    pub fn find_again(&self, look: &Look<'_>) -> Option<Self> {
        let place =
            Self { is_anchored: self.is_anchored, ..Self::new(look, self.at, self.process).ok()? };
        let len = self.code.instruction.len();
        let is_same = place.code.bytes[..len] == self.code.bytes[..len];
        (is_same || place.starts_an_instruction(look)).then(|| place.vetted().ok())?
    }

    /// Whether a vCPU that has stopped at its breakpoint runs this code, and not another use of the
    /// same page or address.
    #[inline]
    pub fn is_met_by(&self, context: &Context) -> bool {
        // With page-table isolation, user mode has the second of a pair of tables.
        let is_own = |tables: PageTables| {
            [tables.root, PhysAddr(tables.root.0 & !PAGE_SIZE)].contains(&self.tables.root)
        };
        context.rip == self.at.0
            && (self.process.is_none() || context.page_tables().is_some_and(is_own))
    }
}

/// The kernel's own comes before any module's.
fn function(look: &Look<'_>, name: &str) -> Result<VirtAddr, Fault> {
    if let Some(address) = look.kernel.symbols.address(name) {
        return Ok(address);
    }
    let is_code = |symbol: &Symbol| b"tTwW".contains(&symbol.kind);
    let mut names: Vec<String> = Vec::new();
    if let Ok(modules) = look.modules() {
        for module in modules.list().items {
            for (address, text) in modules.symbols(&module).unwrap_or_default() {
                match modules.symbol_name(text) {
                    found if found == name => return Ok(address),
                    found => names.push(found.to_string()),
                }
            }
        }
    }
    names.extend(look.kernel.symbols.iter().filter(is_code).map(|symbol| symbol.name.to_string()));
    // The compiler may have given it a suffix, such as `.isra.0`.
    let renamed = names
        .iter()
        .filter(|known| known.strip_prefix(name).is_some_and(|rest| rest.starts_with('.')));
    let mut close: Vec<String> = renamed.take(3).cloned().collect();
    if close.is_empty() {
        close = nearest(name, names.iter().map(String::as_str));
    }
    let hint = "the guest's /proc/kallsyms lists them; one that is always inlined has no start";
    Err(Fault::unknown("kernel function", name, &close, hint))
}
