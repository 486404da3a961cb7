//! Lets the kernel say which of a source's layouts is its RAM.

use std::ops::Range;

use exoscope_memory::{Architecture, PhysicalMemory, ReadError, ReadPlan, Source};

use super::image::{self, Candidate};
use crate::{Kernel, Look, Unreadable};

const E820_RAM: u32 = 1;
/// Sources differ in what they keep of the first MiB.
const FIRST_MIB: u64 = 1 << 20;
const MAX_E820_ENTRIES: u64 = 4096;
/// A running guest may tear a walk under the right layout too.
const WALK_TRIES: usize = 3;

/// How many bytes of the guest's RAM a layout lacks, and how far from that RAM's end it ends.
#[derive(Clone, Copy)]
enum Fit {
    Measured {
        missing: u64,
        off_end: u64,
    },
    /// The firmware's map cannot be read in it.
    Guessed {
        missing: u64,
    },
}

/// Takes the layout that best covers the firmware's map and in which the kernel's pointers hold.
pub(super) fn choose(source: &Source, kernel: &mut Kernel) {
    // Some of the tables that map the kernel may lie where its first layout is wrong.
    let mut typed_in = kernel.memory(source);
    for memory in source.layouts.iter().map(Box::as_ref) {
        if kernel.knowledge.btf_fault.is_some() && maps_anew(kernel, typed_in, memory) {
            kernel.relearn(memory);
            typed_in = memory;
        }
    }

    let mut fitting = Vec::new();
    for (index, memory) in source.layouts.iter().map(Box::as_ref).enumerate() {
        let fit = |look: &Look<'_>| match firmware_ram(look) {
            Ok(ram) if ram.is_empty() => Fit::Guessed { missing: 0 },
            Ok(ram) => fit_to_map(memory, &ram, end_of_frames(look)),
            Err(error) => {
                Fit::Guessed { missing: cut_before_map(look, memory, error).unwrap_or(0) }
            }
        };
        if let Ok(fit) = kernel.look_in(memory, &mut ReadPlan::default(), fit) {
            fitting.push((index, fit));
        }
    }
    fitting.sort_by_key(|&(_, fit)| match fit {
        Fit::Measured { missing, off_end } => (missing, off_end),
        Fit::Guessed { .. } => (u64::MAX, 0),
    });
    let (mut best, mut best_score) = (fitting.first().copied(), 0);
    for &(index, fit) in fitting.iter().filter(|_| fitting.len() > 1) {
        let memory = &*source.layouts[index];
        if rests_on_heap(kernel) && !std::ptr::addr_eq(typed_in, memory) {
            kernel.relearn(memory);
            typed_in = memory;
        }
        let score = || kernel.look_in(memory, &mut ReadPlan::default(), agreement).unwrap_or(0);
        let score = (1..WALK_TRIES)
            .fold(score(), |best, _| if best == usize::MAX { best } else { best.max(score()) });
        if score > best_score {
            (best, best_score) = (Some((index, fit)), score);
        }
        if score == usize::MAX {
            break;
        }
    }
    if let Some((index, Fit::Measured { missing, .. } | Fit::Guessed { missing })) = best {
        (kernel.ram_layout, kernel.missing_ram) = (index, missing);
    }
    let memory = kernel.memory(source);
    if maps_anew(kernel, typed_in, memory)
        || rests_on_heap(kernel) && !std::ptr::addr_eq(typed_in, memory)
    {
        kernel.relearn(memory);
    }
}

/// How much of the RAM that a source lacks lies above all that it has. A boot writes to the top of RAM,
/// so no tool leaves much of that out for holding zeros.
pub(super) fn beyond_end(source: &Source, kernel: &Kernel) -> u64 {
    const SPARED: u64 = 16 << 20;
    let memory = kernel.memory(source);
    let end = memory.ranges().last().map_or(0, |last| last.end.0);
    let beyond = |look: &Look<'_>| match firmware_ram(look) {
        Ok(ram) => ram
            .iter()
            .map(|range| range.end.saturating_sub(range.start.max(end)))
            .fold(0, u64::saturating_add),
        Err(_) => kernel.missing_ram,
    };
    kernel
        .look_in(memory, &mut ReadPlan::default(), beyond)
        .ok()
        .filter(|&bytes| bytes > SPARED)
        .unwrap_or(0)
}

/// What is inferred has been checked against structures that may lie anywhere in RAM.
fn rests_on_heap(kernel: &Kernel) -> bool {
    kernel.ensure_described().is_err()
}

/// Whether the kernel is in `other` too, with an image that is mapped otherwise than in `first`.
fn maps_anew(kernel: &Kernel, first: &dyn PhysicalMemory, other: &dyn PhysicalMemory) -> bool {
    let own = Candidate { tables: kernel.page_tables, area: kernel.area.clone() };
    !std::ptr::addr_eq(first, other)
        && image::maps(other, own.tables, kernel)
        && own.mappings(first) != own.mappings(other)
}

fn fit_to_map(memory: &dyn PhysicalMemory, ram: &[Range<u64>], end_of_frames: u64) -> Fit {
    let ranges = memory.ranges();
    let lacks = |wanted: &Range<u64>| {
        let overlaps = ranges.iter().map(|range| {
            range.end.0.min(wanted.end).saturating_sub(range.start.0.max(wanted.start))
        });
        wanted.end.saturating_sub(wanted.start) - overlaps.sum::<u64>()
    };
    // DIMMs are not in the firmware's map.
    let top = ram.iter().map(|range| range.end).fold(end_of_frames, u64::max);
    Fit::Measured {
        missing: ram.iter().map(lacks).fold(0, u64::saturating_add),
        off_end: ranges.last().map_or(0, |last| last.end.0.abs_diff(top)),
    }
}

/// How much a layout lacks at the least, if it ends before the place that the map is read through.
fn cut_before_map(look: &Look<'_>, memory: &dyn PhysicalMemory, error: Unreadable) -> Option<u64> {
    let Unreadable::Memory(ReadError::Absent(at)) = error else { return None };
    let end = memory.ranges().last()?.end.0;
    // The number of the last frame is in the kernel's image, which the cut may have spared.
    at.0.checked_sub(end).map(|beyond| (beyond + 1).max(end_of_frames(look).saturating_sub(end)))
}

fn end_of_frames(look: &Look<'_>) -> u64 {
    let frames = look.kernel.symbols.address("max_pfn").and_then(|at| look.long(at).ok());
    frames.map_or(0, |frames| frames.saturating_mul(look.kernel.page_size()))
}

/// The map is a count and then entries of the boot protocol's, which no release can change.
fn firmware_ram(look: &Look<'_>) -> Result<Vec<Range<u64>>, Unreadable> {
    let symbols = &look.kernel.symbols;
    if look.kernel.architecture() == Architecture::Arm64 {
        // RAM is in one piece there, and its end is all that the kernel's image knows.
        let end = end_of_frames(look);
        return Ok(Vec::from_iter((end > 0).then_some(look.kernel.page_tables.root.0..end)));
    }
    // It was no pointer before Linux 4.9, and had another name before 4.12.
    let mut names = ["e820_table_firmware", "e820_table", "e820_saved"].into_iter();
    let place =
        names.find_map(|name| symbols.address(name)).map_or_else(|| symbols.require("e820"), Ok)?;
    let table =
        Some(look.follow(place)?).filter(|&table| look.kernel.is_high(table)).unwrap_or(place);
    let (count, mut ram) = (u64::from(look.space.word::<u32>(table)?), Vec::new());
    for entry in
        (0..if count <= MAX_E820_ENTRIES { count } else { 0 }).map(|index| table + 4 + 20 * index)
    {
        let (start, size): (u64, u64) = (look.space.word(entry)?, look.space.word(entry + 8)?);
        if look.space.word(entry + 16) == Ok(E820_RAM) {
            ram.push(start.max(FIRST_MIB)..start.saturating_add(size));
        }
    }
    Ok(ram)
}

/// How many tasks can be reached, or `usize::MAX` if all can and every NUMA node is in its place.
fn agreement(look: &Look<'_>) -> usize {
    let Ok(tasks) = look.tasks() else { return 0 };
    let walk = tasks.list();
    if walk.damage.is_none() && look.nodes_agree() != Some(false) {
        usize::MAX
    } else {
        walk.items.len()
    }
}
