//! `struct sock`, and those of its kinds that `/proc/net` lists.

mod state;
mod tables;

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use exoscope_memory::{ReadError, VirtAddr};
use exoscope_types::Integer;

pub use self::state::SocketState;
use crate::allowance::Allowance;
use crate::kernel::Layout;
use crate::{Damage, GuestText, Kernel, Look, Missing};

const AF_UNIX: u64 = 1;
const AF_INET: u64 = 2;
const AF_INET6: u64 = 10;
const AF_PACKET: u64 = 17;
const SOCK_RAW: u64 = 3;
const TCP_TIME_WAIT: u64 = 6;
const TCP_NEW_SYN_RECV: u64 = 12;
/// `UNIX_PATH_MAX`, which follows the two bytes of the family.
const MAX_UNIX_PATH: u64 = 108;
/// `IFNAMSIZ`.
const MAX_INTERFACE_NAME: usize = 16;
const MAX_INTERFACES: usize = 1 << 16;

/// What a socket speaks. The address of an Internet socket tells its version of IP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Protocol {
    /// TCP.
    Tcp,
    /// UDP.
    Udp,
    /// Bare IP packets. Its local port is the number of their protocol.
    Raw,
    /// Another protocol over IP, such as SCTP or the echoes of ICMP.
    OtherIp,
    /// Messages within the guest.
    Unix,
    /// Whole frames of a network interface.
    Packet,
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
            Self::Raw => "raw",
            Self::OtherIp => "ip",
            Self::Unix => "unix",
            Self::Packet => "packet",
        })
    }
}

/// One end of a socket. Text from the guest is escaped when it is displayed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Endpoint {
    /// It has no address.
    Unnamed,
    /// An address and a port, which are zero while it is not bound or connected.
    Ip(SocketAddr),
    /// A path, or an abstract name with `@` for each NUL.
    Unix(GuestText),
    /// An interface, or `*` for all, and the Ethernet type that it takes from there.
    Link(GuestText, u16),
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unnamed => Ok(()),
            Self::Ip(address) => address.fmt(f),
            Self::Unix(path) => path.fmt(f),
            Self::Link(interface, kind) => write!(f, "{interface}:{kind:#06x}"),
        }
    }
}

/// A socket.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Socket {
    /// What it speaks.
    pub protocol: Protocol,
    /// Its type: `stream`, `dgram`, `raw`, `seqpacket` or `other`.
    pub kind: &'static str,
    /// Its own end.
    pub local: Endpoint,
    /// The other end.
    pub remote: Endpoint,
    /// How far it is through its life.
    pub state: SocketState,
    /// Its inode's number, unless it is closed already or not yet accepted.
    pub inode: Option<u64>,
    /// The same of the other end of a Unix socket.
    pub peer_inode: Option<u64>,
    /// Its owner, if it has an inode.
    pub uid: Option<u32>,
    /// The number of its network namespace, as in `/proc/PID/ns/net`.
    pub namespace: u64,
    /// The address of its `struct sock`.
    pub address: u64,
}

impl Socket {
    /// Whether the kernel's tables should have it. A socket over IP joins them once it has a port.
    pub(crate) fn belongs_in_tables(&self) -> bool {
        match (self.protocol, &self.local) {
            (Protocol::Tcp, _) => self.state != SocketState::Unconnected,
            (Protocol::Udp | Protocol::OtherIp, Endpoint::Ip(local)) => local.port() != 0,
            _ => true,
        }
    }
}

struct SocketLayout {
    /// From a socket's inode back to its `struct socket`.
    inode: u64,
    inode_number: Integer,
    inode_uid: Integer,
    sock: Integer,
    socket: Integer,
    family: Integer,
    state: Integer,
    waiting_state: Integer,
    kind: Integer,
    protocol: Integer,
    namespace: Integer,
    namespace_number: Integer,
    local_port: Integer,
    remote_port: Integer,
    ipv4: [u64; 2],
    ipv6: Option<[u64; 2]>,
    /// These are absent where they are built as modules.
    unix: Option<UnixLayout>,
    packet: Option<PacketLayout>,
}

struct UnixLayout {
    address: Integer,
    peer: Integer,
    len: Integer,
    name: u64,
}

struct PacketLayout {
    interface: Integer,
    kind: Integer,
    interfaces: u64,
    link: u64,
    index: Integer,
    name: u64,
}

impl Layout for SocketLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let common = kernel.structure("sock_common")?;
        let ends =
            |local, remote| Ok::<_, Missing>([common.offset(local)?, common.offset(remote)?]);
        Ok(Self {
            inode: kernel.offset("socket_alloc.vfs_inode")?,
            inode_number: kernel.integer("socket_alloc.vfs_inode.i_ino")?,
            inode_uid: kernel.integer("socket_alloc.vfs_inode.i_uid")?,
            sock: kernel.integer("socket.sk")?,
            socket: kernel.integer("sock.sk_socket")?,
            family: common.integer("skc_family")?,
            state: common.integer("skc_state")?,
            waiting_state: kernel.integer("inet_timewait_sock.tw_substate")?,
            kind: kernel.member("sock.sk_type")?.bytes()?,
            protocol: kernel.member("sock.sk_protocol")?.bytes()?,
            namespace: common.integer("skc_net")?,
            namespace_number: kernel.namespace_number("net")?,
            local_port: common.integer("skc_num")?,
            remote_port: common.integer("skc_dport")?,
            ipv4: ends("skc_rcv_saddr", "skc_daddr")?,
            ipv6: ends("skc_v6_rcv_saddr", "skc_v6_daddr").ok(),
            unix: UnixLayout::resolve(kernel).ok(),
            packet: PacketLayout::resolve(kernel).ok(),
        })
    }
}

impl Layout for UnixLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        Ok(Self {
            address: kernel.integer("unix_sock.addr")?,
            peer: kernel.integer("unix_sock.peer")?,
            len: kernel.integer("unix_address.len")?,
            name: kernel.offset("unix_address.name")?,
        })
    }
}

impl Layout for PacketLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        Ok(Self {
            interface: kernel.integer("packet_sock.ifindex")?,
            kind: kernel.integer("packet_sock.num")?,
            interfaces: kernel.offset("net.dev_base_head")?,
            link: kernel.offset("net_device.dev_list")?,
            index: kernel.integer("net_device.ifindex")?,
            name: kernel.offset("net_device.name")?,
        })
    }
}

/// The sockets of a kernel, in one look.
pub struct Sockets<'l, 'a> {
    look: &'l Look<'a>,
    layout: &'l SocketLayout,
    allowance: Allowance,
}

impl<'a> Look<'a> {
    /// Its sockets, unless the kernel does not describe them.
    pub fn sockets(&self) -> Result<Sockets<'_, 'a>, Missing> {
        Ok(Sockets { look: self, layout: self.kernel.layout()?, allowance: Allowance::default() })
    }
}

impl Sockets<'_, '_> {
    /// The socket behind an open file's inode, if it is one of a kind that `/proc/net` would list.
    pub fn behind(&self, inode: VirtAddr) -> Result<Option<Socket>, Damage> {
        let (look, layout) = (self.look, self.layout);
        let socket = inode - layout.inode;
        // Any other inode has something else before it, and no `struct sock` that points back.
        let sock = look.pointer(socket, layout.sock).ok();
        match sock.filter(|&sock| look.pointer(sock, layout.socket) == Ok(socket)) {
            Some(sock) => Ok(self.read(sock)?.filter(Socket::belongs_in_tables)),
            None => Ok(None),
        }
    }

    fn read(&self, sock: VirtAddr) -> Result<Option<Socket>, Damage> {
        let (look, layout) = (self.look, self.layout);
        self.allowance.spend(1)?;
        let (family, state) =
            (look.integer(sock, layout.family)?, look.integer(sock, layout.state)?);
        // A connection that is half open, or has closed, is a `struct sock_common` and little more.
        let is_small = matches!(state, TCP_TIME_WAIT | TCP_NEW_SYN_RECV);
        let (kind, number, socket) = if is_small {
            (1, 6, VirtAddr(0))
        } else {
            let [kind, number, socket] = [layout.kind, layout.protocol, layout.socket]
                .map(|member| look.integer(sock, member));
            (kind?, number?, VirtAddr(socket?))
        };
        let protocol = match (family, kind, number) {
            (AF_UNIX, ..) => Protocol::Unix,
            (AF_PACKET, ..) => Protocol::Packet,
            (AF_INET | AF_INET6, SOCK_RAW, _) => Protocol::Raw,
            (AF_INET | AF_INET6, _, 6) => Protocol::Tcp,
            (AF_INET | AF_INET6, _, 17) => Protocol::Udp,
            (AF_INET | AF_INET6, ..) => Protocol::OtherIp,
            _ => return Ok(None),
        };
        let namespace = look.pointer(sock, layout.namespace)?;
        let peer = match (protocol, &layout.unix) {
            (Protocol::Unix, Some(unix)) => Some(look.pointer(sock, unix.peer)?),
            _ => None,
        };
        let peer = peer.filter(|peer| !peer.is_null());
        let [local, remote] = match protocol {
            Protocol::Unix => [self.unix_end(Some(sock))?, self.unix_end(peer)?],
            Protocol::Packet => [self.link_end(sock, namespace)?, Endpoint::Unnamed],
            _ => self.ip_ends(sock, family)?,
        };
        let state =
            if state == TCP_TIME_WAIT { look.integer(sock, layout.waiting_state)? } else { state };
        let of_inode = |socket: VirtAddr, member| {
            (!socket.is_null()).then(|| look.integer(socket, member)).transpose()
        };
        let peer_socket = peer.map_or(Ok(VirtAddr(0)), |peer| look.pointer(peer, layout.socket))?;
        Ok(Some(Socket {
            protocol,
            kind: match kind {
                1 => "stream",
                2 => "dgram",
                SOCK_RAW => "raw",
                5 => "seqpacket",
                _ => "other",
            },
            local,
            remote,
            state: SocketState::new(state),
            inode: of_inode(socket, layout.inode_number)?,
            peer_inode: of_inode(peer_socket, layout.inode_number)?,
            uid: of_inode(socket, layout.inode_uid)?.map(|uid| uid as u32),
            namespace: look.integer(namespace, layout.namespace_number)?,
            address: sock.0,
        }))
    }

    fn ip_ends(&self, sock: VirtAddr, family: u64) -> Result<[Endpoint; 2], ReadError> {
        let (look, layout) = (self.look, self.layout);
        let address = |end: usize| match layout.ipv6.filter(|_| family == AF_INET6) {
            Some(ipv6) => {
                let mut bytes = [0; 16];
                look.space.read(sock + ipv6[end], &mut bytes).map(|()| IpAddr::from(bytes))
            }
            None => look
                .space
                .word::<u32>(sock + layout.ipv4[end])
                .map(|word| word.to_le_bytes().into()),
        };
        let local_port = look.integer(sock, layout.local_port)? as u16;
        let remote_port = (look.integer(sock, layout.remote_port)? as u16).swap_bytes();
        Ok([(address(0)?, local_port), (address(1)?, remote_port)]
            .map(|end| Endpoint::Ip(end.into())))
    }

    fn unix_end(&self, sock: Option<VirtAddr>) -> Result<Endpoint, ReadError> {
        let look = self.look;
        let (Some(sock), Some(layout)) = (sock, &self.layout.unix) else {
            return Ok(Endpoint::Unnamed);
        };
        let address = look.pointer(sock, layout.address)?;
        if address.is_null() {
            return Ok(Endpoint::Unnamed);
        }
        let len = look.integer(address, layout.len)?.saturating_sub(2).min(MAX_UNIX_PATH);
        let mut path = vec![0; len as usize];
        look.space.read(address + layout.name + 2, &mut path)?;
        if path.first() == Some(&0) {
            path.iter_mut().filter(|byte| **byte == 0).for_each(|byte| *byte = b'@');
        }
        Ok(Endpoint::Unix(GuestText::from_c(&path)))
    }

    fn link_end(&self, sock: VirtAddr, namespace: VirtAddr) -> Result<Endpoint, Damage> {
        let look = self.look;
        let Some(layout) = &self.layout.packet else { return Ok(Endpoint::Unnamed) };
        let index = look.signed(sock, layout.interface)?;
        let mut name = GuestText::from(if index == 0 { "*" } else { "?" });
        if index > 0 {
            look.each_listed(
                namespace + layout.interfaces,
                layout.link,
                MAX_INTERFACES,
                |device| {
                    self.allowance.spend(1)?;
                    if look.signed(device, layout.index)? == index {
                        name = look.text(device + layout.name, MAX_INTERFACE_NAME)?;
                    }
                    Ok(())
                },
            )?;
        }
        Ok(Endpoint::Link(name, (look.integer(sock, layout.kind)? as u16).swap_bytes()))
    }
}
