//! Protocols, the handlers of packets, and netfilter's hooks.

use exoscope_memory::VirtAddr;
use exoscope_types::Integer;

use super::tables::TableKind;
use super::{MAX_ENTRIES, Place, Subject, Visitor};
use crate::hooks::Fault;
use crate::kernel::Layout;
use crate::{Damage, Kernel, Missing};

/// `MAX_INET_PROTOS`, `PTYPE_HASH_SIZE`, and more than `NPROTO`.
const IP_PROTOCOLS: u64 = 256;
const PACKET_BUCKETS: u64 = 16;
const MAX_FAMILIES: u64 = 64;
/// `MAX_HOOK_COUNT`.
const MAX_FILTERS: u64 = 1024;
/// An empty set counts as one, and each namespace has some twenty.
const MAX_FILTERS_IN_ALL: usize = 4 * MAX_ENTRIES;

struct ProtocolLayout {
    head: VirtAddr,
    link: u64,
    name: u64,
    families: VirtAddr,
    family_count: u64,
    /// The arrays of IPv4's and IPv6's protocols, each with its number for ICMP.
    ip: Vec<(VirtAddr, TableKind, u64)>,
}

impl Layout for ProtocolLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let families = kernel.symbols.require("net_families")?;
        let room = kernel.symbols.after(families).map_or(0, |end| (end - families) / kernel.word());
        let ipv6 = kernel
            .symbols
            .address("inet6_protos")
            .filter(|_| kernel.symbols.address("icmpv6_rcv").is_some());
        let ipv6 = ipv6.map(|array| (array, TableKind::Packet6, 58));
        Ok(Self {
            head: kernel.symbols.require("proto_list")?,
            link: kernel.offset("proto.node")?,
            name: kernel.offset("proto.name")?,
            families,
            family_count: room.min(MAX_FAMILIES),
            ip: [(kernel.symbols.require("inet_protos")?, TableKind::Packet, 1)]
                .into_iter()
                .chain(ipv6)
                .collect(),
        })
    }
}

struct PacketLayout {
    /// The lists of those that want one type of packet, and of those that want all.
    heads: Vec<VirtAddr>,
    /// From Linux 6.15, each namespace has its own.
    in_namespace: Vec<u64>,
    link: u64,
    function: u64,
}

impl Layout for PacketLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let (base, step) =
            (kernel.symbols.require("ptype_base")?, kernel.structure("list_head")?.size());
        let hot = || {
            Some(
                kernel.symbols.address("net_hotdata")?
                    + kernel.offset("net_hotdata.ptype_all").ok()?,
            )
        };
        let all = kernel.symbols.address("ptype_all").or_else(hot);
        Ok(Self {
            heads: (0..PACKET_BUCKETS).map(|bucket| base + bucket * step).chain(all).collect(),
            in_namespace: ["net.ptype_all", "net.ptype_specific"]
                .into_iter()
                .filter_map(|path| kernel.offset(path).ok())
                .collect(),
            link: kernel.offset("packet_type.list")?,
            function: kernel.offset("packet_type.func")?,
        })
    }
}

/// The offset of a pointer to a set of hooks, with its family and its place.
type Set = (u64, &'static str, &'static str);

struct FilterLayout {
    /// Those of a namespace.
    sets: Vec<Set>,
    /// The same in a device.
    device_sets: Vec<Set>,
    devices: u64,
    device_link: u64,
    count: Integer,
    first: u64,
    stride: u64,
}

impl Layout for FilterLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        const IP: &[&str] = &["prerouting", "input", "forward", "output", "postrouting"];
        const FAMILIES: [(&str, &str, &[&str]); 4] = [
            ("ipv4", "an IPv4 netfilter hook", IP),
            ("ipv6", "an IPv6 netfilter hook", IP),
            ("bridge", "a bridge netfilter hook", IP),
            ("arp", "an ARP netfilter hook", &["input", "output", "forward"]),
        ];
        kernel.symbols.address("nf_hook_slow").ok_or(Missing::Mechanism("netfilter"))?;
        kernel.member("net.nf.hooks_ipv4")?;
        let mut sets = Vec::new();
        for (family, words, places) in FAMILIES {
            let Ok(array) = kernel.member(&format!("net.nf.hooks_{family}")) else { continue };
            for (index, &place) in (0..).zip(places) {
                sets.push((array.array()?.element(index)?.offset(), words, place));
            }
        }
        let hooks = kernel.member("nf_hook_entries.hooks")?.array()?;
        let in_device = |place| {
            let offset = kernel.offset(&format!("net_device.nf_hooks_{place}")).ok()?;
            Some((offset, "a device's netfilter hook", place))
        };
        Ok(Self {
            sets,
            device_sets: ["ingress", "egress"].into_iter().filter_map(in_device).collect(),
            devices: kernel.offset("net.dev_base_head")?,
            device_link: kernel.offset("net_device.dev_list")?,
            count: kernel.integer("nf_hook_entries.num_hook_entries")?,
            first: hooks.element(0)?.require("hook")?.offset(),
            stride: hooks.stride,
        })
    }
}

impl Visitor<'_, '_> {
    pub(super) fn protocols(&mut self) -> Result<(), Fault> {
        let (look, layout) = (self.look, self.look.kernel.layout::<ProtocolLayout>()?);
        // An array that any module may fill is like the heap.
        let entry = |array: VirtAddr, index: u64, words| Place {
            host: VirtAddr(0),
            ..Place::new(look.slot(array, index), Subject::Fixed(words), "entry")
        };
        for index in 0..layout.family_count {
            self.table(entry(layout.families, index, "an address family"), TableKind::Family)?;
        }
        for &(array, kind, icmp) in &layout.ip {
            for index in 0..IP_PROTOCOLS {
                // ICMP, TCP and UDP are built in.
                let host = if [icmp, 6, 17].contains(&index) { array } else { VirtAddr(0) };
                self.table(Place { host, ..entry(array, index, "an IP protocol") }, kind)?;
            }
        }
        Ok(look.each_listed(layout.head, layout.link, MAX_ENTRIES, |protocol| {
            Ok(self.operations(
                protocol,
                TableKind::Protocol,
                Subject::Named("protocol", protocol + layout.name),
            )?)
        })?)
    }

    pub(super) fn packet_handlers(&mut self) -> Result<(), Fault> {
        let (look, layout) = (self.look, self.look.kernel.layout::<PacketLayout>()?);
        let mut heads = layout.heads.clone();
        look.each_namespace(|net| {
            heads.extend(layout.in_namespace.iter().map(|&offset| net + offset));
            Ok(())
        })??;
        let mut left = MAX_ENTRIES;
        for head in heads {
            look.each_listed(head, layout.link, left, |handler| {
                left -= 1;
                Ok(self.callback(Place::new(
                    handler + layout.function,
                    Subject::Fixed("a handler of packets"),
                    "func",
                ))?)
            })?;
        }
        Ok(())
    }

    pub(super) fn netfilter_hooks(&mut self) -> Result<(), Fault> {
        let (look, layout) = (self.look, self.look.kernel.layout::<FilterLayout>()?);
        let mut left = MAX_FILTERS_IN_ALL as u64;
        let mut visit = |holder: VirtAddr, sets: &[Set]| {
            for &(offset, words, place) in sets {
                let set = look.follow(holder + offset)?;
                let count = if set.is_null() {
                    0
                } else {
                    look.integer(set, layout.count)?.min(MAX_FILTERS)
                };
                left = left.checked_sub(count.max(1)).ok_or(Damage::TooLong(MAX_FILTERS_IN_ALL))?;
                for index in 0..count {
                    self.callback(Place::new(
                        set + layout.first + index * layout.stride,
                        Subject::Fixed(words),
                        place,
                    ))?;
                }
            }
            Ok(())
        };
        Ok(look.each_namespace(|net| {
            visit(net, &layout.sets)?;
            look.each_listed(net + layout.devices, layout.device_link, MAX_ENTRIES, |device| {
                visit(device, &layout.device_sets)
            })
        })??)
    }
}
