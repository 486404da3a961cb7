//! Finds a kernel of 32-bit x86 without registers.
//!
//! Each boot puts a header in the first MiB, which tells other CPUs where to enter the kernel. Its
//! page tables follow in the same image.

use exoscope_memory::{PAGE_SIZE, PageTables, Paging, PhysAddr, PhysicalMemory, VirtAddr};

use super::image::{Candidate, translate};
use super::trampoline::LOW_RAM_END;

/// `PAGE_OFFSET`, for each way to split the addresses that Linux offers.
pub(super) const KERNEL_BASES: [u64; 5] =
    [0xc000_0000, 0x8000_0000, 0x4000_0000, 0xb000_0000, 0x7800_0000];
/// The second word of the header: padding, and the limit of a table of four descriptors.
const GDT_LIMIT: u32 = 31 << 16;
const MAX_IMAGE: u64 = 64 << 20;
const MAX_HEADERS: usize = 4;
/// Each process has tables that map the kernel too, and any one will do.
const MAX_ROOTS: usize = 64;
const STEP: u64 = 256 << 10;

/// Where each `struct trampoline_header` lies, with the physical address of its entry.
pub(super) fn headers(memory: &dyn PhysicalMemory) -> Vec<(PhysAddr, PhysAddr)> {
    let (mut found, mut words) = (Vec::new(), [[0; 4]; PAGE_SIZE as usize / 4]);
    for page in (0..LOW_RAM_END).step_by(PAGE_SIZE as usize).map(PhysAddr) {
        if memory.read(page, words.as_flattened_mut()).is_err() {
            continue;
        }
        for (offset, header) in (0..).step_by(4).zip(words.array_windows()) {
            let [entry, limit, gdt] = header.map(u32::from_le_bytes);
            if limit == GDT_LIMIT
                && entry >= 1 << 20
                && u64::from(gdt.wrapping_sub(entry)) < MAX_IMAGE
            {
                found.push((page + offset, PhysAddr(entry.into())));
            }
        }
    }
    found.truncate(MAX_HEADERS);
    found
}

/// The tables after an entry that map both it and themselves as the kernel's do.
pub(super) fn candidates(memory: &dyn PhysicalMemory, entry: PhysAddr) -> Vec<Candidate> {
    let (mut found, mut window) = (Vec::new(), vec![0; STEP as usize]);
    for start in
        (0..MAX_IMAGE).step_by(STEP as usize).map(|offset| entry - entry.page_offset() + offset)
    {
        let is_whole = memory.read(start, &mut window).is_ok();
        for (root, page) in (start.0..)
            .step_by(PAGE_SIZE as usize)
            .map(PhysAddr)
            .zip(window.chunks_mut(PAGE_SIZE as usize))
        {
            if !is_whole && memory.read(root, page).is_err() {
                continue;
            }
            let Some(tables) = as_root(root, page) else { continue };
            let is_direct = |base: u64, at: PhysAddr| {
                translate(memory, tables, VirtAddr(base) + at.0) == Ok(at)
            };
            if KERNEL_BASES.iter().any(|&base| is_direct(base, entry) && is_direct(base, root)) {
                found.push(Candidate::new(tables));
            }
        }
    }
    found.truncate(MAX_ROOTS);
    found
}

fn as_root(root: PhysAddr, page: &[u8]) -> Option<PageTables> {
    // The last entry leads to the fixed mappings. It is present, writable and accessed.
    let last = u32::from_le_bytes(*page.last_chunk()?);
    let paging = if is_pae_root(page) {
        Paging::X86_PAE
    } else {
        (last & 0xfbb == 0x23).then_some(Paging::X86)?
    };
    Some(PageTables { root, paging })
}

/// The four entries at the top of PAE have no rights, which tells them from any other table's.
pub(super) fn is_pae_root(table: &[u8]) -> bool {
    let entries = table.as_chunks().0.iter().take(4).map(|&bytes| u64::from_le_bytes(bytes));
    // QEMU marks them as accessed.
    let flags = Vec::from_iter(entries.map(|entry| entry & 0xfff0_0000_0000_01df));
    flags.iter().all(|&flags| flags <= 1) && flags.get(3) == Some(&1)
}
