//! `struct proc_dir_entry`: the files of `/proc`, and of `/proc/net` in each namespace.

use exoscope_memory::{ReadError, VirtAddr};
use exoscope_types::Integer;

use super::tables::TableKind;
use super::{MAX_ENTRIES, MAX_NAME, Place, Subject, Visitor};
use crate::hooks::Fault;
use crate::kernel::Layout;
use crate::{Damage, GuestText, Kernel, Look, Missing};

const MAX_DEPTH: usize = 32;
const COLOUR: u64 = 3;
const FILE_TYPE: u64 = 0o170000;
const DIRECTORY: u64 = 0o040000;

/// The entries that list things, each with its table of operations and its `seq` operations.
const KNOWN: [(&str, &str, Option<&str>); 10] = [
    ("modules", "modules_proc_ops", None),
    ("kallsyms", "kallsyms_proc_ops", None),
    ("tcp", "proc_net_seq_ops", Some("tcp4_seq_ops")),
    ("tcp6", "proc_net_seq_ops", Some("tcp6_seq_ops")),
    ("udp", "proc_net_seq_ops", Some("udp_seq_ops")),
    ("udp6", "proc_net_seq_ops", Some("udp6_seq_ops")),
    ("raw", "proc_net_seq_ops", Some("raw_seq_ops")),
    ("raw6", "proc_net_seq_ops", Some("raw6_seq_ops")),
    ("unix", "proc_net_seq_ops", Some("unix_seq_ops")),
    ("packet", "proc_net_seq_ops", Some("packet_seq_ops")),
];

struct EntryLayout {
    root: VirtAddr,
    parent: Integer,
    /// Its name, or from Linux 4.17 a pointer to that.
    name: (u64, bool),
    mode: Integer,
    children: Integer,
    node: u64,
    node_parent: Integer,
    branches: [Integer; 2],
    inode_operations: u64,
    operations: u64,
    /// Before Linux 5.6, a file has the operations of any other.
    kind: TableKind,
    /// Its `seq` operations, or its one function that shows it, as its operations say.
    source: Option<u64>,
    sequences: [Option<VirtAddr>; 2],
    singles: [Option<VirtAddr>; 2],
    in_namespace: Option<Integer>,
}

impl Layout for EntryLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let (root, entry) =
            (kernel.symbols.require("proc_root")?, kernel.structure("proc_dir_entry")?);
        let symbol = |name| kernel.symbols.address(name);
        Ok(Self {
            root,
            parent: entry.integer("parent")?,
            name: (entry.offset("name")?, entry.require("name")?.array().is_err()),
            mode: entry.integer("mode")?,
            children: kernel.integer_among(&[
                "proc_dir_entry.subdir.rb_root.rb_node",
                "proc_dir_entry.subdir.rb_node",
            ])?,
            node: entry.offset("subdir_node")?,
            node_parent: entry.integer("subdir_node.__rb_parent_color")?,
            branches: [
                entry.integer("subdir_node.rb_left")?,
                entry.integer("subdir_node.rb_right")?,
            ],
            inode_operations: entry.offset("proc_iops")?,
            operations: entry.offset("proc_fops").or_else(|_| entry.offset("proc_ops"))?,
            kind: if entry.member("proc_fops").is_some() {
                TableKind::File
            } else {
                TableKind::Proc
            },
            source: entry.offset("seq_ops").ok(),
            sequences: ["proc_seq_ops", "proc_net_seq_ops"].map(symbol),
            singles: ["proc_single_ops", "proc_net_single_ops"].map(symbol),
            in_namespace: kernel.integer("net.proc_net").ok(),
        })
    }
}

impl EntryLayout {
    fn name(&self, look: &Look<'_>, entry: VirtAddr) -> Result<GuestText, ReadError> {
        let (place, is_pointer) = (entry + self.name.0, self.name.1);
        look.text(if is_pointer { look.follow(place)? } else { place }, MAX_NAME)
    }
}

impl Visitor<'_, '_> {
    pub(super) fn proc_tree(&mut self) -> Result<(), Fault> {
        let (look, layout) = (self.look, self.look.kernel.layout::<EntryLayout>()?);
        let root = |offset, member, expected| Place {
            expected: Some(expected),
            ..Place::new(layout.root + offset, Subject::Fixed("/proc"), member)
        };
        self.table(
            root(layout.operations, "proc_dir_ops", "proc_root_operations"),
            TableKind::File,
        )?;
        self.table(
            root(layout.inode_operations, "proc_iops", "proc_root_inode_operations"),
            TableKind::Inode,
        )?;
        let mut left = MAX_ENTRIES;
        let mut outcome = self.directory(layout, layout.root, 0, &mut left);
        if let Some(in_namespace) = layout.in_namespace {
            outcome = outcome.and(look.each_namespace(|net| {
                self.directory(layout, look.pointer(net, in_namespace)?, 0, &mut left)
            })?);
        }
        Ok(outcome?)
    }

    fn directory(
        &mut self,
        layout: &EntryLayout,
        directory: VirtAddr,
        depth: usize,
        left: &mut usize,
    ) -> Result<(), Damage> {
        let look = self.look;
        if depth > MAX_DEPTH {
            return Err(Damage::Ring(directory));
        }
        let mut pending = vec![(VirtAddr(0), look.pointer(directory, layout.children)?)];
        while let Some((from, node)) = pending.pop() {
            if node.is_null() {
                continue;
            }
            *left = left.checked_sub(1).ok_or(Damage::TooLong(MAX_ENTRIES))?;
            let entry = node - layout.node;
            if look.integer(entry, layout.node_parent)? & !COLOUR != from.0 {
                return Err(Damage::BrokenLink { from, to: node });
            }
            for branch in layout.branches {
                pending.push((node, look.pointer(entry, branch)?));
            }
            let place =
                |offset, member| Place::new(entry + offset, Subject::ProcEntry(entry), member);
            self.table(place(layout.inode_operations, "proc_iops"), TableKind::Inode)?;
            if look.integer(entry, layout.mode)? & FILE_TYPE == DIRECTORY {
                self.table(place(layout.operations, "proc_dir_ops"), TableKind::File)?;
                self.directory(layout, entry, depth + 1, left)?;
                continue;
            }
            let mut known = None;
            if depth == 0 {
                let name = layout.name(look, entry)?;
                let is_net = directory != layout.root;
                known = KNOWN.iter().find(|known| name == known.0 && known.2.is_some() == is_net);
            }
            let operations = Place {
                expected: known.map(|known| known.1),
                ..place(layout.operations, "proc_ops")
            };
            let operations = Some(self.table(operations, layout.kind)?);
            let Some(source) = layout.source else { continue };
            if layout.sequences.contains(&operations) {
                let source =
                    Place { expected: known.and_then(|known| known.2), ..place(source, "seq_ops") };
                self.table(source, TableKind::Seq)?;
            } else if layout.singles.contains(&operations) {
                self.callback(place(source, "single_show"))?;
            }
        }
        Ok(())
    }
}

impl Look<'_> {
    pub(super) fn proc_path(&self, entry: VirtAddr) -> String {
        let Ok(layout) = self.kernel.layout::<EntryLayout>() else { return "/proc".into() };
        let up = |&entry: &VirtAddr| self.pointer(entry, layout.parent).ok();
        let line = std::iter::successors(Some(entry), up)
            .take(MAX_DEPTH)
            .take_while(|&entry| entry != layout.root);
        let name = |entry| layout.name(self, entry).ok();
        let names: Vec<GuestText> = line.map_while(name).collect();
        names.iter().rev().fold("/proc".into(), |path, name| format!("{path}/{name}"))
    }
}
