//! Where the content of an open file lies, and what shows that it has not changed.

use std::time::{Duration, SystemTime};

use exoscope_memory::{ReadError, VirtAddr};
use exoscope_types::Integer;

use super::{FileKind, Files, Stance};
use crate::kernel::Layout;
use crate::{Kernel, Missing, Unreadable};

/// Only this kernel changes their files, and each change sets the file's `ctime`.
const LOCAL: [&str; 13] = [
    "ext4", "tmpfs", "rootfs", "xfs", "btrfs", "ext3", "ext2", "f2fs", "ramfs", "devtmpfs",
    "squashfs", "erofs", "iso9660",
];
/// Their files are made up as they are read.
const GENERATED: [&str; 19] = [
    "proc",
    "sysfs",
    "cgroup2",
    "cgroup",
    "cpuset",
    "debugfs",
    "tracefs",
    "securityfs",
    "configfs",
    "selinuxfs",
    "apparmorfs",
    "bpf",
    "pstore",
    "efivarfs",
    "binfmt_misc",
    "mqueue",
    "fusectl",
    "nfsd",
    "xenfs",
];
/// `FILESYSTEM_MAX_STACK_DEPTH`.
const MAX_OVERLAYS: usize = 2;
/// `S_ENCRYPTED` and `S_VERITY`: such a file can be read only once it is open.
const NEEDS_OPENING: u64 = 1 << 14 | 1 << 16;
/// The clock that stamps files moves once in a tick, and some file systems keep whole seconds.
const TICK: Duration = Duration::from_millis(20);
const SECOND: Duration = Duration::from_millis(1020);

/// A regular file whose content is stored somewhere.
#[derive(Clone, Copy, Debug)]
pub struct Stored {
    /// The `struct file` that reads it, which under an overlay is another than the one in use.
    pub file: VirtAddr,
    /// Its `struct address_space`, which tells it from any other file that is in memory.
    pub contents: VirtAddr,
    /// Its `struct super_block`.
    pub file_system: VirtAddr,
    /// Its size in bytes.
    pub size: u64,
    is_local: bool,
    /// What its next change will alter, unless that cannot be relied on.
    pub stamp: Option<Stamp>,
}

/// Equal stamps mean equal content, unless the file was mapped for writing or unmounted between them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    number: u64,
    generation: u64,
    size: u64,
    changed: Duration,
    clock_settings: u64,
}

struct StoredLayout {
    file_operations: Integer,
    read: Integer,
    cache_operations: Integer,
    fill: Integer,
    private: Integer,
    owner: Integer,
    contents: Integer,
    flags: Integer,
    generation: Integer,
    writers: Integer,
}

impl Layout for StoredLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        Ok(Self {
            file_operations: kernel.integer("file.f_op")?,
            read: kernel.integer("file_operations.read_iter")?,
            cache_operations: kernel.integer("address_space.a_ops")?,
            // Linux 5.19 renamed it.
            fill: kernel
                .integer("address_space_operations.read_folio")
                .or_else(|_| kernel.integer("address_space_operations.readpage"))?,
            private: kernel.integer("file.private_data")?,
            owner: kernel.integer("address_space.host")?,
            contents: kernel.integer("inode.i_mapping")?,
            flags: kernel.integer("inode.i_flags")?,
            generation: kernel.integer("inode.i_generation")?,
            writers: kernel.integer("inode.i_writecount.counter")?,
        })
    }
}

impl Files<'_, '_> {
    /// Fails unless the kernel says enough of itself for [`Self::stored`].
    pub fn ensure_stored(&self) -> Result<(), Missing> {
        self.look.kernel.layout::<StoredLayout>().map(drop)
    }

    /// What a `struct file` holds, unless that is no stored content: a device's, or a file's of `/proc`.
    pub fn stored(&self, mut file: VirtAddr) -> Result<Option<Stored>, Unreadable> {
        let (look, layout) = (self.look, self.look.kernel.layout::<StoredLayout>()?);
        for _ in 0..=MAX_OVERLAYS {
            let at = look.pointer(file, self.layout.file_inode)?;
            if self.kind(at)? != FileKind::Regular {
                return Ok(None);
            }
            let inode = self.inode(at)?;
            let file_system = self.file_system_type(inode.file_system)?;
            let is_among = |names: &[&str]| names.iter().any(|name| file_system == *name);
            if file_system == "overlay" {
                // Its types are a module's. Linux 6.13 put a structure between it and the real file.
                let private = look.pointer(file, layout.private)?;
                // Before it is open there is none, and that one comes here by itself.
                if private.is_null() {
                    return Ok(None);
                }
                let real = look.follow(private)?;
                file = if self.is_file(real, layout) == Ok(true) { real } else { private };
                continue;
            }
            let is_local = is_among(&LOCAL);
            if !is_local && is_among(&GENERATED) {
                return Ok(None);
            }
            // A memfd's writers are not counted, and it has no link.
            let is_still = is_local && inode.links > 0 && look.signed(at, layout.writers)? <= 0;
            let stamp = || {
                let (time, clock_settings) = (look.time().ok()?, look.clock_settings().ok()?);
                let now = time.booted.duration_since(SystemTime::UNIX_EPOCH).ok()? + time.uptime;
                let grain = if inode.changed.subsec_nanos() == 0 { SECOND } else { TICK };
                let (number, size, changed) = (inode.number, inode.size, inode.changed);
                let generation = look.integer(at, layout.generation).ok()?;
                (changed.saturating_add(grain) < now).then_some(Stamp {
                    number,
                    generation,
                    size,
                    changed,
                    clock_settings,
                })
            };
            return Ok(Some(Stored {
                file,
                contents: look.pointer(file, self.layout.contents)?,
                file_system: inode.file_system,
                size: inode.size,
                is_local,
                stamp: is_still.then(stamp).flatten(),
            }));
        }
        Err(Missing::Mechanism("overlays in the known way").into())
    }

    /// A function that reads it into the page cache, if one is known to be harmless.
    pub fn reader(&self, stored: &Stored, stance: Stance) -> Option<VirtAddr> {
        let (look, symbols) = (self.look, &self.look.kernel.symbols);
        let layout = look.kernel.layout::<StoredLayout>().ok().filter(|_| stored.is_local)?;
        let follow = |at, field| look.pointer(at, field).ok().filter(|to| !to.is_null());
        let operations = follow(stored.contents, layout.cache_operations)?;
        let flags = look.integer(follow(stored.contents, layout.owner)?, layout.flags).ok()?;
        if stance == Stance::Opening && flags & NEEDS_OPENING != 0 {
            return None;
        }
        if stance != Stance::Free && symbols.address("shmem_aops") != Some(operations) {
            // A file system's own may lock the inode. This one takes the locks of a page fault.
            return follow(operations, layout.fill).and(symbols.address("generic_file_read_iter"));
        }
        follow(follow(stored.file, layout.file_operations)?, layout.read)
    }

    /// The size now of the file that a `struct address_space` belongs to.
    pub fn size_of(&self, contents: VirtAddr) -> Result<u64, Unreadable> {
        let owner =
            self.look.pointer(contents, self.look.kernel.layout::<StoredLayout>()?.owner)?;
        Ok(self.look.integer(owner, self.layout.inode.size)?)
    }

    fn is_file(&self, file: VirtAddr, layout: &StoredLayout) -> Result<bool, ReadError> {
        let inode = self.look.pointer(file, self.layout.file_inode)?;
        Ok(self.look.pointer(inode, layout.contents)?
            == self.look.pointer(file, self.layout.contents)?)
    }
}
