//! The formats of page tables, as in volume 3 of Intel's manual and chapter D8 of Arm's.
//!
//! Every entry is turned into the x86-64 entry that means the same, so that one walk serves all.

use std::fmt;

use crate::{PhysAddr, ReadError, VirtAddr};

pub(super) const PRESENT: u64 = 1 << 0;
pub(super) const WRITABLE: u64 = 1 << 1;
pub(super) const USER: u64 = 1 << 2;
pub(super) const ACCESSED: u64 = 1 << 5;
pub(super) const DIRTY: u64 = 1 << 6;
pub(super) const LARGE: u64 = 1 << 7;
pub(super) const PROTECTION_KEY: u64 = 0xf << 59;
pub(super) const NO_EXECUTE: u64 = 1 << 63;
pub(super) const FRAME: u64 = 0x000f_ffff_ffff_f000;

const ARM_TABLE_OR_PAGE: u64 = 1 << 1;
const ARM_USER: u64 = 1 << 6;
const ARM_READ_ONLY: u64 = 1 << 7;
/// With this bit, the processor itself lifts the last at the first write.
const ARM_DIRTY_ON_WRITE: u64 = 1 << 51;
const ARM_KERNEL_NO_EXECUTE: u64 = 1 << 53;
const ARM_TABLE_NO_EXECUTE: u64 = 1 << 59;
/// Frames above 256 TiB keep their top bits elsewhere, and no guest has any.
const ARM_FRAME: u64 = 0x0000_ffff_ffff_f000;

/// A family of processors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Architecture {
    /// 64-bit x86.
    X86_64,
    /// 32-bit x86.
    X86,
    /// 64-bit Arm.
    Arm64,
}

impl Architecture {
    /// The size of a pointer in bytes.
    #[inline(always)]
    pub fn pointer_size(self) -> u64 {
        if self == Self::X86 { 4 } else { 8 }
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::X86_64 => "x86-64",
            Self::X86 => "x86",
            Self::Arm64 => "arm64",
        })
    }
}

/// The format of a tree of page tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Paging {
    architecture: Architecture,
    levels: u8,
    page_bits: u8,
    index_bits: u8,
    address_bits: u8,
    /// On arm64, each half of the address space has a tree of its own.
    is_upper_half: bool,
}

impl Paging {
    /// 32-bit x86 with two levels, whose pages are all executable.
    pub const X86: Self = Self::new(Architecture::X86, 12, 10, 32);
    /// 32-bit x86 with three levels of 64-bit entries.
    pub const X86_PAE: Self = Self::new(Architecture::X86, 12, 9, 32);

    /// x86-64 with four levels or five.
    #[inline(always)]
    pub const fn x86_64(has_five_levels: bool) -> Self {
        Self::new(Architecture::X86_64, 12, 9, if has_five_levels { 57 } else { 48 })
    }

    /// The kernel's half on arm64. A page has 12, 14 or 16 bits, and an address from 36 to 52.
    pub const fn arm64(page_bits: u8, address_bits: u8) -> Self {
        let paging = Self::new(Architecture::Arm64, page_bits, page_bits - 3, address_bits);
        Self { is_upper_half: true, ..paging }
    }

    #[inline(always)]
    const fn new(
        architecture: Architecture,
        page_bits: u8,
        index_bits: u8,
        address_bits: u8,
    ) -> Self {
        let levels = (address_bits - page_bits).div_ceil(index_bits);
        Self { architecture, levels, page_bits, index_bits, address_bits, is_upper_half: false }
    }

    /// Whose format it is.
    #[inline(always)]
    pub fn architecture(self) -> Architecture {
        self.architecture
    }

    /// How deep the tree is.
    #[inline(always)]
    pub fn levels(self) -> u32 {
        self.levels.into()
    }

    /// The size of its smallest page.
    #[inline(always)]
    pub fn page_size(self) -> u64 {
        1 << self.page_bits
    }

    /// The top table that a value of CR3 or TTBR0 names. Its other bits may hold a PCID or an ASID.
    pub fn root_in(self, register: u64) -> PhysAddr {
        PhysAddr(match self.architecture {
            _ if self == Self::X86_PAE => register & 0xffff_ffe0,
            Architecture::Arm64 => register & 0xffff_ffff_ffc0,
            _ => register & FRAME,
        })
    }

    pub(super) fn of_processes(self) -> Self {
        Self { is_upper_half: false, ..self }
    }

    #[inline(always)]
    pub(super) fn entry_size(self) -> u64 {
        1 << (self.page_bits - self.index_bits)
    }

    /// How many bytes one entry maps. The last level is number 1.
    #[inline(always)]
    pub(super) fn span(self, level: u32) -> u64 {
        1 << self.shift(level)
    }

    /// How many entries a table has.
    #[inline(always)]
    pub(super) fn slots(self, level: u32) -> u64 {
        1 << (u32::from(self.address_bits) - self.shift(level)).min(self.index_bits.into())
    }

    #[inline(always)]
    pub(super) fn slot(self, at: VirtAddr, level: u32) -> u64 {
        at.0 >> self.shift(level) & (self.slots(level) - 1)
    }

    #[inline(always)]
    fn shift(self, level: u32) -> u32 {
        u32::from(self.page_bits) + u32::from(self.index_bits) * (level - 1)
    }

    /// The address of the top table's first slot, as the kernel's half counts it.
    pub(super) fn kernel_base(self) -> VirtAddr {
        VirtAddr(if self.architecture == Architecture::X86 { 0 } else { !0 << self.address_bits })
    }

    #[inline(always)]
    pub(super) fn ensure_covers(self, at: VirtAddr) -> Result<(), ReadError> {
        let above = at.0 as i64 >> self.address_bits;
        let is_covered = match self.architecture {
            Architecture::X86_64 => above == -((at.0 >> (self.address_bits - 1) & 1) as i64),
            _ => above == -i64::from(self.is_upper_half),
        };
        if is_covered { Ok(()) } else { Err(ReadError::Unmapped(at)) }
    }

    /// The x86-64 entry that means the same as a stored one.
    #[inline(always)]
    pub(super) fn normalise(self, stored: u64, level: u32) -> u64 {
        match self.architecture {
            Architecture::X86 if level == 3 => stored & (FRAME | PRESENT) | WRITABLE | USER,
            Architecture::X86 | Architecture::X86_64 => stored,
            Architecture::Arm64 => self.normalise_arm(stored, level),
        }
    }

    fn normalise_arm(self, stored: u64, level: u32) -> u64 {
        let has = |bit: u64| stored & bit != 0;
        let bit = |is_set: bool, bit: u64| if is_set { bit } else { 0 };
        let present = stored & ARM_FRAME & !(self.page_size() - 1) | PRESENT;
        if !has(PRESENT) || level == 1 && !has(ARM_TABLE_OR_PAGE) {
            0
        } else if level > 1 && has(ARM_TABLE_OR_PAGE) {
            present | WRITABLE | USER | bit(has(ARM_TABLE_NO_EXECUTE), NO_EXECUTE)
        } else {
            present
                | bit(level > 1, LARGE)
                | bit(!has(ARM_READ_ONLY) || has(ARM_DIRTY_ON_WRITE), WRITABLE)
                | bit(has(ARM_USER), USER)
                | bit(has(ARM_KERNEL_NO_EXECUTE), NO_EXECUTE)
        }
    }
}
