//! The operations of each mounted file system, of its root, and of the inodes that it holds.

use exoscope_memory::{ReadError, VirtAddr};
use exoscope_types::Integer;
use foldhash::HashSet;

use super::tables::TableKind;
use super::{MAX_ENTRIES, Place, Subject, Visitor};
use crate::hooks::Fault;
use crate::kernel::Layout;
use crate::{Kernel, Missing};

/// A file system's inodes share a few tables, so its newest lead to them. Each of `/proc`'s may be
/// given a table of its own.
const INODES: usize = 16;
const PROC_INODES: usize = 256;

struct SuperLayout {
    head: VirtAddr,
    link: u64,
    kind: Integer,
    kind_name: Integer,
    proc_kind: Option<VirtAddr>,
    operations: u64,
    root: Integer,
    inode: Integer,
    inodes: u64,
    inode_link: u64,
    inode_home: Integer,
    inode_operations: u64,
    file_operations: u64,
}

impl Layout for SuperLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        Ok(Self {
            head: kernel.symbols.require("super_blocks")?,
            link: kernel.offset("super_block.s_list")?,
            kind: kernel.integer("super_block.s_type")?,
            kind_name: kernel.integer("file_system_type.name")?,
            proc_kind: kernel.symbols.address("proc_fs_type"),
            operations: kernel.offset("super_block.s_op")?,
            root: kernel.integer("super_block.s_root")?,
            inode: kernel.integer("dentry.d_inode")?,
            inodes: kernel.offset("super_block.s_inodes")?,
            inode_link: kernel.offset("inode.i_sb_list")?,
            inode_home: kernel.integer("inode.i_sb")?,
            inode_operations: kernel.offset("inode.i_op")?,
            file_operations: kernel.offset("inode.i_fop")?,
        })
    }
}

impl Visitor<'_, '_> {
    pub(super) fn file_systems(&mut self) -> Result<(), Fault> {
        let (look, layout) = (self.look, self.look.kernel.layout::<SuperLayout>()?);
        let mut sampled = HashSet::default();
        Ok(look.each_listed(layout.head, layout.link, MAX_ENTRIES, |block| {
            // One that is being mounted or unmounted has no root, and its module may be gone.
            let root = look.pointer(block, layout.root)?;
            if root.is_null() {
                return Ok(());
            }
            let kind = look.pointer(block, layout.kind)?;
            let name = look.pointer(kind, layout.kind_name)?;
            // Each version of NFS is a module that fills in a file system of another's.
            let host = if look.text(name, 3)? == "nfs" { block } else { kind };
            let place =
                Place::new(block + layout.operations, Subject::Named("file system", name), "s_op");
            self.table(Place { host, ..place }, TableKind::Super)?;
            let root = look.pointer(root, layout.inode)?;
            if !root.is_null() {
                self.inode(layout, root, host, Subject::Named("the root of file system", name))?;
            }

            // Other file systems have inodes that stand for devices, and for anybody's files.
            let is_proc = Some(kind) == layout.proc_kind;
            let (count, host) = if is_proc { (PROC_INODES, kind) } else { (INODES, block) };
            let (head, mut node) = (block + layout.inodes, block + layout.inodes);
            for _ in 0..if sampled.insert(kind) { count } else { 0 } {
                node = look.follow(node)?;
                let inode = node - layout.inode_link;
                if node == head || look.pointer(inode, layout.inode_home) != Ok(block) {
                    break;
                }
                // The table of a file that was removed may have gone with its module.
                if is_proc || look.follow(look.follow(inode + layout.file_operations)?).is_ok() {
                    self.inode(
                        layout,
                        inode,
                        host,
                        Subject::Named("an inode of file system", name),
                    )?;
                }
            }
            Ok(())
        })?)
    }

    fn inode(
        &mut self,
        layout: &SuperLayout,
        inode: VirtAddr,
        host: VirtAddr,
        subject: Subject,
    ) -> Result<(), ReadError> {
        let place = |offset, member| Place { host, ..Place::new(inode + offset, subject, member) };
        self.table(place(layout.inode_operations, "i_op"), TableKind::Inode)?;
        self.table(place(layout.file_operations, "i_fop"), TableKind::File).map(drop)
    }
}
