//! The layout of a guest's RAM with no monitor to ask.
//!
//! The command line gives the blocks and their places. Each block is a mapping of its size, and
//! where that leaves a choice, every choice is offered for the guest's kernel to settle.

use exoscope_memory::PhysAddr;
use procfs::process::{MMPermissions, MMapPath, MemoryMap};

use super::command_line::{CommandLine, Properties};
use crate::OpenError;
use crate::ram::{Board, Layout, MIB, Region};

const DEFAULT_RAM: u64 = 128 * MIB;
/// QEMU allows 128 NUMA nodes and 256 DIMMs.
const MAX_BLOCKS: usize = 384;
/// Every order of five blocks of one size.
const MAX_CHOICES: usize = 120;
/// Linux takes memory that is plugged in by blocks of at least this size.
const PLUGGED_UNIT: u64 = 128 * MIB;
/// How many choices are also tried with such memory.
const PLUGGED_CHOICES: usize = 4;

#[derive(Debug)]
struct Block {
    size: u64,
    file: Option<String>,
    /// For a DIMM, its address if the command line gives one.
    address: Option<u64>,
}

#[derive(Debug)]
struct Ram {
    /// The main blocks, and then the DIMMs.
    blocks: Vec<Block>,
    main_blocks: usize,
    boards: Vec<Board>,
    /// How much more may have been plugged in.
    room: u64,
}

/// The layouts that fit, whose offsets are addresses in QEMU's process.
pub(super) fn layouts(
    command_line: &CommandLine,
    maps: &[MemoryMap],
) -> Result<Vec<Layout>, OpenError> {
    let ram = Ram::of(command_line);
    let choices =
        if ram.blocks.len() <= MAX_BLOCKS { choices(&ram.blocks, maps) } else { Vec::new() };
    if choices.is_empty() {
        return Err(OpenError::unusable(
            "QEMU has no free QMP socket, and no memory that matches its command line",
            "if QEMU is just starting, try again; else give it a socket with `-qmp unix:PATH,server=on,wait=off`",
        ));
    }
    let mut layouts = Vec::new();
    for &board in &ram.boards {
        let (placed, _) = ram.place(board);
        layouts.extend(choices.iter().map(|addresses| {
            let in_process = |region: &Region| Region {
                block: 0,
                offset: addresses[region.block] + region.offset,
                ..*region
            };
            Layout::new(placed.iter().map(in_process).collect())
        }));
    }
    let (_, free) = ram.place(ram.boards[0]);
    let grown = layouts.iter().zip(&choices).take(PLUGGED_CHOICES);
    let grown: Vec<Layout> = grown
        .flat_map(|(layout, taken)| with_plugged(layout, taken, (free, ram.room), maps))
        .collect();
    Ok([layouts, grown].concat())
}

/// A layout with the DIMMs that may have come after the command line: the first few of the other
/// mappings that could be one, in the order of their making, or all but one of those.
fn with_plugged(
    layout: &Layout,
    taken: &[u64],
    (free, room): (u64, u64),
    maps: &[MemoryMap],
) -> Vec<Layout> {
    let size = |map: &MemoryMap| map.address.1 - map.address.0;
    let could_be = |map: &&MemoryMap| {
        size(map) % PLUGGED_UNIT == 0 && size(map) <= room && !taken.contains(&map.address.0)
    };
    let spare = Vec::from_iter(maps.iter().rev().filter(is_ram).filter(could_be).take(MAX_CHOICES));
    let firsts = (1..=spare.len()).map(|count| spare[..count].to_vec());
    let but_one = (1..spare.len()).map(|gap| [&spare[..gap - 1], &spare[gap..]].concat());
    let plug = |dimms: Vec<&MemoryMap>| {
        let mut regions = layout.regions().to_vec();
        let mut next = PhysAddr(free);
        for map in dimms {
            regions.push(Region { start: next, len: size(map), block: 0, offset: map.address.0 });
            next = next + size(map);
        }
        Layout::new(regions)
    };
    firsts.chain(but_one).map(plug).collect()
}

fn is_ram(map: &&MemoryMap) -> bool {
    map.perms.contains(MMPermissions::WRITE) && !map.perms.contains(MMPermissions::EXECUTE)
}

impl Ram {
    fn of(line: &CommandLine) -> Self {
        let machine = line.merged(&["machine", "M"], "type");
        let objects: Vec<Properties> = line.each(&["object"], "qom-type").collect();
        let backend = |id: &str| {
            let object = objects.iter().find(|object| object.get("id") == Some(id))?;
            Some(Block {
                size: object.size("size", 1)?,
                file: object.get("mem-path").map(Into::into),
                address: None,
            })
        };
        let mut blocks: Vec<Block> =
            line.each(&["numa"], "type").filter_map(|node| backend(node.get("memdev")?)).collect();
        if blocks.is_empty() {
            let size = line
                .merged(&["m"], "size")
                .size("size", MIB)
                .unwrap_or(DEFAULT_RAM)
                .next_multiple_of(8192);
            blocks.push(machine.get("memory-backend").and_then(backend).unwrap_or(Block {
                size,
                file: None,
                address: None,
            }));
        }
        let main_blocks = blocks.len();
        let boards = Board::of_machine(
            machine.get("type").unwrap_or("pc"),
            machine.size("max-ram-below-4g", 1),
            blocks.iter().map(|block| block.size).fold(0, u64::saturating_add),
        );
        let dimms = line
            .each(&["device"], "driver")
            .filter(|device| device.get("driver") == Some("pc-dimm"));
        blocks.extend(dimms.filter_map(|dimm| {
            Some(Block { address: dimm.size("addr", 1), ..backend(dimm.get("memdev")?)? })
        }));
        let limit = line.merged(&["m"], "size").size("maxmem", 1).unwrap_or(0);
        let room = blocks.iter().map(|block| block.size).fold(limit, u64::saturating_sub);
        Self { blocks, main_blocks, boards, room }
    }

    /// With the address of the next DIMM.
    fn place(&self, board: Board) -> (Vec<Region>, u64) {
        let (main, dimms) = self.blocks.split_at(self.main_blocks);
        let sizes = Vec::from_iter(main.iter().map(|block| block.size));
        board.place(&sizes, dimms.iter().map(|dimm| (dimm.size, dimm.address)))
    }
}

/// Each way to give every block a mapping of its own, as the mappings' addresses.
fn choices(blocks: &[Block], maps: &[MemoryMap]) -> Vec<Vec<u64>> {
    let candidates = |block: &Block| -> Vec<u64> {
        // Linux maps downwards, so the block that QEMU made first is likely the highest.
        let sized = maps
            .iter()
            .rev()
            .filter(is_ram)
            .filter(|map| map.address.1 - map.address.0 == block.size);
        let is_its_file = |map: &&MemoryMap| matches!((&map.pathname, &block.file), (MMapPath::Path(path), Some(file)) if path.as_os_str() == file.as_str());
        let mut found: Vec<&MemoryMap> = sized.collect();
        if found.iter().any(is_its_file) {
            found.retain(is_its_file);
        }
        found.iter().map(|map| map.address.0).collect()
    };
    let mut choices = vec![Vec::new()];
    for block in blocks {
        let candidates = &candidates(block);
        let extend = |chosen: Vec<u64>| {
            let free: Vec<u64> =
                candidates.iter().copied().filter(|address| !chosen.contains(address)).collect();
            free.into_iter().map(move |address| [&chosen[..], &[address]].concat())
        };
        choices = choices.into_iter().flat_map(extend).take(MAX_CHOICES).collect();
    }
    choices
}

#[cfg(test)]
mod tests {
    use super::*;

    fn placed(arguments: &str) -> Vec<(u64, u64)> {
        let ram = Ram::of(&CommandLine::new(arguments.split(' ').map(Into::into).collect()));
        ram.place(ram.boards[0])
            .0
            .iter()
            .map(|region| (region.start.0 / MIB, region.len / MIB))
            .collect()
    }

    #[test]
    fn the_hole_depends_on_the_machine_and_its_size() {
        assert_eq!(placed("qemu"), [(0, 128)]);
        assert_eq!(placed("qemu -m 3500"), [(0, 3500)]);
        assert_eq!(placed("qemu -m 4G -M pc-i440fx-7.2"), [(0, 3072), (4096, 1024)]);
        assert_eq!(placed("qemu -m 2800 -machine type=q35+pve0"), [(0, 2800)]);
        assert_eq!(placed("qemu -m 3G -machine q35"), [(0, 2048), (4096, 1024)]);
        assert_eq!(placed("qemu -m 1G -M q35 -M max-ram-below-4g=256M"), [(0, 256), (4096, 768)]);
    }

    #[test]
    fn libvirts_json_gives_nodes_and_dimms() {
        let arguments = r#"qemu -machine pc-q35-7.2,usb=off -m size=3145728k,slots=4
            -object {"qom-type":"memory-backend-ram","id":"a","size":1073741824} -numa node,nodeid=0,memdev=a
            -object {"qom-type":"memory-backend-ram","id":"b","size":2147483648} -numa node,nodeid=1,memdev=b
            -object {"qom-type":"memory-backend-ram","id":"c","size":536870912}
            -device {"driver":"pc-dimm","memdev":"c","addr":6442450944}"#;
        assert_eq!(
            placed(&arguments.replace('\n', "")),
            [(0, 1024), (1024, 1024), (4096, 1024), (6144, 512)]
        );
    }
}
