//! The kinds of table, and the well-known ones whose contents have not changed since Linux 5.10.

use std::ops::Range;

use exoscope_memory::VirtAddr;
use foldhash::HashMap;

use super::{Subject, Visitor};
use crate::hooks::Fault;
use crate::kernel::Layout;
use crate::{GuestText, Kernel, Missing};

#[derive(Clone, Copy)]
pub(super) enum TableKind {
    File,
    Inode,
    Super,
    Seq,
    Proc,
    Protocol,
    Socket,
    Family,
    Packet,
    Packet6,
    Terminal,
    Discipline,
    Format,
}

/// In the order of [`TableKind`].
const STRUCTURES: [&str; 13] = [
    "file_operations",
    "inode_operations",
    "super_operations",
    "seq_operations",
    "proc_ops",
    "proto",
    "proto_ops",
    "net_proto_family",
    "net_protocol",
    "inet6_protocol",
    "tty_operations",
    "tty_ldisc_ops",
    "linux_binfmt",
];

/// Members, each with the function that it holds.
type Contents = &'static [(&'static str, &'static str)];

#[rustfmt::skip]
const KNOWN: &[(&str, TableKind, Contents)] = {
    use TableKind::*;
    &[
        ("proc_root_operations", File, &[("iterate_shared", "proc_root_readdir")]),
        ("proc_root_inode_operations", Inode, &[("lookup", "proc_root_lookup"), ("getattr", "proc_root_getattr")]),
        ("proc_dir_operations", File, &[("iterate_shared", "proc_readdir")]),
        ("proc_dir_inode_operations", Inode, &[("lookup", "proc_lookup")]),
        ("proc_tgid_base_operations", File, &[("iterate_shared", "proc_tgid_base_readdir")]),
        ("proc_tgid_base_inode_operations", Inode, &[("lookup", "proc_tgid_base_lookup")]),
        ("proc_task_operations", File, &[("iterate_shared", "proc_task_readdir")]),
        ("proc_fd_operations", File, &[]),
        ("proc_net_operations", File, &[("iterate_shared", "proc_tgid_net_readdir")]),
        ("proc_net_inode_operations", Inode, &[("lookup", "proc_tgid_net_lookup")]),
        ("proc_reg_file_ops", File, &[("read", "proc_reg_read"), ("open", "proc_reg_open")]),
        ("proc_iter_file_ops", File, &[("read_iter", "proc_reg_read_iter"), ("open", "proc_reg_open")]),
        ("proc_single_file_operations", File, &[("open", "proc_single_open")]),
        ("proc_pid_cmdline_ops", File, &[("read", "proc_pid_cmdline_read")]),
        ("proc_pid_maps_operations", File, &[("open", "pid_maps_open")]),
        ("proc_mounts_operations", File, &[("open", "mounts_open")]),
        ("proc_net_seq_ops", Proc, &[("proc_open", "seq_open_net")]),
        ("modules_proc_ops", Proc, &[("proc_open", "modules_open")]),
        ("kallsyms_proc_ops", Proc, &[("proc_open", "kallsyms_open")]),
        ("modules_op", Seq, &[("show", "m_show")]),
        ("kallsyms_op", Seq, &[("show", "s_show")]),
        ("tcp4_seq_ops", Seq, &[("show", "tcp4_seq_show"), ("start", "tcp_seq_start"), ("next", "tcp_seq_next")]),
        ("tcp6_seq_ops", Seq, &[("show", "tcp6_seq_show"), ("start", "tcp_seq_start"), ("next", "tcp_seq_next")]),
        ("udp_seq_ops", Seq, &[("show", "udp4_seq_show"), ("start", "udp_seq_start"), ("next", "udp_seq_next")]),
        ("udp6_seq_ops", Seq, &[("show", "udp6_seq_show"), ("start", "udp_seq_start"), ("next", "udp_seq_next")]),
        ("raw_seq_ops", Seq, &[("show", "raw_seq_show")]),
        ("unix_seq_ops", Seq, &[("show", "unix_seq_show")]),
        ("packet_seq_ops", Seq, &[("show", "packet_seq_show")]),
        ("kernfs_dir_fops", File, &[("iterate_shared", "kernfs_fop_readdir")]),
        ("simple_dir_operations", File, &[("iterate_shared", "dcache_readdir")]),
        ("socket_file_ops", File, &[("read_iter", "sock_read_iter"), ("unlocked_ioctl", "sock_ioctl")]),
        ("tty_fops", File, &[("read_iter", "tty_read"), ("unlocked_ioctl", "tty_ioctl")]),
        ("kmsg_fops", File, &[("read", "devkmsg_read")]),
        ("null_fops", File, &[("write", "write_null")]),
        ("random_fops", File, &[("read_iter", "random_read_iter")]),
        ("urandom_fops", File, &[("read_iter", "urandom_read_iter")]),
        ("tcp_prot", Protocol, &[("recvmsg", "tcp_recvmsg"), ("sendmsg", "tcp_sendmsg"), ("connect", "tcp_v4_connect"), ("accept", "inet_csk_accept")]),
        ("udp_prot", Protocol, &[("recvmsg", "udp_recvmsg"), ("sendmsg", "udp_sendmsg")]),
        ("inet_stream_ops", Socket, &[("recvmsg", "inet_recvmsg"), ("accept", "inet_accept"), ("ioctl", "inet_ioctl")]),
        ("inet_dgram_ops", Socket, &[("recvmsg", "inet_recvmsg"), ("ioctl", "inet_ioctl")]),
        ("inet_sockraw_ops", Socket, &[("recvmsg", "inet_recvmsg")]),
        ("inet6_stream_ops", Socket, &[("accept", "inet_accept")]),
        ("inet6_dgram_ops", Socket, &[]),
        ("unix_stream_ops", Socket, &[("recvmsg", "unix_stream_recvmsg")]),
        ("netlink_ops", Socket, &[("recvmsg", "netlink_recvmsg")]),
        ("packet_ops", Socket, &[("recvmsg", "packet_recvmsg")]),
        ("inet_family_ops", Family, &[("create", "inet_create")]),
        ("icmp_protocol", Packet, &[("handler", "icmp_rcv")]),
        ("icmpv6_protocol", Packet6, &[("handler", "icmpv6_rcv")]),
        ("n_tty_ops", Discipline, &[("read", "n_tty_read"), ("write", "n_tty_write"), ("receive_buf", "n_tty_receive_buf"), ("receive_buf2", "n_tty_receive_buf2")]),
        ("elf_format", Format, &[("load_binary", "load_elf_binary")]),
        ("script_format", Format, &[("load_binary", "load_script")]),
    ]
};

#[derive(Default)]
pub(super) struct TableLayout {
    /// The name and offset of each member that points at a function.
    pub functions: Vec<(String, u64)>,
    pub span: Range<u64>,
}

pub(super) struct Tables {
    layouts: Vec<TableLayout>,
    known: HashMap<VirtAddr, &'static (&'static str, TableKind, Contents)>,
}

impl Layout for Tables {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let layout = |name| -> Result<TableLayout, Missing> {
            let structure = kernel.structure(name)?;
            let functions = structure.members().filter(|(_, member)| member.is_function_pointer());
            let entry = |(name, member): (&[u8], exoscope_types::Member<'_>)| {
                (GuestText::from(name).to_string(), member.offset())
            };
            Ok(TableLayout { functions: functions.map(entry).collect(), span: 0..structure.size() })
        };
        layout(STRUCTURES[0])?;
        Ok(Self {
            // A kernel with no network or no terminals has neither their types nor their lists.
            layouts: STRUCTURES.into_iter().map(|name| layout(name).unwrap_or_default()).collect(),
            known: KNOWN
                .iter()
                .filter_map(|table| Some((kernel.symbols.address(table.0)?, table)))
                .collect(),
        })
    }
}

impl Tables {
    pub fn layout(&self, kind: TableKind) -> &TableLayout {
        &self.layouts[kind as usize]
    }

    pub fn known(&self, table: VirtAddr) -> Option<Contents> {
        self.known.get(&table).map(|table| table.2)
    }
}

impl Visitor<'_, '_> {
    pub(super) fn known_tables(&mut self) -> Result<(), Fault> {
        for (&address, &&(name, kind, _)) in &self.tables.known {
            self.operations(address, kind, Subject::Fixed(name))?;
        }
        Ok(())
    }
}
