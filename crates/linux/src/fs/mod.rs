//! Files: `struct file` and `struct inode`, and the structures that name them and hold them.

mod checkpoint;
mod dentry;
mod descriptors;
mod mounts;
mod page_cache;
mod path;
mod proc_inode;
mod stored;

use std::fmt;
use std::time::Duration;

use exoscope_memory::{ReadError, VirtAddr};
use exoscope_types::Integer;

pub use self::checkpoint::{Checkpoint, Intent, Purpose, Stance};
use self::dentry::DentryLayout;
pub use self::dentry::{Dentry, NameCache};
use self::descriptors::DescriptorLayout;
pub use self::descriptors::OpenFile;
use self::mounts::MountLayout;
pub use self::mounts::{Mount, Mounts};
pub use self::page_cache::PageCache;
use self::path::PseudoLayout;
pub use self::stored::{Stamp, Stored};
use crate::allowance::Allowance;
use crate::kernel::Layout;
use crate::{GuestText, Kernel, Look, Missing};

/// `FMODE_BACKING`, which has been each of these bits.
const MAY_BE_BACKING: u64 = 3 << 24;
/// The bits of the kernel's device numbers that are the minor.
const MINOR_BITS: u32 = 20;
/// `F_SEAL_SEAL | F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_WRITE`.
const ALL_SEALS: u64 = 0xf;
/// From Linux 6.13, the top bit of a time's fraction is a flag.
const NANOSECONDS: u64 = (1 << 31) - 1;
const MAX_TYPE_NAME: usize = 32;

/// A file's place in a tree of mounts: `struct path`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    /// Its `struct mount`.
    pub mount: VirtAddr,
    /// Its `struct dentry`.
    pub dentry: VirtAddr,
}

/// A file that is open or mapped, as its user sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct File {
    /// Where it is.
    pub place: Place,
    /// Its `struct inode`.
    pub inode: VirtAddr,
    /// The `struct address_space` of its contents, which under an overlay are another inode's.
    pub contents: VirtAddr,
}

/// What sort of thing a file is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FileKind {
    /// An ordinary file.
    Regular,
    /// A directory.
    Directory,
    /// A symbolic link.
    Link,
    /// A character device.
    Character,
    /// A block device.
    Block,
    /// A pipe, with a name or without.
    Pipe,
    /// A socket.
    Socket,
    /// An object of the kernel's, such as a timer.
    Other,
}

impl fmt::Display for FileKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Regular => "file",
            Self::Directory => "directory",
            Self::Link => "link",
            Self::Character => "character",
            Self::Block => "block",
            Self::Pipe => "pipe",
            Self::Socket => "socket",
            Self::Other => "other",
        })
    }
}

/// What `stat` tells of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Inode {
    /// Its type.
    pub kind: FileKind,
    /// Its number.
    pub number: u64,
    /// The major and minor number of its file system's device.
    pub device: (u32, u32),
    /// Its owner.
    pub uid: u32,
    /// How many names it has.
    pub links: u64,
    /// Its size in bytes.
    pub size: u64,
    /// When it last changed, or lost a name, as the time since 1970.
    pub changed: Duration,
    /// Its `struct super_block`.
    pub file_system: VirtAddr,
}

struct FilesLayout {
    path: u64,
    path_mount: Integer,
    path_dentry: Integer,
    file_inode: Integer,
    file_mode: Integer,
    contents: Integer,
    user_path: Option<u64>,
    root: u64,
    inode: InodeLayout,
    dentry: DentryLayout,
    mount: MountLayout,
    pseudo: PseudoLayout,
    descriptors: DescriptorLayout,
}

struct InodeLayout {
    mode: Integer,
    number: Integer,
    uid: Integer,
    links: Integer,
    size: Integer,
    changed: [Integer; 2],
    file_system: Integer,
    device: Integer,
    file_system_type: Integer,
    type_name: Integer,
    /// Where a memfd's own structure has its inode, and its seals.
    seals: Option<(u64, Integer)>,
}

impl Layout for FilesLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let inode = kernel.structure("inode")?;
        // Renamed in Linux 6.6, and split in 6.11.
        let changed = |unit| {
            (inode.integer(&format!("i_ctime.tv_{unit}")))
                .or_else(|_| inode.integer(&format!("__i_ctime.tv_{unit}")))
                .or_else(|_| inode.integer(&format!("i_ctime_{unit}")))
        };
        Ok(Self {
            path: kernel.offset("file.f_path")?,
            path_mount: kernel.integer("path.mnt")?,
            path_dentry: kernel.integer("path.dentry")?,
            file_inode: kernel.integer("file.f_inode")?,
            file_mode: kernel.integer("file.f_mode")?,
            contents: kernel.integer("file.f_mapping")?,
            // From Linux 6.7, a file that an overlay maps has the path beneath the overlay.
            user_path: kernel.offset("backing_file.user_path").ok(),
            root: kernel.offset("fs_struct.root")?,
            inode: InodeLayout {
                mode: inode.integer("i_mode")?,
                number: inode.integer("i_ino")?,
                uid: inode.integer("i_uid")?,
                links: inode.integer("i_nlink")?,
                size: inode.integer("i_size")?,
                changed: [changed("sec")?, changed("nsec")?],
                file_system: inode.integer("i_sb")?,
                device: kernel.integer("super_block.s_dev")?,
                file_system_type: kernel.integer("super_block.s_type")?,
                type_name: kernel.integer("file_system_type.name")?,
                seals: kernel
                    .offset("shmem_inode_info.vfs_inode")
                    .ok()
                    .zip(kernel.integer("shmem_inode_info.seals").ok()),
            },
            dentry: DentryLayout::resolve(kernel)?,
            mount: MountLayout::resolve(kernel)?,
            pseudo: PseudoLayout::resolve(kernel)?,
            descriptors: DescriptorLayout::resolve(kernel)?,
        })
    }
}

/// The files of a kernel, in one look.
pub struct Files<'l, 'a> {
    look: &'l Look<'a>,
    layout: &'l FilesLayout,
    allowance: Allowance,
}

impl<'a> Look<'a> {
    /// Its files, unless the kernel does not describe them.
    pub fn files(&self) -> Result<Files<'_, 'a>, Missing> {
        Ok(Files { look: self, layout: self.kernel.layout()?, allowance: Allowance::default() })
    }
}

impl Files<'_, '_> {
    /// Reads a `struct file`.
    pub fn file(&self, file: VirtAddr) -> Result<File, ReadError> {
        let (look, layout) = (self.look, self.layout);
        let contents = look.pointer(file, layout.contents)?;
        if let Some(user_path) = layout.user_path
            && look.integer(file, layout.file_mode)? & MAY_BE_BACKING != 0
            && let Some((place, inode)) = self.sound_place(file + user_path)
        {
            return Ok(File { place, inode, contents });
        }
        let place = self.place(file + layout.path)?;
        Ok(File { place, inode: look.pointer(file, layout.file_inode)?, contents })
    }

    /// The root directory in a `struct fs_struct`.
    pub fn root(&self, directories: VirtAddr) -> Result<Place, ReadError> {
        self.place(directories + self.layout.root)
    }

    /// Reads a `struct inode`.
    pub fn inode(&self, inode: VirtAddr) -> Result<Inode, ReadError> {
        let (look, layout) = (self.look, &self.layout.inode);
        let file_system = look.pointer(inode, layout.file_system)?;
        let device = look.integer(file_system, layout.device)? as u32;
        let [seconds, nanoseconds] = layout.changed.map(|part| look.integer(inode, part));
        Ok(Inode {
            kind: self.kind(inode)?,
            number: look.integer(inode, layout.number)?,
            device: (device >> MINOR_BITS, device % (1 << MINOR_BITS)),
            uid: look.integer(inode, layout.uid)? as u32,
            links: look.integer(inode, layout.links)?,
            size: look.integer(inode, layout.size)?,
            changed: Duration::from_secs(seconds?)
                .saturating_add(Duration::from_nanos(nanoseconds? & NANOSECONDS)),
            file_system,
        })
    }

    /// The type of a `struct super_block`, such as `ext4`.
    pub fn file_system_type(&self, file_system: VirtAddr) -> Result<GuestText, ReadError> {
        let (look, layout) = (self.look, &self.layout.inode);
        let name =
            look.pointer(look.pointer(file_system, layout.file_system_type)?, layout.type_name)?;
        look.text(name, MAX_TYPE_NAME)
    }

    /// Whether the inode of a memfd is sealed against every change.
    pub fn is_sealed(&self, inode: VirtAddr) -> Result<bool, ReadError> {
        let Some((embedded, seals)) = self.layout.inode.seals else { return Ok(false) };
        Ok(self.look.integer(inode - embedded, seals)? & ALL_SEALS == ALL_SEALS)
    }

    fn kind(&self, inode: VirtAddr) -> Result<FileKind, ReadError> {
        Ok(match self.look.integer(inode, self.layout.inode.mode)? & 0o170000 {
            0o010000 => FileKind::Pipe,
            0o020000 => FileKind::Character,
            0o040000 => FileKind::Directory,
            0o060000 => FileKind::Block,
            0o100000 => FileKind::Regular,
            0o120000 => FileKind::Link,
            0o140000 => FileKind::Socket,
            _ => FileKind::Other,
        })
    }

    fn place(&self, path: VirtAddr) -> Result<Place, ReadError> {
        Ok(Place {
            mount: self.look.pointer(path, self.layout.path_mount)? - self.layout.mount.public,
            dentry: self.look.pointer(path, self.layout.path_dentry)?,
        })
    }

    /// The place and its inode, if these bytes are a `struct path`, whose halves share a file system.
    fn sound_place(&self, path: VirtAddr) -> Option<(Place, VirtAddr)> {
        let place = self.place(path).ok()?;
        let file_system = self.look.pointer(place.mount, self.layout.mount.file_system).ok()?;
        let dentry = self.dentry(place.dentry).ok()?;
        (!file_system.is_null() && dentry.file_system == file_system)
            .then_some((place, dentry.inode))
    }
}
