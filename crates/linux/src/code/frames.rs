//! Where RAM shows in the kernel's addresses, and which frame a `struct page` stands for.

use exoscope_memory::{Architecture, PhysAddr, ReadError, VirtAddr};

use crate::kernel::Layout;
use crate::{Kernel, Look, Missing, Unreadable};

/// The bases of the map of all RAM and of its `struct page`s, in an x86-64 kernel that cannot move them.
const FIXED_DIRECT_MAP: u64 = 0xffff_8880_0000_0000;
const OLD_DIRECT_MAP: u64 = 0xffff_8800_0000_0000;
const FIXED_PAGE_ARRAY: u64 = 0xffff_ea00_0000_0000;
/// The low bits of a section's pointer are flags.
const SECTION_FLAGS: u64 = 63;
/// RAM starts within this many sections' tables.
const MAX_ROOTS: u64 = 64;

enum Base {
    Fixed(u64),
    In(VirtAddr),
    /// This symbol points into the map.
    Behind(VirtAddr),
    /// Each section of RAM has the array's address: where their table is, and how far they lie apart.
    InSections(VirtAddr, u64),
}

struct DirectMap(Base);

impl Layout for DirectMap {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        Ok(Self(match (kernel.architecture(), kernel.symbols.address("page_offset_base")) {
            (Architecture::X86_64, Some(base)) => Base::In(base),
            (Architecture::X86_64, None) => Base::Fixed(if kernel.is_before((4, 20)) {
                OLD_DIRECT_MAP
            } else {
                FIXED_DIRECT_MAP
            }),
            (Architecture::X86, _) => {
                Base::Fixed(kernel.top_table.0.wrapping_sub(kernel.page_tables.root.0))
            }
            _ => Base::Behind(kernel.symbols.require("kthreadd_task")?),
        }))
    }
}

pub(crate) struct PageArray {
    base: Base,
    stride: u64,
}

impl Layout for PageArray {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let symbols = &kernel.symbols;
        let base = match kernel.architecture() {
            Architecture::X86_64 => {
                let mechanism = Missing::Mechanism("one array of pages (CONFIG_SPARSEMEM_VMEMMAP)");
                symbols.address("vmemmap_populate").ok_or(mechanism)?;
                symbols.address("vmemmap_base").map_or(Base::Fixed(FIXED_PAGE_ARRAY), Base::In)
            }
            Architecture::X86 => Base::In(symbols.require("mem_map")?),
            _ => Base::InSections(
                symbols.require("mem_section")?,
                kernel.structure("mem_section")?.size().max(8),
            ),
        };
        Ok(Self { base, stride: kernel.structure("page")?.size().max(1) })
    }
}

impl PageArray {
    /// Where the page of a `struct page` starts, by the kernel's own numbers.
    pub fn frame(&self, look: &Look<'_>, page: VirtAddr) -> Result<u64, ReadError> {
        Ok(((page - self.base.read(look)?) / self.stride).wrapping_mul(look.kernel.page_size()))
    }
}

impl Base {
    fn read(&self, look: &Look<'_>) -> Result<VirtAddr, ReadError> {
        match *self {
            Self::Fixed(base) => Ok(VirtAddr(base)),
            Self::In(symbol) => look.follow(symbol),
            Self::Behind(symbol) => {
                let inside = look.follow(symbol)?;
                Ok(inside - look.space.translate(inside)?.0)
            }
            Self::InSections(symbol, stride) => {
                let roots = look
                    .pointers(look.follow(symbol)?, MAX_ROOTS)?
                    .into_iter()
                    .filter(|root| !root.is_null());
                let sections = roots.flat_map(|root| {
                    (0..look.kernel.page_size() / stride).map(move |index| root + index * stride)
                });
                let mut arrays = sections
                    .filter_map(|section| look.long(section).ok())
                    .map(|array| VirtAddr(array & !SECTION_FLAGS));
                arrays.find(|array| !array.is_null()).ok_or(ReadError::Unmapped(symbol))
            }
        }
    }
}

impl Look<'_> {
    /// Where the map of all RAM starts.
    pub(super) fn direct_map(&self) -> Result<VirtAddr, Unreadable> {
        Ok(self.kernel.layout::<DirectMap>()?.0.read(self)?)
    }

    /// Reads RAM by the kernel's own numbers, which under Xen are not the source's.
    pub(crate) fn read_frame(&self, at: u64, into: &mut [u8]) -> Result<(), ReadError> {
        match self.kernel.layout::<DirectMap>() {
            Ok(map) if self.kernel.architecture() == Architecture::X86_64 => {
                self.space.read(map.0.read(self)? + at, into)
            }
            _ => self.space.view().read(PhysAddr(at), into),
        }
    }
}
