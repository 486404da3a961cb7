//! The kernel's code: where it lies, whose it is, and the ways in which the kernel rewrites it.

mod bpf_memory;
mod call_depth;
mod changes;
mod frames;
mod ftrace;
mod kprobes;
mod owners;
mod places;
mod sites;

use std::ops::Range;

use exoscope_memory::{PAGE_SIZE, VirtAddr};

pub(crate) use self::call_depth::PADDING;
pub(crate) use self::frames::PageArray;
pub use self::ftrace::{FtraceOps, FtraceState};
pub use self::kprobes::Kprobe;
pub use self::owners::{CodeMap, MappedModule, Owner};
pub(crate) use self::sites::listed_sites;
pub use self::sites::{Site, SiteKind};
use crate::kernel::Layout;
use crate::{Kernel, Missing, RegionKind};

/// Distributions' kernels have some 20 MiB of code, and less of read-only data.
const MAX_SECTION: u64 = 256 << 20;
const MAX_IMAGE: u64 = 1 << 30;

/// The parts of the kernel's own image. Of one that does not name its data, only the code is known.
#[derive(Clone, Debug)]
pub struct Image {
    /// All of it, with what was freed after boot.
    pub whole: Range<VirtAddr>,
    /// Its code.
    pub text: Range<VirtAddr>,
    /// Its read-only data.
    pub rodata: Range<VirtAddr>,
    /// The part of that which was written while it booted.
    pub written_at_boot: Range<VirtAddr>,
}

impl Layout for Image {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let between = |first, last, limit| {
            let range = kernel.symbols.require(first)?..kernel.symbols.require(last)?;
            let is_sound = kernel.area.contains(&range.start) && range.end - range.start <= limit;
            if is_sound { Ok(range) } else { Err(Missing::SoundSymbol(last)) }
        };
        let text = between("_stext", "_etext", MAX_SECTION)?;
        let nothing = text.end..text.end;
        if !kernel.symbols.is_complete() {
            let whole = between("_stext", "_einittext", MAX_IMAGE)?;
            return Ok(Self { whole, text, rodata: nothing.clone(), written_at_boot: nothing });
        }
        let written_at_boot =
            match between("__start_ro_after_init", "__end_ro_after_init", MAX_SECTION) {
                // Linux 4.6 brought it, and its bounds had other names until 4.11.
                Err(_) if kernel.is_before((4, 11)) => {
                    between("__start_data_ro_after_init", "__end_data_ro_after_init", MAX_SECTION)
                        .unwrap_or(nothing)
                }
                bounds => bounds?,
            };
        Ok(Self {
            whole: between("_stext", "_end", MAX_IMAGE)?,
            text,
            rodata: between("__start_rodata", "__end_rodata", MAX_SECTION)?,
            written_at_boot,
        })
    }
}

impl Image {
    /// What lies at an address in it.
    pub fn region(&self, at: VirtAddr) -> RegionKind {
        match at {
            _ if self.text.contains(&at) => RegionKind::Text,
            _ if self.rodata.contains(&at) => RegionKind::ReadOnly,
            _ => RegionKind::Data,
        }
    }
}

impl Kernel {
    /// The parts of its image.
    pub fn image(&self) -> Result<&Image, Missing> {
        self.layout()
    }
}

/// The whole pages that a range touches.
pub fn whole_pages(range: &Range<VirtAddr>) -> Range<VirtAddr> {
    let end = range.end + (PAGE_SIZE - 1);
    range.start - range.start.page_offset()..end - end.page_offset()
}

/// The number of the register that this code jumps to, if it is a thunk that does nothing else.
pub fn thunk_register(code: &[u8]) -> Option<u8> {
    match *code {
        [0xff, register @ 0xe0..=0xe7, 0xcc, ..] => Some(register & 7),
        [0x41, 0xff, register @ 0xe0..=0xe7, 0xcc, ..] => Some(8 + (register & 7)),
        _ => None,
    }
}
