//! Where the kernel should map its image, and the few other pages that it runs code from.

use std::ops::Range;

use exoscope_memory::x86_64::Mapping;
use exoscope_memory::{CHUNK_SIZE, PAGE_SIZE, PhysAddr, VirtAddr};

use crate::kernel::Layout;
use crate::locate::IMAGE;
use crate::{Kernel, Look, Missing, Unreadable};

/// The bases of the map of all RAM and of its `struct page`s, in a kernel that cannot move them.
const FIXED_DIRECT_MAP: VirtAddr = VirtAddr(0xffff_8880_0000_0000);
const FIXED_PAGE_ARRAY: VirtAddr = VirtAddr(0xffff_ea00_0000_0000);
const REAL_MODE_LIMIT: u64 = 1 << 20;

struct Bases {
    image: VirtAddr,
    direct_map: Option<VirtAddr>,
    is_protecting: Option<VirtAddr>,
    page_flags: Option<VirtAddr>,
}

impl Layout for Bases {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        Ok(Self {
            image: kernel.symbols.require("phys_base")?,
            direct_map: kernel.symbols.address("page_offset_base"),
            is_protecting: kernel.symbols.address("rodata_enabled"),
            page_flags: kernel.symbols.address("__supported_pte_mask"),
        })
    }
}

/// The pointers that lead to code which is neither the kernel's image nor a module's.
struct Fixtures {
    /// `real_mode_header`, and the offsets of the physical bounds of its code.
    real_mode: Option<(VirtAddr, u64, u64)>,
    hypercalls: Option<VirtAddr>,
    kexec_images: Vec<VirtAddr>,
    /// The offset of an image's `struct page`, the size of one, and where their array is recorded.
    kexec_page: Option<(u64, u64, Option<VirtAddr>)>,
}

impl Layout for Fixtures {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let symbol = |name| kernel.symbols.address(name);
        let offset = |path| kernel.offset(path).ok();
        let real_mode = || {
            let (start, end) =
                (offset("real_mode_header.text_start")?, offset("real_mode_header.ro_end")?);
            Some((symbol("real_mode_header")?, start, end))
        };
        let kexec_page = || {
            let size = kernel.structure("page").ok()?.size().max(1);
            Some((offset("kimage.control_code_page")?, size, symbol("vmemmap_base")))
        };
        Ok(Self {
            real_mode: real_mode(),
            hypercalls: symbol("hv_hypercall_pg"),
            kexec_images: ["kexec_image", "kexec_crash_image"]
                .into_iter()
                .filter_map(symbol)
                .collect(),
            kexec_page: kexec_page(),
        })
    }
}

impl Look<'_> {
    /// Where the map of all RAM shows an address of the kernel's image.
    pub fn image_alias(&self, at: VirtAddr) -> Result<VirtAddr, Unreadable> {
        Ok(self.direct_map()? + self.own_frame(at)?)
    }

    /// The physical address that an address of the kernel's image was loaded at.
    pub fn image_frame(&self, at: VirtAddr) -> Result<PhysAddr, Unreadable> {
        if self.kernel.has_foreign_frames() {
            return Ok(self.space.translate(self.image_alias(at)?)?);
        }
        Ok(PhysAddr(self.own_frame(at)?))
    }

    /// Whether the kernel makes its code and constants read-only. `rodata=off` stops that, but its
    /// flag alone is not believed.
    pub fn protects_pages(&self) -> bool {
        let flag = self.kernel.layout::<Bases>().ok().and_then(|bases| bases.is_protecting);
        flag.is_none_or(|flag| self.space.word(flag) != Ok(0_u8))
            || self.kernel.image().is_ok_and(|image| {
                self.mapping(image.text.start).is_some_and(|code| !code.writable)
            })
    }

    /// Whether the kernel can mark a page as not executable.
    pub fn has_no_execute(&self) -> bool {
        let mask = self.kernel.layout::<Bases>().ok().and_then(|bases| bases.page_flags);
        mask.is_none_or(|mask| self.space.word::<u64>(mask).is_ok_and(|mask| mask >> 63 != 0))
            || self.kernel.image().is_ok_and(|image| {
                self.mapping(image.rodata.start).is_some_and(|data| !data.executable)
            })
    }

    /// How an address is mapped, if it is.
    pub fn mapping(&self, at: VirtAddr) -> Option<Mapping> {
        let start = at - at.0 % CHUNK_SIZE;
        let mappings = self.kernel.page_tables.mappings(self.space.view(), start..start + 1);
        mappings.into_iter().find(|mapping| at - mapping.start < mapping.len)
    }

    /// The code that starts CPUs, calls Hyper-V, or hands over to another kernel.
    pub(super) fn fixtures(&self) -> Vec<Range<VirtAddr>> {
        let (Ok(layout), Ok(ram)) = (self.kernel.layout::<Fixtures>(), self.direct_map()) else {
            return Vec::new();
        };
        let follow = |at| self.follow(at).ok().filter(|to| !to.is_null());
        let real_mode = layout.real_mode.and_then(|(header, start, end)| {
            let header = follow(header)?;
            let bound = |offset| self.space.word::<u32>(header + offset).ok().map(u64::from);
            Some(ram + bound(start)?..ram + bound(end)?.min(REAL_MODE_LIMIT))
        });
        let kexec = layout.kexec_images.iter().filter_map(|&image| {
            let (offset, size, array) = layout.kexec_page?;
            let array = array.map_or(Some(FIXED_PAGE_ARRAY), follow)?;
            Some(ram + ((follow(follow(image)? + offset)? - array) / size).wrapping_mul(PAGE_SIZE))
        });
        let pages = kexec.chain(layout.hypercalls.and_then(follow));
        pages.map(|page| page..page + PAGE_SIZE).chain(real_mode).collect()
    }

    fn own_frame(&self, at: VirtAddr) -> Result<u64, Unreadable> {
        Ok(self
            .space
            .word::<u64>(self.kernel.layout::<Bases>()?.image)?
            .wrapping_add(at - IMAGE.start))
    }

    fn direct_map(&self) -> Result<VirtAddr, Unreadable> {
        let base = self.kernel.layout::<Bases>()?.direct_map;
        Ok(base.map_or(Ok(FIXED_DIRECT_MAP), |base| self.follow(base))?)
    }
}
