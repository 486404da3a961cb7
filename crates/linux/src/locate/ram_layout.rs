//! Lets the kernel say which of a source's layouts is its RAM.

use std::ops::Range;

use exoscope_memory::{PhysicalMemory, ReadPlan, Source, VirtAddr};

use super::image;
use crate::{Kernel, Look, Missing};

const E820_RAM: u64 = 1;
/// Sources differ in what they keep of the first MiB.
const FIRST_MIB: u64 = 1 << 20;
const MAX_E820_ENTRIES: u64 = 4096;
const MAX_NODES: u64 = 1024;
/// A running guest may tear a walk under the right layout too.
const WALK_TRIES: usize = 3;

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
        if let Ok(ram) = kernel.look_in(memory, &mut ReadPlan::default(), firmware_ram) {
            fitting.push((index, ram.map(|ram| misfit(memory, &ram))));
        }
    }
    fitting.sort_by_key(|&(_, misfit)| misfit.unwrap_or((u64::MAX, 0)));
    let (mut best, mut best_score) = (fitting.first().copied(), 0);
    for &(index, misfit) in fitting.iter().filter(|_| fitting.len() > 1) {
        let score = || {
            kernel
                .look_in(&*source.layouts[index], &mut ReadPlan::default(), agreement)
                .unwrap_or(0)
        };
        let score = (1..WALK_TRIES)
            .fold(score(), |best, _| if best == usize::MAX { best } else { best.max(score()) });
        if score > best_score {
            (best, best_score) = (Some((index, misfit)), score);
        }
        if score == usize::MAX {
            break;
        }
    }
    if let Some((index, misfit)) = best {
        (kernel.ram_layout, kernel.missing_ram) = (index, misfit.map_or(0, |(missing, _)| missing));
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

/// How much of the guest's RAM a layout lacks, and how far it reaches beyond that RAM.
fn misfit(memory: &dyn PhysicalMemory, ram: &[Range<u64>]) -> (u64, u64) {
    let ranges = memory.ranges();
    let lacks = |wanted: &Range<u64>| {
        let overlaps = ranges.iter().map(|range| {
            range.end.0.min(wanted.end).saturating_sub(range.start.0.max(wanted.start))
        });
        wanted.end.saturating_sub(wanted.start) - overlaps.sum::<u64>()
    };
    let top = ram.iter().map(|range| range.end).max().unwrap_or(0);
    (
        ram.iter().map(lacks).fold(0, u64::saturating_add),
        ranges.last().map_or(0, |last| last.end.0.saturating_sub(top)),
    )
}

fn firmware_ram(look: &Look<'_>) -> Option<Vec<Range<u64>>> {
    let kernel = look.kernel;
    let layout = kernel.structure("e820_table").ok()?;
    let entries = layout.require("entries").ok()?.array().ok()?;
    let first = entries.element(0).ok()?;
    let [start, size, kind] =
        ["addr", "size", "type"].map(|name| first.require(name).ok()?.integer().ok());
    let table = VirtAddr(look.space.word(kernel.symbols.address("e820_table_firmware")?).ok()?);
    let count = look
        .integer(table, layout.integer("nr_entries").ok()?)
        .ok()
        .filter(|&count| count <= MAX_E820_ENTRIES)?;
    let mut ram = Vec::new();
    for index in 0..count {
        let read = |member: Option<_>| look.integer(table + index * entries.stride, member?).ok();
        if read(kind)? == E820_RAM {
            ram.push(read(start)?.max(FIRST_MIB)..read(start)?.saturating_add(read(size)?));
        }
    }
    Some(ram).filter(|ram| !ram.is_empty())
}

/// How many tasks can be reached, or `usize::MAX` if all can and every NUMA node is in its place.
fn agreement(look: &Look<'_>) -> usize {
    let Ok(tasks) = look.tasks() else { return usize::MAX };
    let walk = tasks.list();
    if walk.damage.is_none() && nodes_agree(look) != Some(false) {
        usize::MAX
    } else {
        walk.items.len()
    }
}

/// The kernel keeps each node's description in that node's own memory.
fn nodes_agree(look: &Look<'_>) -> Option<bool> {
    let kernel = look.kernel;
    let id = kernel.structure("pglist_data").ok()?.integer("node_id").ok()?;
    let table = kernel.symbols.address("node_data")?;
    let count: u32 = look.space.word(kernel.symbols.address("nr_node_ids")?).ok()?;
    Some((0..u64::from(count).min(MAX_NODES)).all(|node| match look.space.word(table + 8 * node) {
        Ok(0) => true,
        Ok(data) => look.integer(VirtAddr(data), id) == Ok(node),
        Err(_) => false,
    }))
}
