//! `struct dentry`, and the cache in which the kernel finds one by its name.

use exoscope_memory::{Architecture, ReadError, VirtAddr};
use exoscope_types::Integer;

use super::{Files, Place};
use crate::kernel::Layout;
use crate::{Damage, GuestText, Kernel, Look, Missing};

/// No file system allows a longer name.
const MAX_NAME: usize = 1024;
/// A chain has a few entries, or some thousands where programs ask for many names that do not exist.
const MAX_CHAIN: usize = 1 << 16;
/// The low bit of a chain's head is its lock.
const LOCK: u64 = 1;
const GOLDEN_RATIO: u64 = 0x61c8_8646_80b5_83eb;
const CACHE_LINE: u64 = 64;
/// How many mounts may lie on one place.
const MAX_STACKED: usize = 1024;
/// A directory that is searched by its list may have this many names in memory.
const MAX_CHILDREN: usize = 1 << 20;
const MAX_DELETED_DIRECTORIES: usize = 32;

/// A name in a directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dentry {
    /// The directory, or itself if it is a root.
    pub parent: VirtAddr,
    /// Its `struct inode`, or null if no file has this name.
    pub inode: VirtAddr,
    /// Its `struct super_block`.
    pub file_system: VirtAddr,
}

pub(super) struct DentryLayout {
    pub parent: Integer,
    pub operations: Integer,
    inode: Integer,
    file_system: Integer,
    name: Integer,
    len: Integer,
    hash: Integer,
    link: u64,
    link_back: Integer,
}

impl DentryLayout {
    pub fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let dentry = kernel.structure("dentry")?;
        Ok(Self {
            parent: dentry.integer("d_parent")?,
            operations: dentry.integer("d_op")?,
            inode: dentry.integer("d_inode")?,
            file_system: dentry.integer("d_sb")?,
            name: dentry.integer("d_name.name")?,
            len: dentry.integer("d_name.len")?,
            hash: dentry.integer("d_name.hash")?,
            link: dentry.offset("d_hash")?,
            link_back: dentry.integer("d_hash.pprev")?,
        })
    }
}

/// The kernel's hash tables, or else its lists, which are slower and the same everywhere.
enum CacheLayout {
    Hashed(HashLayout),
    Listed { children: u64, sibling: u64, is_chain: bool, mounts: u64, mount_sibling: u64 },
}

impl Layout for CacheLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let has_known_hashes =
            kernel.architecture() == Architecture::X86_64 && !kernel.is_before((4, 16));
        if let (true, Ok(tables)) = (has_known_hashes, HashLayout::resolve(kernel)) {
            return Ok(Self::Hashed(tables));
        }
        // Linux 6.8 made the list a chain.
        let chain = kernel.offset("dentry.d_children").ok().zip(kernel.offset("dentry.d_sib").ok());
        let list = || {
            Ok::<_, Missing>((
                kernel.offset("dentry.d_subdirs")?,
                kernel.offset("dentry.d_u.d_child").or_else(|_| kernel.offset("dentry.d_child"))?,
            ))
        };
        let (children, sibling) = chain.map_or_else(list, Ok)?;
        Ok(Self::Listed {
            children,
            sibling,
            is_chain: chain.is_some(),
            mounts: kernel.offset("mount.mnt_mounts")?,
            mount_sibling: kernel.offset("mount.mnt_child")?,
        })
    }
}

struct HashLayout {
    dentries: VirtAddr,
    dentry_shift: VirtAddr,
    mounts: VirtAddr,
    mount_shift: VirtAddr,
    mount_mask: VirtAddr,
    mount_link: u64,
}

impl Layout for HashLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let symbols = &kernel.symbols;
        Ok(Self {
            dentries: symbols.require("dentry_hashtable")?,
            dentry_shift: symbols.require("d_hash_shift")?,
            mounts: symbols.require("mount_hashtable")?,
            mount_shift: symbols.require("m_hash_shift")?,
            mount_mask: symbols.require("m_hash_mask")?,
            mount_link: kernel.offset("mount.mnt_hash")?,
        })
    }
}

struct ShrinkLayout {
    /// Each CPU's count of the objects that were scanned to free memory.
    scanned: VirtAddr,
}

impl Layout for ShrinkLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let index = kernel.types().enumerator("vm_event_item", "SLABS_SCANNED")?;
        let counter = kernel.member("vm_event_state.event")?.array()?.element(index)?;
        Ok(Self { scanned: kernel.symbols.require("vm_event_states")? + counter.offset() })
    }
}

/// Finds files by name, among those that the kernel has lately used.
pub struct NameCache<'f, 'l, 'a> {
    files: &'f Files<'l, 'a>,
    look: &'l Look<'a>,
    layout: &'l CacheLayout,
}

impl<'l, 'a> Files<'l, 'a> {
    /// Reads a `struct dentry`.
    pub fn dentry(&self, dentry: VirtAddr) -> Result<Dentry, ReadError> {
        let (look, layout) = (self.look, &self.layout.dentry);
        Ok(Dentry {
            parent: look.pointer(dentry, layout.parent)?,
            inode: look.pointer(dentry, layout.inode)?,
            file_system: look.pointer(dentry, layout.file_system)?,
        })
    }

    /// A dentry's own name.
    pub fn name(&self, dentry: VirtAddr) -> Result<GuestText, ReadError> {
        let (look, layout) = (self.look, &self.layout.dentry);
        let len = (look.integer(dentry, layout.len)? as usize).min(MAX_NAME);
        look.text(look.pointer(dentry, layout.name)?, len)
    }

    /// Whether no search by name leads to a dentry: it was deleted, is a root, or never had a path.
    pub fn is_unhashed(&self, dentry: VirtAddr) -> Result<bool, ReadError> {
        Ok(self.look.pointer(dentry, self.layout.dentry.link_back)?.is_null())
    }

    /// The cache of names, unless the kernel does not describe it.
    pub fn names(&self) -> Result<NameCache<'_, 'l, 'a>, Missing> {
        Ok(NameCache { files: self, look: self.look, layout: self.look.kernel.layout()? })
    }
}

impl NameCache<'_, '_, '_> {
    /// A number that is zero at boot, and grows whenever the kernel may have forgotten a name.
    pub fn evictions(&self) -> Option<u64> {
        let (look, layout) = (self.look, self.look.kernel.layout::<ShrinkLayout>().ok()?);
        look.cpus().ok()?.iter().try_fold(0_u64, |sum, cpu| {
            Some(sum.wrapping_add(look.long(look.per_cpu(layout.scanned, *cpu)).ok()?))
        })
    }

    /// The file of this name that is now in the directory of a deleted one, or in the directory
    /// that has taken that one's place.
    pub fn beside(&self, deleted: VirtAddr, name: &GuestText) -> Result<Option<VirtAddr>, Damage> {
        let (files, mut names) = (self.files, vec![name.clone()]);
        let mut found = files.dentry(deleted)?.parent;
        while files.is_unhashed(found)? && names.len() < MAX_DELETED_DIRECTORIES {
            let parent = files.dentry(found)?.parent;
            if parent == found {
                break;
            }
            names.push(files.name(found)?);
            found = parent;
        }
        // Its own hash holds even where a file system has its own way to make one.
        if names == [files.name(deleted)?] {
            let hash = self.look.integer(deleted, files.layout.dentry.hash)? as u32;
            return self.find_hashed(found, name.as_bytes(), hash);
        }
        for name in names.iter().rev() {
            let Some(child) = self.find(found, name.as_bytes())? else { return Ok(None) };
            found = child;
        }
        Ok(Some(found))
    }

    /// The file of this name in a directory, or what is mounted on it. A link is not followed.
    pub fn child(&self, directory: Place, name: &[u8]) -> Result<Option<Place>, Damage> {
        let found = self.find(directory.dentry, name)?;
        let Some(dentry) = found else { return Ok(None) };
        let mut place = Place { dentry, ..directory };
        for _ in 0..MAX_STACKED {
            match self.mounted_on(place)? {
                Some(root) => place = root,
                None => return Ok(Some(place)),
            }
        }
        Err(Damage::TooLong(MAX_STACKED))
    }

    fn find(&self, parent: VirtAddr, name: &[u8]) -> Result<Option<VirtAddr>, Damage> {
        self.find_hashed(parent, name, name_hash(parent, name))
    }

    fn find_hashed(
        &self,
        parent: VirtAddr,
        name: &[u8],
        hash: u32,
    ) -> Result<Option<VirtAddr>, Damage> {
        let (look, files, layout) = (self.look, self.files, &self.files.layout.dentry);
        let mut found = None;
        let mut consider = |dentry| {
            files.allowance.spend(1)?;
            if look.pointer(dentry, layout.parent)? == parent
                && files.name(dentry)?.as_bytes() == name
                && !look.pointer(dentry, layout.inode)?.is_null()
                && !files.is_unhashed(dentry)?
            {
                found = Some(dentry);
            }
            Ok(())
        };
        match *self.layout {
            CacheLayout::Hashed(ref tables) => {
                let bucket = hash.unbounded_shr(look.space.word(tables.dentry_shift)?);
                let head = look.follow(look.slot(look.follow(tables.dentries)?, bucket.into()))?;
                look.each_chained(VirtAddr(head.0 & !LOCK), MAX_CHAIN, |node| {
                    consider(node - layout.link).and_then(|()| Ok(look.follow(node)?))
                })
            }
            CacheLayout::Listed { children, sibling, is_chain: true, .. } => {
                look.each_hashed(parent + children, sibling, MAX_CHILDREN, consider)
            }
            CacheLayout::Listed { children, sibling, .. } => {
                look.each_listed(parent + children, sibling, MAX_CHILDREN, consider)
            }
        }?;
        Ok(found)
    }

    fn mounted_on(&self, place: Place) -> Result<Option<Place>, Damage> {
        let (look, files, mut found) = (self.look, self.files, None);
        let consider = |mount| {
            files.allowance.spend(1)?;
            if files.mount_point(mount)? == place {
                found = Some(files.mount_root(mount)?);
            }
            Ok(())
        };
        match *self.layout {
            // As `__lookup_mnt` has it.
            CacheLayout::Hashed(ref tables) => {
                let sum = (place.mount + files.layout.mount.public).0 / CACHE_LINE
                    + place.dentry.0 / CACHE_LINE;
                let bucket = (sum + sum.unbounded_shr(look.space.word(tables.mount_shift)?))
                    & u64::from(look.space.word::<u32>(tables.mount_mask)?);
                look.each_hashed(
                    look.slot(look.follow(tables.mounts)?, bucket),
                    tables.mount_link,
                    MAX_CHAIN,
                    consider,
                )
            }
            CacheLayout::Listed { mounts, mount_sibling, .. } => {
                look.each_listed(place.mount + mounts, mount_sibling, MAX_CHILDREN, consider)
            }
        }?;
        Ok(found)
    }
}

/// As `full_name_hash` has had it on 64-bit processors since Linux 4.8.
fn name_hash(directory: VirtAddr, name: &[u8]) -> u32 {
    let (words, rest) = name.as_chunks();
    let (mut x, mut y) = (0, directory.0);
    for &word in words {
        x ^= u64::from_le_bytes(word);
        y ^= x;
        x = x.rotate_left(12).wrapping_add(y);
        y = y.rotate_left(45).wrapping_mul(9);
    }
    x ^= rest.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
    ((y ^ x.wrapping_mul(GOLDEN_RATIO)).wrapping_mul(GOLDEN_RATIO) >> 32) as u32
}
