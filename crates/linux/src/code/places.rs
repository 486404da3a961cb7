//! Where the kernel should map its image, and the few other pages that it runs code from.

use std::ops::Range;

use exoscope_memory::{Architecture, CHUNK_SIZE, Mapping, PAGE_SIZE, Paging, PhysAddr, VirtAddr};

use super::PageArray;
use crate::kernel::Layout;
use crate::locate::IMAGE;
use crate::{Kernel, Look, Missing, Unreadable};

/// `MODULES_END` on x86-64, but for a kernel that is built to debug its fixed mappings.
const MODULES_END: VirtAddr = VirtAddr(0xffff_ffff_ff00_0000);
/// With 32 bits, modules lie among all that `vmalloc` gives, which ends a little above this.
const NARROW_MODULES_END: VirtAddr = VirtAddr(0xff00_0000);
/// On arm64 they lie no further than this from the kernel.
const MODULE_REACH: u64 = 2 << 30;
const BIOS_START: u64 = 0xa_0000;
const REAL_MODE_LIMIT: u64 = 1 << 20;

struct Bases {
    image: Option<VirtAddr>,
    high_memory: Option<VirtAddr>,
    is_protecting: Option<VirtAddr>,
    page_flags: Option<VirtAddr>,
}

impl Layout for Bases {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        Ok(Self {
            image: kernel
                .symbols
                .address("phys_base")
                .filter(|_| kernel.architecture() == Architecture::X86_64),
            high_memory: kernel.symbols.address("high_memory"),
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
    /// The offset of an image's `struct page`.
    kexec_page: Option<u64>,
    /// Code of the image that is mapped once more, for the way in from a process.
    mirrored: Option<Range<VirtAddr>>,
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
        // x86-64 had one from Linux 4.15 to 4.19.
        let mirrored = || match symbol("_entry_trampoline") {
            Some(page) => Some(page..page + PAGE_SIZE),
            None => Some(symbol("__entry_tramp_text_start")?..symbol("__entry_tramp_text_end")?),
        };
        Ok(Self {
            real_mode: real_mode(),
            hypercalls: symbol("hv_hypercall_pg"),
            kexec_images: ["kexec_image", "kexec_crash_image"]
                .into_iter()
                .filter_map(symbol)
                .collect(),
            kexec_page: offset("kimage.control_code_page"),
            mirrored: mirrored(),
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

    /// The same of its modules. Before Linux 4.11 that was an option of its own.
    pub fn protects_modules(&self) -> bool {
        self.protects_pages()
            && (!self.kernel.is_before((4, 11))
                || self.kernel.symbols.address("set_all_modules_text_ro").is_some())
    }

    /// Whether the kernel can mark a page as not executable.
    pub fn has_no_execute(&self) -> bool {
        if self.kernel.page_tables.paging == Paging::X86 {
            return false;
        }
        let mask = self.kernel.layout::<Bases>().ok().and_then(|bases| bases.page_flags);
        mask.is_none_or(|mask| self.space.word::<u64>(mask).is_ok_and(|mask| mask >> 63 != 0))
            || self.kernel.image().is_ok_and(|image| {
                self.mapping(image.rodata.start).is_some_and(|data| !data.executable)
            })
    }

    /// Where modules, BPF programs and trampolines are put, in whole chunks. Only on x86-64 is nothing
    /// else there.
    pub fn module_area(&self) -> Range<VirtAddr> {
        let Ok(image) = self.kernel.image() else { return VirtAddr(0)..VirtAddr(0) };
        let area = match self.kernel.architecture() {
            Architecture::X86_64 => image.whole.end..MODULES_END,
            Architecture::X86 => {
                let low_end = self
                    .kernel
                    .layout::<Bases>()
                    .ok()
                    .and_then(|bases| self.follow(bases.high_memory?).ok());
                low_end.unwrap_or(NARROW_MODULES_END)..NARROW_MODULES_END
            }
            _ => image.whole.end - MODULE_REACH..image.whole.start + MODULE_REACH,
        };
        let last = area.start.min(area.end) + (CHUNK_SIZE - 1);
        last - last.0 % CHUNK_SIZE..area.end
    }

    /// Whether a page is a second mapping that the kernel makes of some code of its own.
    pub fn is_mirrored_code(&self, page: VirtAddr) -> bool {
        let code = self.kernel.layout::<Fixtures>().ok().and_then(|layout| layout.mirrored.clone());
        code.is_some_and(|code| {
            let frames = self.space.translate(page).ok().zip(self.space.translate(code.start).ok());
            frames.is_some_and(|(frame, first)| frame - first < code.end - code.start)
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
            let page = follow(follow(image)? + layout.kexec_page?)?;
            Some(ram + self.kernel.layout::<PageArray>().ok()?.frame(self, page).ok()?)
        });
        // A 32-bit kernel calls the PCI BIOS.
        let firmware = (self.kernel.architecture() == Architecture::X86)
            .then(|| ram + BIOS_START..ram + REAL_MODE_LIMIT);
        let pages = kexec.chain(layout.hypercalls.and_then(follow));
        pages.map(|page| page..page + PAGE_SIZE).chain(real_mode).chain(firmware).collect()
    }

    fn own_frame(&self, at: VirtAddr) -> Result<u64, Unreadable> {
        Ok(match self.kernel.layout::<Bases>()?.image {
            Some(base) => self.long(base)?.wrapping_add(at - IMAGE.start),
            None => self.kernel.page_tables.root.0.wrapping_add(at - self.kernel.top_table),
        })
    }
}
