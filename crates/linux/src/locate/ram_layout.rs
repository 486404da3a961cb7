//! Lets the kernel say which of a source's layouts is its RAM.

use std::ops::Range;

use exoscope_memory::{PAGE_SIZE, PhysicalMemory, ReadError, ReadPlan, Source, VirtAddr};

use super::image;
use crate::{Kernel, Look, Missing, Unreadable};

const E820_RAM: u64 = 1;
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
        if kernel.types().is_err_and(|missing| missing != Missing::Btf)
            && maps_anew(kernel, typed_in, memory)
        {
            kernel.load_types(memory);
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
        let score = || {
            kernel
                .look_in(&*source.layouts[index], &mut ReadPlan::default(), agreement)
                .unwrap_or(0)
        };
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
    if maps_anew(kernel, typed_in, kernel.memory(source)) {
        kernel.load_types(kernel.memory(source));
    }
}

/// Whether the kernel is in `other` too, with an image that is mapped otherwise than in `first`.
fn maps_anew(kernel: &Kernel, first: &dyn PhysicalMemory, other: &dyn PhysicalMemory) -> bool {
    let tables = kernel.page_tables;
    !std::ptr::addr_eq(first, other)
        && image::maps(other, tables, kernel)
        && image::mappings(first, tables) != image::mappings(other, tables)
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
    let (Unreadable::Memory(ReadError::Absent(at))
    | Unreadable::Missing(Missing::ReadableBtf(ReadError::Absent(at)))) = error
    else {
        return None;
    };
    let end = memory.ranges().last()?.end.0;
    // The number of the last frame is in the kernel's image, which the cut may have spared.
    at.0.checked_sub(end).map(|beyond| (beyond + 1).max(end_of_frames(look).saturating_sub(end)))
}

fn end_of_frames(look: &Look<'_>) -> u64 {
    let frames = look.kernel.symbols.address("max_pfn").and_then(|at| look.space.word(at).ok());
    frames.map_or(0, |frames: u64| frames.saturating_mul(PAGE_SIZE))
}

fn firmware_ram(look: &Look<'_>) -> Result<Vec<Range<u64>>, Unreadable> {
    let kernel = look.kernel;
    let table = VirtAddr(look.space.word(kernel.symbols.require("e820_table_firmware")?)?);
    let count = look.integer(table, kernel.integer("e820_table.nr_entries")?)?;
    let entries = kernel.member("e820_table.entries")?.array().map_err(Missing::from)?;
    let first = entries.element(0).map_err(Missing::from)?;
    let mut ram = Vec::new();
    for index in 0..if count <= MAX_E820_ENTRIES { count } else { 0 } {
        let read = |name| -> Result<u64, Unreadable> {
            let member = first.require(name).and_then(|member| member.integer());
            Ok(look.integer(table + index * entries.stride, member.map_err(Missing::from)?)?)
        };
        if read("type")? == E820_RAM {
            ram.push(read("addr")?.max(FIRST_MIB)..read("addr")?.saturating_add(read("size")?));
        }
    }
    Ok(ram)
}

/// How many tasks can be reached, or `usize::MAX` if all can and every NUMA node is in its place.
fn agreement(look: &Look<'_>) -> usize {
    let Ok(tasks) = look.tasks() else { return usize::MAX };
    let walk = tasks.list();
    if walk.damage.is_none() && look.nodes_agree() != Some(false) {
        usize::MAX
    } else {
        walk.items.len()
    }
}
