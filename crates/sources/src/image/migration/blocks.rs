//! Where a stream's blocks lay in the guest. It does not say, so every likely way is offered.

use super::ram::Block;
use crate::ram::{Board, Layout, MIB, Region};

/// The size of the smallest DIMM that Linux takes.
const SMALLEST: u64 = 64 * MIB;
/// With more blocks than this, only the order of their names is tried.
const MAX_SHUFFLED: usize = 4;

/// The blocks that are the guest's RAM and not a device's, in the order of their names.
pub(super) fn main(blocks: &[Block]) -> Vec<&Block> {
    let is_device = |name: &str| {
        name.strip_prefix("/objects/").unwrap_or(name).contains('/')
            || ["vram", "vga", "flash", "bios", ".rom"].iter().any(|word| name.contains(word))
    };
    let mut main = Vec::from_iter(blocks.iter().filter(|block| !is_device(&block.name)));
    let largest = main.iter().map(|block| block.size).max().unwrap_or(0);
    main.retain(|block| block.size >= SMALLEST.min(largest));
    main.sort_by_key(|block| (block.name.contains("dimm"), block.name.len(), &block.name));
    main
}

pub(super) fn layouts(machine: &str, main: &[&Block]) -> Vec<Layout> {
    let named = main.iter().filter(|block| !block.name.contains("dimm")).count().max(1);
    let mut arrangements = vec![(main.to_vec(), named)];
    if main.len() <= MAX_SHUFFLED {
        for order in orders(main) {
            arrangements.extend((1..=main.len()).rev().map(|fixed| (order.clone(), fixed)));
        }
    }
    let mut layouts = Vec::new();
    for (index, (order, fixed)) in arrangements.into_iter().enumerate() {
        let sizes = Vec::from_iter(order.iter().map(|block| block.size));
        let total = sizes[..fixed].iter().sum();
        let mut boards = Board::of_machine(machine, None, total);
        if index == 0 && !machine.starts_with("virt") {
            boards.extend(Board::any(total));
        }
        for board in boards {
            let (regions, _) =
                board.place(&sizes[..fixed], sizes[fixed..].iter().map(|&size| (size, None)));
            let among_pages = |region: Region| Region {
                block: 0,
                offset: order[region.block].offset + region.offset,
                ..region
            };
            let layout = Layout::new(regions.into_iter().map(among_pages).collect());
            if !layouts.contains(&layout) {
                layouts.push(layout);
            }
        }
    }
    layouts
}

fn orders<'b>(blocks: &[&'b Block]) -> Vec<Vec<&'b Block>> {
    if blocks.is_empty() {
        return vec![Vec::new()];
    }
    let starting_with = |first: usize| {
        let rest = [&blocks[..first], &blocks[first + 1..]].concat();
        orders(&rest).into_iter().map(move |rest| [&blocks[first..=first], &rest].concat())
    };
    (0..blocks.len()).flat_map(starting_with).collect()
}
