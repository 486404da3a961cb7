//! The hash tables from which `/proc/net` is made. They hold sockets that no process has, too.

use exoscope_memory::{PAGE_SIZE, VirtAddr};
use exoscope_types::Integer;
use foldhash::HashSet;

use super::{Socket, Sockets};
use crate::kernel::Layout;
use crate::look::little_endian;
use crate::{Damage, Kernel, Missing, Walk};

const MAX_SOCKETS: usize = 1 << 20;
/// Linux gives TCP 524,288 unless it is told otherwise.
const MAX_BUCKETS: u64 = 1 << 24;
/// `UNIX_HASH_SIZE`.
const UNIX_BUCKETS: u64 = 512;

/// One kind of table: how to find it from a namespace, and its buckets from it.
struct Table {
    home: Home,
    /// The pointer to the buckets, unless they lie at the table's own address.
    buckets: Option<Integer>,
    count: Count,
    stride: u64,
    /// Where a bucket has the head of its chain.
    head: u64,
}

#[derive(Clone, Copy)]
enum Home {
    Global(VirtAddr),
    InNamespace(u64),
    BehindNamespace(Integer),
}

enum Count {
    Fixed(u64),
    Mask(Integer),
}

struct TablesLayout {
    link: u64,
    tables: Vec<Table>,
}

impl Layout for TablesLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let symbols = &kernel.symbols;
        let own_or = |path, symbol| match kernel.integer(path) {
            Ok(pointer) => Ok(Home::BehindNamespace(pointer)),
            Err(_) => symbols.require(symbol).map(Home::Global),
        };
        let masked = |home, buckets, mask, head| -> Result<Table, Missing> {
            let buckets = kernel.member(buckets)?;
            let bucket = buckets.pointee()?;
            Ok(Table {
                home,
                buckets: Some(buckets.integer()?),
                count: Count::Mask(kernel.integer(mask)?),
                stride: bucket.size(),
                head: bucket.offset(head)?,
            })
        };
        let plain = |home, count| Table {
            home,
            buckets: None,
            count: Count::Fixed(count),
            stride: kernel.word(),
            head: 0,
        };

        // A namespace may have its own tables of TCP from Linux 6.1, and of UDP from 6.2.
        let tcp = own_or("net.ipv4.tcp_death_row.hashinfo", "tcp_hashinfo")?;
        let udp = own_or("net.ipv4.udp_table", "udp_table")?;
        // Linux 5.19 dropped the first of the two tables of listeners.
        let listeners = match kernel.member("inet_hashinfo.listening_hash") {
            Ok(buckets) => {
                let buckets = buckets.array()?;
                let first = buckets.element(0)?;
                let head = first.require("nulls_head").or_else(|_| first.require("head"))?.offset();
                Table { stride: buckets.stride, head, ..plain(tcp, buckets.len) }
            }
            Err(_) => {
                masked(tcp, "inet_hashinfo.lhash2", "inet_hashinfo.lhash2_mask", "nulls_head")?
            }
        };
        let mut tables = vec![
            listeners,
            masked(tcp, "inet_hashinfo.ehash", "inet_hashinfo.ehash_mask", "chain")?,
            masked(udp, "udp_table.hash", "udp_table.mask", "head")?,
        ];
        // Before Linux 3.13, connections that have closed had chains of their own.
        tables.extend(masked(tcp, "inet_hashinfo.ehash", "inet_hashinfo.ehash_mask", "twchain"));
        // The rest may be a module's. Their sockets are then found through their processes alone.
        let raw = kernel.member("raw_hashinfo.ht")?;
        let raw_count = raw.array()?.len;
        for table in
            ["raw_v4_hashinfo", "raw_v6_hashinfo"].iter().filter_map(|name| symbols.address(name))
        {
            tables.push(plain(Home::Global(table + raw.offset()), raw_count));
        }
        // Linux 6.0 gave each namespace its own table of Unix sockets.
        let unix = own_or("net.unx.table.buckets", "unix_socket_table");
        tables.extend(unix.map(|home| plain(home, UNIX_BUCKETS)));
        let packet = kernel.offset("net.packet.sklist");
        tables.extend(packet.map(|offset| plain(Home::InNamespace(offset), 1)));
        Ok(Self { link: kernel.offset("sock_common.skc_node")?, tables })
    }
}

impl Sockets<'_, '_> {
    /// The sockets in the tables of every network namespace. A damaged chain spares the others.
    pub fn list(&self) -> Result<Walk<Socket>, Missing> {
        let (look, layout) = (self.look, self.look.kernel.layout::<TablesLayout>()?);
        let mut namespaces = Vec::new();
        let listed = look.each_namespace(|net| {
            namespaces.push(net);
            Ok(())
        })?;
        Ok(Walk::gather(|items| {
            let (mut tables_seen, mut seen) = (HashSet::default(), HashSet::default());
            let mut add = |node: VirtAddr| {
                if seen.len() >= MAX_SOCKETS {
                    return Err(Damage::TooLong(MAX_SOCKETS));
                }
                // A socket that moves takes the walk into a chain that it may have read before.
                self.allowance.spend(1)?;
                if seen.insert(node) {
                    items.extend(self.read(node - layout.link)?);
                }
                Ok(node_or_end(look.long(node)?))
            };
            let mut outcome = Ok(());
            for net in namespaces {
                for (kind, table) in layout.tables.iter().enumerate() {
                    let home = match table.home {
                        Home::Global(address) => address,
                        Home::InNamespace(offset) => net + offset,
                        Home::BehindNamespace(pointer) => look.pointer(net, pointer)?,
                    };
                    if !home.is_null() && tables_seen.insert((kind, home)) {
                        outcome = outcome.and(self.each_chain(table, home, &mut add));
                    }
                }
            }
            listed.and(outcome)
        }))
    }

    fn each_chain(
        &self,
        table: &Table,
        home: VirtAddr,
        visit: &mut impl FnMut(VirtAddr) -> Result<VirtAddr, Damage>,
    ) -> Result<(), Damage> {
        let look = self.look;
        let first = table.buckets.map_or(Ok(home), |pointer| look.pointer(home, pointer))?;
        let count = match table.count {
            Count::Fixed(count) => count,
            Count::Mask(mask) => look.integer(home, mask)?.saturating_add(1),
        };
        if count > MAX_BUCKETS || !(look.kernel.word()..=PAGE_SIZE).contains(&table.stride) {
            return Err(Damage::Malformed(home));
        }
        // Most buckets are empty, so they are copied a page at a time.
        let (per_page, mut page, mut outcome) =
            (PAGE_SIZE / table.stride, [0; PAGE_SIZE as usize], Ok(()));
        for bucket in (0..count).step_by(per_page as usize) {
            self.allowance.spend(16)?;
            let bytes = &mut page[..((per_page.min(count - bucket) - 1) * table.stride
                + look.kernel.word()) as usize];
            look.space.read(first + table.head + bucket * table.stride, bytes)?;
            for head in bytes.chunks(table.stride as usize) {
                let node = node_or_end(little_endian(&head[..look.kernel.word() as usize]));
                outcome = outcome.and(look.each_chained(node, MAX_SOCKETS, &mut *visit));
            }
        }
        outcome
    }
}

/// Some chains end in an odd number that names their bucket.
fn node_or_end(link: u64) -> VirtAddr {
    VirtAddr(if link.is_multiple_of(2) { link } else { 0 })
}
