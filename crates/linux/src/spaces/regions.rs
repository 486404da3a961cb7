//! `struct vm_area_struct`: one line of `/proc/PID/maps`.

use exoscope_memory::{ReadError, VirtAddr};
use exoscope_types::Integer;

use super::Space;
use crate::maple::MapleLayout;
use crate::{Damage, GuestText, Kernel, Missing, Walk};

/// The highest `vm.max_map_count` that distributions set.
const MAX_REGIONS: usize = 1 << 20;
/// `ANON_VMA_NAME_MAX_LEN`.
const MAX_NAME: usize = 80;

const VM_READ: u64 = 0x1;
const VM_WRITE: u64 = 0x2;
const VM_EXEC: u64 = 0x4;
const VM_MAYSHARE: u64 = 0x80;
/// `VM_ACCOUNT | VM_NORESERVE`, and the bits of a region that a `userfaultfd` may fill.
const COULD_BE_WRITTEN: u64 = 0x30_0000 | 0x1200;
/// The value of `vsyscall_mode` that leaves the page out. Its enumeration has no name.
const NO_VSYSCALL: u32 = 2;

/// Adjacent pages of a process, with the same rights and the same origin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    /// Its first address.
    pub start: VirtAddr,
    /// The address after its last.
    pub end: VirtAddr,
    /// The `struct file` that it maps.
    pub file: Option<VirtAddr>,
    /// Where in that file it starts.
    pub offset: u64,
    /// Whether it is plain private memory, of no file and no driver.
    pub is_anonymous: bool,
    flags: u64,
    address: VirtAddr,
}

impl Region {
    /// Its size in bytes.
    pub fn size(&self) -> u64 {
        self.end - self.start
    }

    /// Whether it may be read.
    pub fn is_readable(&self) -> bool {
        self.flags & VM_READ != 0
    }

    /// Whether it may be written.
    pub fn is_writable(&self) -> bool {
        self.flags & VM_WRITE != 0
    }

    /// Whether it may be run.
    pub fn is_executable(&self) -> bool {
        self.flags & VM_EXEC != 0
    }

    /// Whether a write to it would reach its other users.
    pub fn is_shared(&self) -> bool {
        self.flags & VM_MAYSHARE != 0
    }

    /// Whether no instruction of its process could ever write to it. Linux charges for private
    /// memory once it is writable, and goes on doing so while it has pages.
    pub fn was_never_writable(&self) -> bool {
        self.flags & (VM_WRITE | VM_MAYSHARE | COULD_BE_WRITTEN) == 0
    }
}

pub(super) struct RegionLayout {
    index: Index,
    bounds: [Integer; 2],
    owner: Integer,
    flags: Integer,
    file: Integer,
    page_offset: Integer,
    operations: Integer,
    heap: [Integer; 2],
    stack: Integer,
    /// The operations of the kernel's own regions, and the way to their names.
    special: Option<VirtAddr>,
    private: Integer,
    /// Linux 3.16 gave them names.
    special_name: Option<Integer>,
    /// The pointer to a name that the program gave, and the text's place behind it.
    given_name: Option<(Integer, u64)>,
    /// Whether a file's region uses that pointer's bytes for something else.
    is_name_shared: bool,
    /// The region of the legacy system-call page, and the setting that enables it.
    vsyscall: Option<(VirtAddr, VirtAddr)>,
}

enum Index {
    List { first: Integer, next: Integer },
    Tree(u64, MapleLayout),
}

impl RegionLayout {
    pub fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let (mm, region) = (kernel.structure("mm_struct")?, kernel.structure("vm_area_struct")?);
        // Linux 6.1 moved the regions from a list to a maple tree.
        let index = match mm.integer("mmap") {
            Ok(first) => Index::List { first, next: region.integer("vm_next")? },
            Err(_) => Index::Tree(mm.offset("mm_mt")?, MapleLayout::resolve(kernel)?),
        };
        let (given_name, symbols) = (region.integer("anon_name").ok(), &kernel.symbols);
        Ok(Self {
            index,
            bounds: [region.integer("vm_start")?, region.integer("vm_end")?],
            owner: region.integer("vm_mm")?,
            flags: region.integer("vm_flags")?,
            file: region.integer("vm_file")?,
            page_offset: region.integer("vm_pgoff")?,
            operations: region.integer("vm_ops")?,
            heap: [mm.integer("start_brk")?, mm.integer("brk")?],
            stack: mm.integer("start_stack")?,
            special: symbols.address("special_mapping_vmops"),
            private: region.integer("vm_private_data")?,
            special_name: kernel.integer("vm_special_mapping.name").ok(),
            given_name: given_name.zip(kernel.offset("anon_vma_name.name").ok()),
            is_name_shared: given_name.map(|name| name.offset) == region.offset("shared").ok(),
            vsyscall: symbols.address("gate_vma").zip(symbols.address("vsyscall_mode")),
        })
    }
}

impl Space<'_, '_> {
    /// Its regions by address, up to any damage.
    pub fn regions(&self) -> Walk<Region> {
        let (look, layout) = (self.look, &self.layout.regions);
        Walk::gather(|items: &mut Vec<Region>| {
            let mut add = |address| {
                self.allowance.spend(1)?;
                if items.len() >= MAX_REGIONS {
                    return Err(Damage::TooLong(MAX_REGIONS));
                }
                let region = self.region(address)?;
                if look.pointer(address, layout.owner)? != self.mm {
                    return Err(Damage::BrokenLink { from: self.mm, to: address });
                }
                match items.last() {
                    // A region that grows is in the tree under its old range and its new one.
                    Some(last) if last.address == address => {}
                    Some(last) if last.start > region.start => {
                        return Err(Damage::Malformed(address));
                    }
                    _ if region.start > region.end => return Err(Damage::Malformed(address)),
                    _ => items.push(region),
                }
                Ok(())
            };
            match &layout.index {
                &Index::List { first, next } => {
                    look.each_chained(look.pointer(self.mm, first)?, MAX_REGIONS + 1, |region| {
                        add(region).and_then(|()| Ok(look.pointer(region, next)?))
                    })
                }
                Index::Tree(tree, maple) => {
                    let word = |at| look.long(at);
                    maple.walk(&word, self.mm + *tree, || self.allowance.spend(1), add)
                }
            }
        })
    }

    /// The page of legacy system calls, if there is one. `/proc` shows it last in a 64-bit process.
    pub fn vsyscall_page(&self) -> Option<Region> {
        let (region, mode) = self.layout.regions.vsyscall?;
        let is_64_bit = self.look.integer(self.mm, self.layout.regions.stack).ok()? >> 32 != 0;
        (is_64_bit && self.look.space.word(mode) != Ok(NO_VSYSCALL))
            .then(|| self.region(region).ok())?
    }

    /// What `/proc` calls a region in place of a path, such as `[heap]`.
    pub fn label(&self, region: &Region) -> Result<Option<GuestText>, ReadError> {
        let (look, layout, address) = (self.look, &self.layout.regions, region.address);
        if region.file.is_some() {
            return if layout.is_name_shared {
                Ok(None)
            } else {
                self.given_name(region, b"[anon_shmem:")
            };
        }
        if layout.vsyscall.is_some_and(|(vsyscall, _)| vsyscall == address) {
            return Ok(Some("[vsyscall]".into()));
        }
        if Some(look.pointer(address, layout.operations)?) == layout.special {
            let Some(name) = layout.special_name else { return Ok(Some("[vdso]".into())) };
            let name = look.pointer(look.pointer(address, layout.private)?, name)?;
            return look.text(name, MAX_NAME).map(Some);
        }
        let heap = self.range(layout.heap)?;
        if region.start < heap.end && region.end > heap.start {
            return Ok(Some("[heap]".into()));
        }
        if (region.start..=region.end).contains(&look.pointer(self.mm, layout.stack)?) {
            return Ok(Some("[stack]".into()));
        }
        self.given_name(region, b"[anon:")
    }

    fn given_name(&self, region: &Region, prefix: &[u8]) -> Result<Option<GuestText>, ReadError> {
        let Some((pointer, text)) = self.layout.regions.given_name else { return Ok(None) };
        let name = self.look.pointer(region.address, pointer)?;
        if name.is_null() {
            return Ok(None);
        }
        let name = self.look.text(name + text, MAX_NAME)?;
        Ok(Some([prefix, name.as_bytes(), b"]"].concat()[..].into()))
    }

    fn region(&self, address: VirtAddr) -> Result<Region, ReadError> {
        let (look, layout) = (self.look, &self.layout.regions);
        let file = Some(look.pointer(address, layout.file)?).filter(|file| !file.is_null());
        let page_offset = look.integer(address, layout.page_offset)?;
        Ok(Region {
            start: look.pointer(address, layout.bounds[0])?,
            end: look.pointer(address, layout.bounds[1])?,
            file,
            offset: file.map_or(0, |_| page_offset.wrapping_mul(look.kernel.page_size())),
            is_anonymous: file.is_none() && look.pointer(address, layout.operations)?.is_null(),
            flags: look.integer(address, layout.flags)?,
            address,
        })
    }
}
