//! A process's address space: `struct mm_struct`, and the memory that it maps.

mod regions;

use std::ops::Range;

use exoscope_memory::{Architecture, PAGE_SIZE, Paging, ReadError, Residence, VirtAddr};
use exoscope_types::Integer;

pub use self::regions::Region;
use self::regions::RegionLayout;
use crate::allowance::Allowance;
use crate::kernel::Layout;
use crate::{Damage, Kernel, Look, Missing};

/// What a page has to give.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    /// Its bytes.
    Present,
    /// Nothing of its own: it is zeros, or what its file has.
    Untouched,
    /// Nothing now: it is in swap or on a disk.
    Away,
}

/// Numbers of which one changes whenever an address space's regions do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outline {
    /// How many pages are executable and not writable.
    pub code_pages: u64,
    /// Its counts of pages, regions and flushes. A change of rights may show only in the last.
    rest: [u64; 3],
}

struct SpaceLayout {
    page_tables: Integer,
    program: Integer,
    users: Integer,
    arguments: [Integer; 2],
    environment: [Integer; 2],
    code_pages: Integer,
    counts: [Integer; 3],
    regions: RegionLayout,
}

impl Layout for SpaceLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let mm = kernel.structure("mm_struct")?;
        Ok(Self {
            page_tables: mm.integer("pgd")?,
            program: mm.integer("exe_file")?,
            users: mm.integer("mm_users")?,
            arguments: [mm.integer("arg_start")?, mm.integer("arg_end")?],
            environment: [mm.integer("env_start")?, mm.integer("env_end")?],
            code_pages: mm.integer("exec_vm")?,
            counts: [
                mm.integer("total_vm")?,
                mm.integer("map_count")?,
                // Only x86 counts flushes, from Linux 4.14.
                mm.integer("context.tlb_gen").or_else(|_| mm.integer("exec_vm"))?,
            ],
            regions: RegionLayout::resolve(kernel)?,
        })
    }
}

/// The address spaces of a kernel, in one look.
pub struct Spaces<'l, 'a> {
    look: &'l Look<'a>,
    layout: &'l SpaceLayout,
    allowance: Allowance,
}

/// One address space.
#[derive(Clone, Copy)]
pub struct Space<'s, 'a> {
    look: &'s Look<'a>,
    layout: &'s SpaceLayout,
    allowance: &'s Allowance,
    mm: VirtAddr,
}

impl<'a> Look<'a> {
    /// Its processes' address spaces, unless the kernel does not describe them.
    pub fn spaces(&self) -> Result<Spaces<'_, 'a>, Missing> {
        Ok(Spaces { look: self, layout: self.kernel.layout()?, allowance: Allowance::default() })
    }
}

impl<'a> Spaces<'_, 'a> {
    /// The address space of a `struct mm_struct`.
    pub fn at(&self, mm: VirtAddr) -> Space<'_, 'a> {
        Space { look: self.look, layout: self.layout, allowance: &self.allowance, mm }
    }
}

impl Space<'_, '_> {
    /// The `struct file` of its program, which a helper of the kernel's lacks until its exec.
    pub fn program(&self) -> Result<Option<VirtAddr>, ReadError> {
        Ok(Some(self.look.pointer(self.mm, self.layout.program)?).filter(|file| !file.is_null()))
    }

    /// Whether more than one task uses it.
    pub fn is_shared(&self) -> Result<bool, ReadError> {
        Ok(self.look.integer(self.mm, self.layout.users)? != 1)
    }

    /// Its outline now.
    pub fn outline(&self) -> Result<Outline, ReadError> {
        let [pages, regions, flushes] =
            self.layout.counts.map(|count| self.look.integer(self.mm, count));
        let code_pages = self.look.integer(self.mm, self.layout.code_pages)?;
        Ok(Outline { code_pages, rest: [pages?, regions?, flushes?] })
    }

    /// Up to `limit` bytes of its arguments, each ended by a NUL, unless some are not in memory.
    pub fn arguments(&self, limit: u64) -> Result<Option<Vec<u8>>, Damage> {
        let (bytes, is_whole) = self.strings(self.layout.arguments, limit)?;
        Ok(is_whole.then_some(bytes))
    }

    /// The same of its environment, with NULs for what is not in memory, and whether all of it is.
    pub fn environment(&self, limit: u64) -> Result<(Vec<u8>, bool), Damage> {
        self.strings(self.layout.environment, limit)
    }

    /// Reads bytes that lie within one page. They are left alone unless that is present.
    pub fn read(&self, at: VirtAddr, into: &mut [u8]) -> Result<Content, Damage> {
        let (look, view) = (self.look, self.look.space.view());
        self.allowance.spend(1 + into.len() / 64)?;
        Ok(match self.residence(at)? {
            // A process may map a device, which is not RAM.
            Residence::At(at) => view.read(at, into).map_or(Content::Away, |()| Content::Present),
            Residence::Vacant(_) => Content::Untouched,
            Residence::Noted(entry, span) => {
                let within = span - 1;
                let frame =
                    out_of_reach(look.kernel, entry).map(|frame| frame & !within | at.0 & within);
                let is_read = frame.is_some_and(|at| look.read_frame(at, into).is_ok());
                if is_read { Content::Present } else { Content::Away }
            }
        })
    }

    /// The first address after this one whose page may have been touched, if this one's has not.
    pub fn after_untouched(&self, at: VirtAddr) -> Result<VirtAddr, ReadError> {
        let span = if let Residence::Vacant(span) = self.residence(at)? { span } else { PAGE_SIZE };
        Ok(at + (span - at.0 % span))
    }

    fn residence(&self, at: VirtAddr) -> Result<Residence, ReadError> {
        let look = self.look;
        let root = look.space.translate(look.pointer(self.mm, self.layout.page_tables)?)?;
        look.kernel.page_tables.of_process(root).residence(look.space.view(), at)
    }

    fn strings(&self, bounds: [Integer; 2], limit: u64) -> Result<(Vec<u8>, bool), Damage> {
        let Range { start, end } = self.range(bounds)?;
        let mut bytes = vec![0; end.0.saturating_sub(start.0).min(limit) as usize];
        let in_first_page = bytes.len().min((PAGE_SIZE - start.page_offset()) as usize);
        let (first, rest) = bytes.split_at_mut(in_first_page);
        let (mut at, mut is_whole) = (start, true);
        for part in [first].into_iter().chain(rest.chunks_mut(PAGE_SIZE as usize)) {
            is_whole &= part.is_empty() || self.read(at, part)? != Content::Away;
            at = at + part.len() as u64;
        }
        Ok((bytes, is_whole))
    }

    fn range(&self, [start, end]: [Integer; 2]) -> Result<Range<VirtAddr>, ReadError> {
        Ok(self.look.pointer(self.mm, start)?..self.look.pointer(self.mm, end)?)
    }
}

/// The frame of an entry whose page is in memory but out of its process's reach. That is the kernel's
/// own number for it, even under Xen.
fn out_of_reach(kernel: &Kernel, entry: u64) -> Option<u64> {
    const FRAME: u64 = 0x000f_ffff_ffff_f000;
    const PROT_NONE: u64 = 1 << 8;
    if kernel.architecture() == Architecture::Arm64 {
        // Linux 6.10 moved the mark.
        let mark = if kernel.is_before((6, 10)) { 58 } else { 11 };
        return (entry >> mark & 1 != 0).then_some(entry & FRAME & u64::MAX >> 16);
    }
    // Since the mending of L1TF it is inverted, which sets its high bits. Without PAE it never is.
    let is_inverted = kernel.page_tables.paging != Paging::X86 && entry >> 43 & 1 != 0;
    (entry & PROT_NONE != 0).then_some(if is_inverted {
        !entry & FRAME & u64::MAX >> (if kernel.word() == 4 { 20 } else { 0 })
    } else {
        entry & FRAME
    })
}
