//! The kernel's code: where it lies, whose it is, and the ways in which the kernel rewrites it.

mod bpf_memory;
mod call_depth;
mod changes;
mod ftrace;
mod kprobes;
mod owners;
mod places;
mod sites;

use std::ops::Range;

use exoscope_memory::{CHUNK_SIZE, PAGE_SIZE, VirtAddr};

pub(crate) use self::call_depth::PADDING;
pub use self::ftrace::{FtraceOps, FtraceState};
pub use self::kprobes::Kprobe;
pub use self::owners::{CodeMap, MappedModule, Owner};
pub(crate) use self::sites::listed_sites;
pub use self::sites::{Site, SiteKind};
use crate::kernel::Layout;
use crate::locate::IMAGE;
use crate::{Kernel, Missing, RegionKind};

/// `MODULES_END`, but for a kernel that is built to debug its fixed mappings.
const MODULES_END: VirtAddr = VirtAddr(0xffff_ffff_ff00_0000);
/// Distributions' kernels have some 20 MiB of code, and less of read-only data.
const MAX_SECTION: u64 = 256 << 20;

/// The parts of the kernel's own image.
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
    /// Where modules, BPF programs and trampolines are put.
    pub module_area: Range<VirtAddr>,
}

impl Layout for Image {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let between = |first, last, limit| {
            let range = kernel.symbols.require(first)?..kernel.symbols.require(last)?;
            let is_sound = IMAGE.contains(&range.start) && range.end - range.start <= limit;
            if is_sound { Ok(range) } else { Err(Missing::SoundSymbol(last)) }
        };
        let whole = between("_stext", "_end", IMAGE.end - IMAGE.start)?;
        Ok(Self {
            text: between("_stext", "_etext", MAX_SECTION)?,
            rodata: between("__start_rodata", "__end_rodata", MAX_SECTION)?,
            written_at_boot: between("__start_ro_after_init", "__end_ro_after_init", MAX_SECTION)?,
            module_area: VirtAddr(whole.end.0.min(MODULES_END.0).next_multiple_of(CHUNK_SIZE))
                ..MODULES_END,
            whole,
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
