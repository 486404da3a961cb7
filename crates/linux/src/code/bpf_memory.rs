//! Where BPF's compiled programs and trampolines lie.

use std::ops::Range;

use exoscope_memory::{Architecture, PAGE_SIZE, VirtAddr};
use exoscope_types::Integer;

use crate::kernel::Layout;
use crate::x86::INT3;
use crate::{Kernel, Look, Missing, Walk};

/// Hosts that run many containers have some 10,000.
pub(crate) const MAX_PROGRAMS: usize = 1 << 18;
const MAX_PACKS: usize = 512;
const PACK_SIZE_PER_NODE: u64 = 2 << 20;
/// The limit of a program's instructions keeps its code below this.
const MAX_PROGRAM_PAGES: u64 = 4096;
const MAX_STRUCT_OPS_PAGES: u64 = 64;

struct SymbolLayout {
    head: VirtAddr,
    link: u64,
    start: Integer,
    end: Integer,
    name: u64,
}

impl Layout for SymbolLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        Ok(Self {
            head: kernel.symbols.require("bpf_kallsyms")?,
            link: kernel.offset("bpf_ksym.lnode")?,
            start: kernel.integer("bpf_ksym.start")?,
            end: kernel.integer("bpf_ksym.end")?,
            name: kernel.offset("bpf_ksym.name")?,
        })
    }
}

/// From Linux 5.18, programs share large allocations.
struct PackLayout {
    head: VirtAddr,
    link: u64,
    start: Integer,
    bitmap: u64,
    nodes: Option<VirtAddr>,
}

impl Layout for PackLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        Ok(Self {
            head: kernel.symbols.require("pack_list")?,
            link: kernel.offset("bpf_prog_pack.list")?,
            start: kernel.integer("bpf_prog_pack.ptr")?,
            bitmap: kernel.offset("bpf_prog_pack.bitmap")?,
            nodes: kernel.symbols.address("node_states"),
        })
    }
}

struct StructOpsLayout {
    maps: VirtAddr,
    map_type: Integer,
    wanted: u64,
    /// Each pointer to a page of trampolines, from the start of the `bpf_map`.
    pages: Vec<u64>,
}

impl Layout for StructOpsLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let maps = kernel.symbols.require("map_idr")?;
        let map = kernel.offset("bpf_struct_ops_map.map")?;
        // Linux 6.9 allowed more than one page.
        let (first, count) = match kernel.member("bpf_struct_ops_map.image_pages") {
            Ok(pages) => (pages.offset(), pages.array()?.len.min(MAX_STRUCT_OPS_PAGES)),
            Err(_) => (kernel.offset("bpf_struct_ops_map.image")?, 1),
        };
        Ok(Self {
            maps,
            map_type: kernel.integer("bpf_map.map_type")?,
            wanted: kernel.types().enumerator("bpf_map_type", "BPF_MAP_TYPE_STRUCT_OPS")?,
            pages: (0..count)
                .map(|index| (first + kernel.word() * index).wrapping_sub(map))
                .collect(),
        })
    }
}

impl Look<'_> {
    /// The code that BPF has named, with the address of each name.
    pub(super) fn bpf_symbols(&self) -> Result<Walk<(Range<VirtAddr>, VirtAddr)>, Missing> {
        let layout = self.kernel.layout::<SymbolLayout>()?;
        Ok(Walk::gather(|all| {
            self.each_listed(layout.head, layout.link, MAX_PROGRAMS, |symbol| {
                let start = self.pointer(symbol, layout.start)?;
                let len =
                    (self.pointer(symbol, layout.end)? - start).min(MAX_PROGRAM_PAGES * PAGE_SIZE);
                all.push((start..start + len, symbol + layout.name));
                Ok(())
            })
        }))
    }

    /// The pages of BPF's shared allocations, each with whether any of it is in use. Classic
    /// programs, such as seccomp's filters, have no other record.
    pub fn bpf_pack_pages(&self) -> Result<Walk<(VirtAddr, bool)>, Missing> {
        let layout = self.kernel.layout::<PackLayout>()?;
        Ok(Walk::gather(|pages| {
            // The first mask is that of the nodes which are possible.
            let nodes = layout.nodes.map_or(Ok(1), |mask| self.space.word::<u64>(mask))?;
            let size = PACK_SIZE_PER_NODE * u64::from(nodes.count_ones().max(1));
            // A bit stands for 64 bytes, and so a word for a page.
            let mut bitmap = vec![[0; 8]; (size / PAGE_SIZE) as usize];
            let limit = MAX_PACKS / (size / PACK_SIZE_PER_NODE) as usize;
            self.each_listed(layout.head, layout.link, limit, |pack| {
                let start = self.pointer(pack, layout.start)?;
                self.space.read(pack + layout.bitmap, bitmap.as_flattened_mut())?;
                pages.extend(
                    (0..)
                        .zip(&bitmap)
                        .map(|(page, &word)| (start + page * PAGE_SIZE, word != [0; 8])),
                );
                Ok(())
            })
        }))
    }

    /// The pages through which the kernel calls tables of operations that are written in BPF.
    pub fn bpf_struct_ops_pages(&self) -> Result<Walk<VirtAddr>, Missing> {
        let layout = self.kernel.layout::<StructOpsLayout>()?;
        Ok(Walk::gather(|pages| {
            self.each_numbered(layout.maps, MAX_PROGRAMS, |map| {
                if self.integer(map, layout.map_type)? == layout.wanted {
                    for &offset in &layout.pages {
                        pages.push(self.follow(map + offset)?);
                    }
                }
                Ok(())
            })
        }))
    }

    /// How many bytes a compiled program takes, if one that has pages to itself starts here.
    ///
    /// Before programs shared pages, a classic one was recorded only by its user. So it is known by
    /// its shape: its count of pages, traps, the compiler's prologue, and traps at the end.
    pub fn lone_bpf_program(&self, page: VirtAddr) -> Option<u64> {
        const PROLOGUE: &[u8] = &[0x55, 0x48, 0x89, 0xe5];
        /// Room for the no-ops that come before it.
        const LEAD: usize = 16;
        if self.kernel.architecture() != Architecture::X86_64 {
            return self.lone_program_elsewhere(page);
        }
        self.kernel.member("bpf_binary_header.pages").ok()?;
        let mut bytes = [0; PAGE_SIZE as usize];
        self.space.read(page, &mut bytes).ok()?;
        let (header, rest) = bytes.split_first_chunk::<8>()?;
        let pages = u64::from(u32::from_le_bytes(*header.first_chunk()?));
        let start = page + 8 + rest.iter().take_while(|&&byte| byte == INT3).count() as u64;
        let mut code = [0; LEAD];
        self.space.read(start, &mut code).ok()?;
        ((1..=MAX_PROGRAM_PAGES).contains(&pages)
            && header[4..] == [INT3; 4]
            && memchr::memmem::find(&code, PROLOGUE).is_some()
            && self.space.word(page + pages * PAGE_SIZE - 1) == Ok(INT3))
        .then_some(pages * PAGE_SIZE)
    }

    /// On other processors programs had pages to themselves for longer, and later under a count of bytes.
    fn lone_program_elsewhere(&self, page: VirtAddr) -> Option<u64> {
        /// What arm64 fills such pages with: `brk #0x100`.
        const BREAK: u32 = 0xd420_2000;
        let filler = if self.kernel.word() == 8 { BREAK } else { u32::from_le_bytes([INT3; 4]) };
        let unit = if self.kernel.member("bpf_binary_header.pages").is_ok() {
            self.kernel.page_size()
        } else {
            1
        };
        let size = u64::from(self.space.word::<u32>(page).ok()?) * unit;
        let is_whole = size.is_multiple_of(self.kernel.page_size())
            && (1..=MAX_PROGRAM_PAGES * PAGE_SIZE).contains(&size);
        (is_whole
            && [4, size - 4].iter().all(|&offset| self.space.word(page + offset) == Ok(filler)))
        .then_some(size)
    }
}
