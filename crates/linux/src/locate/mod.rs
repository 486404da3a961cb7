//! Finds the live kernel, among dead ones and decoys.
//!
//! Every way of looking yields page tables, and the kernel is whatever they map. The ways are tried
//! from the one that a guest can least influence to the one that any of its programs can.

mod image;
mod liveness;
mod narrow;
mod probe;
mod ram_layout;
mod stranger;
mod trampoline;
pub(crate) mod vmcoreinfo;

use std::fmt;

use exoscope_memory::x86_64::Vcpu;
use exoscope_memory::{
    Architecture, PAGE_SIZE, PageTables, Paging, PhysAddr, PhysicalMemory, ReadPlan, Refusal, Run,
    Source,
};

use self::image::{Candidate, Finder};
pub(crate) use self::image::{IMAGE, join, read_or_zero};
use self::liveness::ticking;
pub use self::liveness::{
    bios_clock, doubt_of_life, has_successor, is_alive, is_superseded, is_tick, rests_in_kernel,
};
use self::vmcoreinfo::Note;
use crate::{AttachError, Kernel, Phase};

/// The process whose tables a vCPU was using may exit before they are read.
const REGISTER_TRIES: usize = 3;

/// How hard to look for a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Search {
    /// Only in ways that read at most a sample of RAM.
    Quick,
    /// Through all of RAM too, if nothing else finds one.
    Thorough,
}

/// What led to a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FoundBy {
    /// A vCPU's page tables map it.
    Registers,
    /// The tool that made the image has named its page tables.
    Note,
    /// What each boot leaves in the first MiB leads to it.
    Trampoline,
    /// A sample of RAM has hit its code.
    Probe,
    /// A search of all RAM found its VMCOREINFO.
    Scan,
}

impl fmt::Display for FoundBy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Registers => "registers",
            Self::Note => "note",
            Self::Trampoline => "trampoline",
            Self::Probe => "probe",
            Self::Scan => "scan",
        })
    }
}

/// Finds the kernel that a source's guest runs.
pub fn attach(source: &Source, search: Search) -> Result<Kernel, AttachError> {
    let found =
        find(source, if source.account.likeness.is_some() { Search::Quick } else { search });
    source.check_presence()?;
    source.layouts.iter().try_for_each(|memory| memory.health())?;
    let mut kernel = found.map_err(|failure| explain(source, failure))?;
    fit(source, &mut kernel);
    kernel.warnings.extend(source.account.warnings.iter().cloned());
    kernel.warnings.extend(kernel.knowledge.btf_warning());
    kernel.has_interrupt_gates = !source.is_paravirtualized;

    let memory = kernel.memory(source);
    match read_trampoline(memory, &kernel) {
        Trampoline::Agrees(anchor) => kernel.anchor = Some(anchor),
        Trampoline::Disagrees => kernel.warnings.push(
            "the trampoline in the first MiB names another kernel than this one, so it was forged or a reboot has begun".into(),
        ),
        Trampoline::Absent => {}
    }
    if kernel.look(source, &mut ReadPlan::default(), |look| look.phase()) == Ok(Ok(Phase::Stopping))
    {
        kernel.warnings.push("this kernel is shutting down, or has stopped".into());
    }
    Ok(kernel)
}

fn explain(source: &Source, failure: AttachError) -> AttachError {
    match (source.run(), source.account.cut_off) {
        (Some(Run::Unstarted), _) => AttachError::Unstarted,
        (_, Some(missing)) => AttachError::Beheaded(missing),
        _ if source.account.is_filtered => AttachError::Stranger(Refusal::new(
            format!("pages were filtered out of it, and without them {failure}"),
            "take a dump that keeps all of the kernel's pages",
        )),
        _ if matches!(failure, AttachError::CutOff(_)) => failure,
        _ => stranger::name(source).map_or(failure, AttachError::Stranger),
    }
}

/// Moves a kernel to the same machine, opened anew. Its symbols and types are not taken on trust again.
pub fn refit(source: &Source, kernel: &mut Kernel) {
    kernel.ram_layout = kernel.ram_layout.min(source.layouts.len().saturating_sub(1));
    fit(source, kernel);
}

fn fit(source: &Source, kernel: &mut Kernel) {
    ram_layout::choose(source, kernel);
    let account = &source.account;
    // A PV guest's map has its own numbers for frames, and the source may have the machine's.
    if source.is_paravirtualized && kernel.has_foreign_frames() {
        kernel.missing_ram = 0;
    } else if account.is_selective && account.cut_off.is_none() {
        let lost = account.is_open_ended.then(|| ram_layout::beyond_end(source, kernel));
        kernel.missing_ram = lost.unwrap_or(0);
    }
    kernel.missing_ram = match account.cut_off {
        None => kernel.missing_ram,
        // The map cannot tell what was lost from what was left out.
        Some(known @ 1..) if account.is_filtered => known,
        Some(known) => kernel.missing_ram.max(known).max(1),
    };
    kernel.is_filtered = account.is_selective;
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
    if kernel.architecture() == Architecture::X86 {
        for (header, entry) in narrow::headers(memory) {
            let start = kernel
                .symbols
                .address("startup_32_smp")
                .and_then(|at| image::translate(memory, kernel.page_tables, at).ok());
            match physical_word(memory, header) {
                Some(word) if start == Some(entry) => return Trampoline::Agrees((header, word)),
                _ if start.is_some() => verdict = Trampoline::Disagrees,
                _ => {}
            }
        }
    }
    if kernel.architecture() != Architecture::X86_64 {
        return verdict;
    }
    for (page, entry) in trampoline::pages(memory) {
        if trampoline::tables(page).any(|tables| image::maps(memory, tables, kernel)) {
            return Trampoline::Agrees((page + trampoline::LAST_ENTRY, entry));
        }
        if trampoline::tables(page)
            .any(|tables| !Candidate::new(tables).mappings(memory).is_empty())
        {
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
        if vcpus.iter().all(|vcpu| vcpu.narrow_page_tables().is_none()) {
            return Err(AttachError::NoPaging);
        }
        has_registers = true;
        finder.try_each(FoundBy::Registers, |memory| {
            register_tables(memory, &vcpus).map(Candidate::new).collect()
        });
        if !finder.found.is_empty() {
            return Ok(pick(source, finder.found));
        }
    }
    if let Some(note) =
        source.account.note.as_deref().filter(|_| !has_registers).and_then(Note::parse)
    {
        finder.try_each(FoundBy::Note, |memory| Vec::from_iter(note.candidate(memory)));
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
        pages.iter().flat_map(|&(page, _)| trampoline::tables(page)).map(Candidate::new).collect()
    });
    if finder.found.is_empty() {
        let mut tried = Vec::new();
        finder.try_each(FoundBy::Trampoline, |memory| {
            // Such a kernel lies in the first GiB, which most layouts agree on.
            let low = memory
                .ranges()
                .into_iter()
                .take(2)
                .map(|range| range.start..range.end.min(PhysAddr(1 << 30)));
            let low = Vec::from_iter(low.filter(|range| !range.is_empty()));
            let headers = if tried.contains(&low) { Vec::new() } else { narrow::headers(memory) };
            tried.push(low);
            headers.into_iter().flat_map(|(_, entry)| narrow::candidates(memory, entry)).collect()
        });
    }
    if has_registers {
        // The vCPUs map no Linux. If this one lives, they were all running a nested guest.
        let alive = source.presence.as_ref().and_then(|_| ticking(source, &finder.found));
        return alive.map(|index| finder.found.swap_remove(index)).ok_or(finder.failure);
    }
    // A disk holds kernels too, and may be far larger than any RAM.
    if finder.found.is_empty() && source.account.likeness.is_none() {
        let mut is_first = search == Search::Thorough;
        finder.try_each(FoundBy::Probe, |memory| {
            // A PC's RAM starts at zero. So may an image that was padded.
            let is_raised = memory.ranges().first().is_some_and(|first| first.start.0 >= 1 << 20);
            if std::mem::take(&mut is_first) || is_raised {
                probe::candidates(memory)
            } else {
                Vec::new()
            }
        });
    }
    if finder.found.is_empty() && search == Search::Thorough {
        // Layouts differ in where they put the pages, and not in what those hold.
        let notes =
            source.layouts.first().map(|memory| vmcoreinfo::scan(&**memory)).unwrap_or_default();
        finder.try_each(FoundBy::Scan, |memory| {
            notes.iter().filter_map(|note| note.candidate(memory)).collect()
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
fn register_tables(
    memory: &dyn PhysicalMemory,
    vcpus: &[Vcpu],
) -> impl Iterator<Item = PageTables> + use<> {
    // No source of registers gives EFER everywhere, so the top table says how wide the kernel is.
    let in_use = |vcpu: &Vcpu| {
        let (narrow, mut top) = (vcpu.narrow_page_tables()?, [0; 32]);
        let is_narrow = narrow.paging == Paging::X86
            || memory.read(narrow.root, &mut top).is_ok() && narrow::is_pae_root(&top);
        if is_narrow { Some(narrow) } else { vcpu.page_tables() }
    };
    let in_use = Vec::from_iter(vcpus.iter().filter_map(in_use));
    let below = in_use.clone().into_iter().filter(|tables| tables.root.0 & PAGE_SIZE != 0);
    in_use
        .into_iter()
        .chain(below.map(|tables| PageTables { root: tables.root - PAGE_SIZE, ..tables }))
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
