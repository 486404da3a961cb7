//! Finds the live kernel, among dead ones and decoys.
//!
//! Every way of looking yields page tables, and the kernel is whatever they map. The ways are tried
//! from the one that a guest can least influence to the one that any of its programs can.

mod image;
mod liveness;
mod ram_layout;
mod trampoline;
pub(crate) mod vmcoreinfo;

use std::fmt;

use exoscope_memory::x86_64::{PageTables, Vcpu};
use exoscope_memory::{PAGE_SIZE, PhysAddr, PhysicalMemory, ReadPlan, Run, Source};

use self::image::Finder;
pub(crate) use self::image::IMAGE;
use self::liveness::ticking;
pub use self::liveness::{
    bios_clock, doubt_of_life, is_alive, is_superseded, is_tick, rests_in_kernel,
};
use crate::{AttachError, Kernel, Phase};

/// The process whose tables a vCPU was using may exit before they are read.
const REGISTER_TRIES: usize = 3;

/// How hard to look for a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Search {
    /// Only in ways whose cost does not grow with RAM.
    Quick,
    /// Through all of RAM too, if nothing else finds one.
    Thorough,
}

/// What led to a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FoundBy {
    /// A vCPU's page tables map it.
    Registers,
    /// The page table that each boot leaves in the first MiB maps it.
    Trampoline,
    /// A search of all RAM found its VMCOREINFO.
    Scan,
}

impl fmt::Display for FoundBy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Registers => "registers",
            Self::Trampoline => "trampoline",
            Self::Scan => "scan",
        })
    }
}

/// Finds the kernel that a source's guest runs.
pub fn attach(source: &Source, search: Search) -> Result<Kernel, AttachError> {
    let found = find(source, search);
    source.check_presence()?;
    source.layouts.iter().try_for_each(|memory| memory.health())?;
    let mut kernel = found.map_err(|failure| {
        if source.run() == Some(Run::Unstarted) { AttachError::Unstarted } else { failure }
    })?;
    fit(source, &mut kernel);
    kernel.has_interrupt_gates = !source.is_paravirtualized;

    let memory = kernel.memory(source);
    match read_trampoline(memory, &kernel) {
        Trampoline::Agrees(anchor) => kernel.anchor = Some(anchor),
        Trampoline::Disagrees => kernel.warnings.push(
            "the page table in the first MiB names another kernel than this one, so it was forged or a reboot has begun".into(),
        ),
        Trampoline::Absent => {}
    }
    if kernel.look(source, &mut ReadPlan::default(), |look| look.phase()) == Ok(Ok(Phase::Stopping))
    {
        kernel.warnings.push("this kernel is shutting down, or has stopped".into());
    }
    Ok(kernel)
}

/// Moves a kernel to the same machine, opened anew. Its symbols and types are not taken on trust again.
pub fn refit(source: &Source, kernel: &mut Kernel) {
    kernel.ram_layout = kernel.ram_layout.min(source.layouts.len().saturating_sub(1));
    fit(source, kernel);
}

fn fit(source: &Source, kernel: &mut Kernel) {
    ram_layout::choose(source, kernel);
    if source.is_paravirtualized {
        // Its firmware's map has the guest's own numbers for frames, and the source the machine's.
        kernel.missing_ram = 0;
    }
}

/// What the first MiB says of a kernel.
enum Trampoline {
    /// This entry, at this address, maps it.
    Agrees((PhysAddr, u64)),
    /// It maps another.
    Disagrees,
    Absent,
}

fn read_trampoline(memory: &dyn PhysicalMemory, kernel: &Kernel) -> Trampoline {
    let mut verdict = Trampoline::Absent;
    for (page, entry) in trampoline::pages(memory) {
        if trampoline::tables(page).any(|tables| image::maps(memory, tables, kernel)) {
            return Trampoline::Agrees((page + trampoline::LAST_ENTRY, entry));
        }
        if trampoline::tables(page).any(|tables| !image::mappings(memory, tables).is_empty()) {
            verdict = Trampoline::Disagrees;
        }
    }
    verdict
}

fn find(source: &Source, search: Search) -> Result<Kernel, AttachError> {
    let mut finder = Finder::new(source);
    let mut has_registers = false;
    for _ in 0..REGISTER_TRIES {
        let Some(vcpus) = source.registers.as_ref().and_then(|registers| registers.vcpus()) else {
            break;
        };
        let candidates = register_tables(&vcpus);
        if candidates.is_empty() {
            return Err(AttachError::NoLongMode);
        }
        has_registers = true;
        finder.try_each(FoundBy::Registers, |_| candidates.clone());
        if !finder.found.is_empty() {
            return Ok(pick(source, finder.found));
        }
    }

    let mut pages = Vec::new();
    finder.try_each(FoundBy::Trampoline, |memory| {
        // Most layouts have the same first MiB.
        if !trampoline::still_hold(memory, &pages) {
            pages = trampoline::pages(memory);
        }
        pages.iter().flat_map(|&(page, _)| trampoline::tables(page)).collect()
    });
    if has_registers {
        // The vCPUs map no Linux. If this one lives, they were all running a nested guest.
        let alive = source.presence.as_ref().and_then(|_| ticking(source, &finder.found));
        return alive.map(|index| finder.found.swap_remove(index)).ok_or(finder.failure);
    }
    if finder.found.is_empty() && search == Search::Thorough {
        let notes =
            source.layouts.first().map(|memory| vmcoreinfo::scan(&**memory)).unwrap_or_default();
        finder.try_each(FoundBy::Scan, |memory| {
            notes.iter().filter_map(|note| note.tables(memory)).collect()
        });
        // A kernel beyond the end of the source lives, and what the scan found is dead.
        if matches!(finder.failure, AttachError::CutOff(_)) {
            finder.found.clear();
        }
        for kernel in &mut finder.found {
            let doubt = "only a search of all RAM found this kernel, and a dead kernel or a decoy can mislead that";
            kernel.warnings.push(doubt.into());
        }
    }
    if finder.found.is_empty() { Err(finder.failure) } else { Ok(pick(source, finder.found)) }
}

/// With page-table isolation a vCPU may be using a process's user copy, which lies one page above
/// the copy that maps the kernel. Without, the page below is anything at all, so it comes last.
fn register_tables(vcpus: &[Vcpu]) -> Vec<PageTables> {
    let in_use = || vcpus.iter().filter_map(|vcpu| vcpu.page_tables());
    let below = in_use().filter(|tables| tables.root.0 & PAGE_SIZE != 0);
    in_use()
        .chain(below.map(|tables| PageTables { root: tables.root - PAGE_SIZE, ..tables }))
        .collect()
}

/// The one whose clock ticks, or else the one that ran last.
fn pick(source: &Source, mut kernels: Vec<Kernel>) -> Kernel {
    let count = kernels.len();
    if count == 1 {
        return kernels.swap_remove(0);
    }
    let last_ran = |&index: &usize| {
        let time = kernels[index].look(source, &mut ReadPlan::default(), |look| look.time());
        time.ok().and_then(Result::ok).map(|time| time.booted + time.uptime)
    };
    let (index, reason) = match ticking(source, &kernels) {
        Some(index) => (index, "its clock ticks"),
        None => ((0..count).max_by_key(last_ran).unwrap_or(0), "its clock shows the latest time"),
    };
    let roots: Vec<PhysAddr> = kernels.iter().map(|kernel| kernel.page_tables.root).collect();
    let mut kernel = kernels.swap_remove(index);
    kernel.warnings.push(format!(
        "memory holds {count} kernels, with page tables at {roots:?}; reading the one at {}, since {reason}",
        roots[index]
    ));
    kernel
}

/// Reads one physical word outside any look.
fn physical_word(memory: &dyn PhysicalMemory, at: PhysAddr) -> Option<u64> {
    let mut bytes = [0; 8];
    memory.read(at, &mut bytes).ok().map(|()| u64::from_le_bytes(bytes))
}
