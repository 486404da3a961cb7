//! `struct address_space`: those pages of a file that are in memory.

use exoscope_memory::{ReadError, VirtAddr};
use exoscope_types::Integer;

use super::Files;
use crate::code::PageArray;
use crate::kernel::Layout;
use crate::xarray::XarrayLayout;
use crate::{Content, Damage, Kernel, Missing};

/// An entry with either bit is no page, but a note of one that is in swap or was dropped.
const NO_PAGE: u64 = 3;
/// The pages of a gigabyte.
const MAX_FOLIO_PAGES: u64 = 1 << 18;
/// What each pin adds to the references of a single page.
const PIN_BIAS: u64 = 1024;

struct CacheLayout {
    xarray: XarrayLayout,
    pages: u64,
    operations: Integer,
    /// The operations of a file that has no disk, where a page that is not there is a hole.
    in_memory: Vec<VirtAddr>,
    of_inode: Integer,
    inode_size: u64,
    flags: Integer,
    is_filled: u64,
    owner: Integer,
    index: Integer,
    page_array: PageArray,
}

struct PinLayout {
    is_large: u64,
    references: Integer,
    /// How far into a large folio the structure with its count of pins lies, and that count.
    pins: (u64, Integer),
}

impl Layout for PinLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let page = kernel.structure("page")?.size();
        let pins = |pages, path| kernel.integer(path).map(|count| (pages * page, count));
        Ok(Self {
            is_large: 1 << (kernel.types().enumerator("pageflags", "PG_head")? % 64),
            references: kernel.integer("page._refcount.counter")?,
            // It moved in Linux 5.18 and in 6.2.
            pins: pins(1, "page.compound_pincount.counter")
                .or(pins(2, "page.hpage_pinned_refcount.counter"))
                .or(pins(0, "folio._pincount.counter"))?,
        })
    }
}

impl Layout for CacheLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let (page, symbols) = (kernel.structure("page")?, &kernel.symbols);
        let in_memory = ["shmem_aops", "ram_aops", "ramfs_aops"].map(|name| symbols.address(name));
        Ok(Self {
            xarray: XarrayLayout::resolve(kernel)?,
            pages: kernel
                .offset("address_space.page_tree")
                .or_else(|_| kernel.offset("address_space.i_pages"))?,
            operations: kernel.integer("address_space.a_ops")?,
            in_memory: in_memory.into_iter().flatten().collect(),
            of_inode: kernel.integer("inode.i_mapping")?,
            inode_size: kernel.structure("inode")?.size(),
            flags: page.integer("flags")?,
            is_filled: 1 << (kernel.types().enumerator("pageflags", "PG_uptodate")? % 64),
            owner: page.integer("mapping")?,
            // Linux 6.16 left the index to `struct folio`.
            index: page.integer("index").or_else(|_| kernel.integer("folio.index"))?,
            page_array: PageArray::resolve(kernel)?,
        })
    }
}

/// The contents of files, as far as they are in memory, in one look.
pub struct PageCache<'f, 'l, 'a> {
    files: &'f Files<'l, 'a>,
    layout: &'l CacheLayout,
}

impl<'l, 'a> Files<'l, 'a> {
    /// Their contents, unless the kernel does not describe how it keeps them.
    pub fn page_cache(&self) -> Result<PageCache<'_, 'l, 'a>, Missing> {
        Ok(PageCache { files: self, layout: self.look.kernel.layout()? })
    }
}

impl PageCache<'_, '_, '_> {
    /// Where the contents of the file of a dentry are kept, and their size.
    pub fn contents(&self, dentry: VirtAddr) -> Result<(VirtAddr, u64), ReadError> {
        let (files, look) = (self.files, self.files.look);
        let own = files.dentry(dentry)?;
        // An overlay's types are a module's, but its inode has always been followed by the dentry
        // in the upper layer, which has the same name.
        let upper = || {
            let upper = look.follow(own.inode + self.layout.inode_size).ok()?;
            (files.name(upper).ok()? == files.name(dentry).ok()?)
                .then(|| files.dentry(upper).ok())?
        };
        let is_overlaid = files.file_system_type(own.file_system)? == "overlay";
        let inode = is_overlaid.then(upper).flatten().unwrap_or(own).inode;
        Ok((look.pointer(inode, self.layout.of_inode)?, files.inode(inode)?.size))
    }

    /// Reads bytes that lie within one page of a file. They are left alone unless that is present.
    pub fn read(
        &self,
        contents: VirtAddr,
        offset: u64,
        into: &mut [u8],
    ) -> Result<Content, Damage> {
        self.read_after(contents, offset, into, |_| {})
    }

    /// Also says whether io_uring or a device may write to the page, which leaves no trace in the inode.
    pub fn read_and_ask_if_pinned(
        &self,
        contents: VirtAddr,
        offset: u64,
        into: &mut [u8],
    ) -> Result<(Content, bool), Damage> {
        let mut is_pinned = false;
        let ask = |folio| is_pinned = self.is_pinned(folio) != Some(false);
        Ok((self.read_after(contents, offset, into, ask)?, is_pinned))
    }

    fn is_pinned(&self, folio: VirtAddr) -> Option<bool> {
        let (look, layout) = (self.files.look, self.files.look.kernel.layout::<PinLayout>().ok()?);
        Some(if look.integer(folio, self.layout.flags).ok()? & layout.is_large == 0 {
            look.integer(folio, layout.references).ok()? >= PIN_BIAS
        } else {
            look.integer(folio + layout.pins.0, layout.pins.1).ok()? != 0
        })
    }

    fn read_after(
        &self,
        contents: VirtAddr,
        offset: u64,
        into: &mut [u8],
        inspect: impl FnOnce(VirtAddr),
    ) -> Result<Content, Damage> {
        let (look, layout, index) =
            (self.files.look, self.layout, offset / self.files.look.kernel.page_size());
        self.files.allowance.spend(1)?;
        let entry = layout.xarray.load(look, contents + layout.pages, index)?;
        if entry & NO_PAGE != 0 {
            return Ok(Content::Away);
        }
        let folio = VirtAddr(entry);
        // `fallocate` leaves pages unfilled.
        if entry == 0 || look.integer(folio, layout.flags)? & layout.is_filled == 0 {
            let is_hole = layout.in_memory.contains(&look.pointer(contents, layout.operations)?);
            return Ok(if is_hole { Content::Untouched } else { Content::Away });
        }
        inspect(folio);
        let within = index.wrapping_sub(look.integer(folio, layout.index)?);
        let (start, size) = (layout.page_array.frame(look, folio)?, look.kernel.page_size());
        match look.read_frame(
            start.wrapping_add(within.wrapping_mul(size)).wrapping_add(offset % size),
            into,
        ) {
            Err(error) if look.is_cut_off(error) => return Ok(Content::Away),
            outcome => outcome?,
        }
        // Asked last, since the page may be given to another file while it is read.
        if look.pointer(folio, layout.owner)? != contents || within >= MAX_FOLIO_PAGES {
            return Err(Damage::BrokenLink { from: contents, to: folio });
        }
        Ok(Content::Present)
    }
}
