//! Finds a kernel of arm64's. No source gives the register that names its tables.
//!
//! One sample in each MiB of RAM finds the kernel's code, and its tables follow in the same image.

use std::ops::Range;

use exoscope_memory::{
    Mapping, PAGE_SIZE, PageTables, Paging, PhysAddr, PhysicalMemory, ReadPlan, View,
};

use super::image::{Candidate, translate};

/// Each size of page and of address that Linux offers. Of two that may fit, the right one comes first.
pub(super) const FORMATS: [Paging; 9] = [
    Paging::arm64(12, 48),
    Paging::arm64(12, 39),
    Paging::arm64(12, 52),
    Paging::arm64(16, 42),
    Paging::arm64(16, 48),
    Paging::arm64(16, 52),
    Paging::arm64(14, 47),
    Paging::arm64(14, 48),
    Paging::arm64(14, 52),
];
/// The smallest kernels have 3 MiB of code.
const STRIDE: u64 = 1 << 20;
const MAX_IMAGE: u64 = 96 << 20;
const WINDOW: usize = 64 << 10;
/// `mrs` from SP_EL0 into any register, by which only the kernel finds the current task.
const READS_CURRENT: u32 = 0xd538_4100;
/// The top bytes of the commonest instructions: loads, stores, moves, sums, branches and hints.
const COMMON: [u8; 20] = [
    0xf9, 0xb9, 0xa9, 0xa8, 0x39, 0xaa, 0x2a, 0x52, 0xd2, 0x91, 0xd1, 0x94, 0x97, 0x14, 0x17, 0x54,
    0xd5, 0xd6, 0xb4, 0x34,
];
/// The kernel's top table leads to the map of RAM, the image, and a few more areas.
const MAX_ROOT_ENTRIES: usize = 64;
/// Past this many tables after one piece of code, a program has made them.
const MAX_TRIES: usize = 4096;
/// Before Linux 5.4 the map of all RAM lay above the image, with a table for each 2 MiB.
const MAX_LEAVES: usize = 1 << 17;

pub(super) fn candidates(memory: &dyn PhysicalMemory) -> Vec<Candidate> {
    let mut window = vec![0; WINDOW];
    let ranges = memory.ranges().into_iter().flat_map(|range| memory.populated(range));
    let samples = ranges.flat_map(|range| {
        (range.start.0.next_multiple_of(STRIDE)..range.end.0).step_by(STRIDE as usize)
    });
    let (mut found, mut code, mut searched_to) = (Vec::new(), Vec::new(), PhysAddr(0));
    code.extend(samples.map(PhysAddr).filter(|&at| is_kernel_code(memory, at, &mut window)));
    // Copies of a kernel's file are such code too. No page is searched twice, however many there are.
    for (index, &at) in code.iter().enumerate() {
        if at >= searched_to || found.last().is_none_or(|last: &Candidate| last.tables.root < at) {
            let range = at.max(searched_to)..at + MAX_IMAGE;
            let root = first_root(memory, range.clone(), &code[index..], &mut window);
            searched_to = root.as_ref().map_or(range.end, |root| root.tables.root + WINDOW as u64);
            found.extend(root);
        }
    }
    found
}

fn words(bytes: &[u8]) -> impl Iterator<Item = u32> {
    bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word))
}

fn is_kernel_code(memory: &dyn PhysicalMemory, at: PhysAddr, window: &mut [u8]) -> bool {
    let sample = &mut window[..256];
    memory.read(at, sample).is_ok()
        && words(sample).filter(|word| COMMON.contains(&((word >> 24) as u8))).count() >= 32
        && memory.read(at, window).is_ok()
        && words(window).filter(|word| word & !31 == READS_CURRENT).count() >= 2
}

fn first_root(
    memory: &dyn PhysicalMemory,
    range: Range<PhysAddr>,
    code: &[PhysAddr],
    window: &mut [u8],
) -> Option<Candidate> {
    let mut tries = 0..MAX_TRIES;
    for start in (range.start.0..range.end.0).step_by(WINDOW) {
        let is_whole = memory.read(PhysAddr(start), window).is_ok();
        for (at, page) in
            (start..).step_by(PAGE_SIZE as usize).zip(window.chunks_mut(PAGE_SIZE as usize))
        {
            if !(is_whole || memory.read(PhysAddr(at), page).is_ok()) || !leads_to_tables(page) {
                continue;
            }
            tries.next()?;
            let code = &code[..code.partition_point(|code| code.0 < at)];
            let as_root = |paging: Paging| PageTables {
                root: PhysAddr(at - at % paging.page_size()),
                paging,
            };
            // Read with larger pages than its own, a tree leads through megabytes of chance.
            let offsets = words(page).step_by(2).fold(0, |all, low| all | u64::from(low) & !0xfff);
            let mut formats =
                FORMATS.into_iter().filter(|paging| offsets % paging.page_size() == 0);
            if let Some(found) =
                formats.find_map(|paging| with_image(memory, as_root(paging), code))
            {
                return Some(found);
            }
        }
    }
    None
}

fn leads_to_tables(page: &[u8]) -> bool {
    let mut entries = page
        .as_chunks()
        .0
        .iter()
        .map(|&bytes| u64::from_le_bytes(bytes))
        .filter(|&entry| entry != 0);
    // An entry for a table has no attributes but the access flag.
    entries.clone().all(|entry| entry & 0xbff == 3)
        && (1..=MAX_ROOT_ENTRIES).contains(&entries.by_ref().count())
}

/// The tables, if they let the kernel run some of this code and map themselves in one piece with it.
fn with_image(
    memory: &dyn PhysicalMemory,
    tables: PageTables,
    code: &[PhysAddr],
) -> Option<Candidate> {
    let mut plan = ReadPlan::default();
    let view = View::new(memory, &mut plan);
    let survey = tables.survey(&view);
    let (mut executable, mut leaves) =
        (survey.large, survey.leaves.into_iter().rev().take(MAX_LEAVES));
    loop {
        let holds_code = |found: &Mapping| {
            let next = code.get(code.partition_point(|&code| code < found.physical));
            next.is_some_and(|&code| code - found.physical < found.len)
        };
        if let Some(found) = executable.drain(..).find(holds_code) {
            let is_one_piece =
                translate(memory, tables, found.start + (tables.root - found.physical))
                    == Ok(tables.root);
            // Read in the wrong format, any entry may pass for a block that holds both.
            return (is_one_piece && found.physical + found.len <= tables.root)
                .then(|| Candidate::around(tables, found.start));
        }
        leaves.next()?.add_executable(&view, &mut executable);
    }
}
