//! ftrace: its record of each function's entry, and who has asked to be called there.

use exoscope_memory::{ReadError, VirtAddr};
use exoscope_types::Integer;
use foldhash::HashMap;

use crate::kernel::Layout;
use crate::look::little_endian;
use crate::{Damage, Kernel, Look, Missing, Walk};

/// A kernel with all its modules has some 300,000 functions.
const MAX_RECORDS: usize = 1 << 21;
const MAX_OPS: usize = 1 << 16;
const MAX_HASH_BITS: u64 = 16;
/// `FTRACE_FL_ENABLED`, whose enumeration has no name.
const RECORD_ENABLED: u64 = 1 << 31;
/// `FTRACE_OPS_FL_IPMODIFY`.
const MODIFIES_IP: u64 = 1 << 12;
/// A direct trampoline that is jumped to, and not called, has the first bit set or the second cleared.
const JUMPS: u64 = 1;
const KERNEL_HALF: u64 = 1 << 63;

/// A `struct ftrace_ops`: one user of ftrace.
#[derive(Clone, Debug)]
pub struct FtraceOps {
    /// Where it lies.
    pub address: VirtAddr,
    /// The function that it has called.
    pub handler: VirtAddr,
    /// The code that was made to call it, with its size.
    pub trampoline: (VirtAddr, u64),
    /// Whether it has said that it sends callers elsewhere.
    pub redirects: bool,
}

/// What ftrace's records allow at its sites.
#[derive(Default)]
pub struct FtraceState {
    /// The sites that are switched on, in order.
    pub enabled: Vec<VirtAddr>,
    /// Its users.
    pub ops: Vec<FtraceOps>,
    /// The sites that lead straight to somebody's own trampoline.
    pub direct: HashMap<VirtAddr, VirtAddr>,
}

struct RecordLayout {
    first: VirtAddr,
    next: Integer,
    records: Integer,
    count: Integer,
    size: usize,
    site: usize,
    flags: usize,
    enabled: u64,
}

impl Layout for RecordLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let first = kernel.symbols.require("ftrace_pages_start")?;
        let site = kernel.offset("dyn_ftrace.ip")?.min(64) as usize;
        let flags = kernel.offset("dyn_ftrace.flags")?.min(64) as usize;
        Ok(Self {
            first,
            next: kernel.integer("ftrace_page.next")?,
            records: kernel.integer("ftrace_page.records")?,
            count: kernel.integer("ftrace_page.index")?,
            size: (kernel.structure("dyn_ftrace")?.size() as usize)
                .clamp(site.max(flags) + kernel.word() as usize, 128),
            site,
            flags,
            enabled: if kernel.is_before((3, 17)) { RECORD_ENABLED >> 2 } else { RECORD_ENABLED },
        })
    }
}

struct OpsLayout {
    first: VirtAddr,
    end: VirtAddr,
    next: Integer,
    handler: Integer,
    saved_handler: Integer,
    flags: Integer,
    /// Linux 3.19 began to make one, and this is its size.
    trampoline: Option<(Integer, Integer)>,
    /// The list that holds a trampoline for as long as it exists, and its link.
    trampolines: Option<(VirtAddr, u64)>,
    /// Before Linux 3.17 it has its filter in itself.
    hashes: Option<Integer>,
    filter: Integer,
    hash_bits: Integer,
    hash_count: Integer,
    buckets: Integer,
    entry_site: Integer,
    modifies_ip: u64,
    /// `direct_functions`, and the trampoline of each of its entries.
    direct: Option<(VirtAddr, Integer)>,
}

impl Layout for OpsLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let symbols = &kernel.symbols;
        Ok(Self {
            first: symbols.require("ftrace_ops_list")?,
            end: symbols.require("ftrace_list_end")?,
            next: kernel.integer("ftrace_ops.next")?,
            handler: kernel.integer("ftrace_ops.func")?,
            saved_handler: kernel
                .integer("ftrace_ops.saved_func")
                .or_else(|_| kernel.integer("ftrace_ops.func"))?,
            flags: kernel.integer("ftrace_ops.flags")?,
            trampoline: (kernel.integer("ftrace_ops.trampoline").ok())
                .zip(kernel.integer("ftrace_ops.trampoline_size").ok()),
            trampolines: (symbols.address("ftrace_ops_trampoline_list"))
                .zip(kernel.offset("ftrace_ops.list").ok()),
            hashes: kernel.integer("ftrace_ops.func_hash").ok(),
            filter: kernel
                .integer_among(&["ftrace_ops.filter_hash", "ftrace_ops_hash.filter_hash"])?,
            hash_bits: kernel.integer("ftrace_hash.size_bits")?,
            hash_count: kernel.integer("ftrace_hash.count")?,
            buckets: kernel.integer("ftrace_hash.buckets")?,
            // Before Linux 4.15 another flag came before it.
            modifies_ip: if kernel.is_before((4, 15)) { MODIFIES_IP << 1 } else { MODIFIES_IP },
            entry_site: kernel.integer("ftrace_func_entry.ip")?,
            direct: (symbols.address("direct_functions"))
                .zip(kernel.integer("ftrace_func_entry.direct").ok()),
        })
    }
}

impl Look<'_> {
    /// The site at the entry of each function that ftrace knows, in order, and whether it is on.
    pub fn ftrace_sites(&self) -> Result<Walk<(VirtAddr, bool)>, Missing> {
        let layout = self.kernel.layout::<RecordLayout>()?;
        let mut bytes = Vec::new();
        let mut walk = Walk::gather(|sites| {
            self.each_chained(self.follow(layout.first)?, MAX_OPS, |page| {
                let count = self.integer(page, layout.count)? as usize;
                if count > MAX_RECORDS - sites.len() {
                    return Err(Damage::TooLong(MAX_RECORDS));
                }
                bytes.resize(count * layout.size, 0);
                self.space.read(self.pointer(page, layout.records)?, &mut bytes)?;
                sites.extend(bytes.chunks_exact(layout.size).map(|record| {
                    let word =
                        |at: usize| little_endian(&record[at..][..self.kernel.word() as usize]);
                    (VirtAddr(word(layout.site)), word(layout.flags) & layout.enabled != 0)
                }));
                Ok(self.pointer(page, layout.next)?)
            })
        });
        walk.items.sort();
        Ok(walk)
    }

    /// The users of ftrace that are registered.
    pub fn ftrace_ops(&self) -> Result<Walk<FtraceOps>, Missing> {
        let layout = self.kernel.layout::<OpsLayout>()?;
        let unless_end = |ops| if ops == layout.end { VirtAddr(0) } else { ops };
        Ok(Walk::gather(|all| {
            self.each_chained(unless_end(self.follow(layout.first)?), MAX_OPS, |ops| {
                all.push(self.read_ops(layout, ops)?);
                Ok(unless_end(self.pointer(ops, layout.next)?))
            })
        }))
    }

    /// Those that have a trampoline, which one that is being removed keeps for a while.
    pub(super) fn ftrace_trampolines(&self) -> Result<Walk<FtraceOps>, Missing> {
        let layout = self.kernel.layout::<OpsLayout>()?;
        let Some((head, link)) = layout.trampolines else { return self.ftrace_ops() };
        Ok(Walk::gather(|all| {
            self.each_listed(head, link, MAX_OPS, |ops| {
                all.push(self.read_ops(layout, ops)?);
                Ok(())
            })
        }))
    }

    /// The sites that a user has asked for, or nothing if it wants every function.
    pub(crate) fn ftrace_filter(&self, ops: &FtraceOps) -> Result<Walk<VirtAddr>, Missing> {
        let layout = self.kernel.layout::<OpsLayout>()?;
        Ok(Walk::gather(|sites| {
            let hashes = layout
                .hashes
                .map_or(Ok(ops.address), |hashes| self.pointer(ops.address, hashes))?;
            let hash = self.pointer(hashes, layout.filter)?;
            self.each_entry(layout, hash, |entry| {
                sites.push(self.pointer(entry, layout.entry_site)?);
                Ok(())
            })
        }))
    }

    /// Each site that leads straight to a trampoline of somebody's own, with that trampoline.
    pub(crate) fn ftrace_direct(&self) -> Result<Walk<(VirtAddr, VirtAddr)>, Missing> {
        let layout = self.kernel.layout::<OpsLayout>()?;
        Ok(Walk::gather(|all| {
            let Some((hash, target)) = layout.direct else { return Ok(()) };
            self.each_entry(layout, self.follow(hash)?, |entry| {
                let target =
                    self.kernel.wrap(VirtAddr(self.integer(entry, target)? & !JUMPS | KERNEL_HALF));
                all.push((self.pointer(entry, layout.entry_site)?, target));
                Ok(())
            })
        }))
    }

    /// As much of ftrace's records as can be read. A kernel without ftrace has none.
    pub fn ftrace_state(&self) -> FtraceState {
        let read = || -> Result<FtraceState, Missing> {
            let sites = self.ftrace_sites()?.items.into_iter();
            Ok(FtraceState {
                enabled: sites.filter_map(|(site, is_on)| is_on.then_some(site)).collect(),
                ops: self.ftrace_ops()?.items,
                direct: self.ftrace_direct()?.items.into_iter().collect(),
            })
        };
        read().unwrap_or_default()
    }

    /// The addresses by which ftrace's users and the kprobes excuse a change of code.
    pub fn hook_records(&self) -> Vec<VirtAddr> {
        let ops =
            self.ftrace_ops().into_iter().flat_map(|walk| walk.items).map(|ops| ops.trampoline.0);
        let direct =
            self.ftrace_direct().into_iter().flat_map(|walk| walk.items).map(|(_, target)| target);
        let probes = self.kprobes().into_iter().flat_map(|walk| walk.items).map(|probe| probe.site);
        ops.chain(direct).chain(probes).collect()
    }

    fn read_ops(&self, layout: &OpsLayout, ops: VirtAddr) -> Result<FtraceOps, ReadError> {
        let (called, saved) =
            (self.pointer(ops, layout.handler)?, self.pointer(ops, layout.saved_handler)?);
        // To trace only some pids, the kernel puts a filter of its own before the handler.
        let is_filtered = called != saved && self.kernel.symbols.is_at("ftrace_pid_func", called);
        Ok(FtraceOps {
            address: ops,
            handler: if is_filtered { saved } else { called },
            trampoline: match layout.trampoline {
                Some((start, size)) => (self.pointer(ops, start)?, self.integer(ops, size)?),
                None => (VirtAddr(0), 0),
            },
            redirects: self.integer(ops, layout.flags)? & layout.modifies_ip != 0,
        })
    }

    fn each_entry(
        &self,
        layout: &OpsLayout,
        hash: VirtAddr,
        mut visit: impl FnMut(VirtAddr) -> Result<(), ReadError>,
    ) -> Result<(), Damage> {
        if hash.is_null() || self.integer(hash, layout.hash_count)? == 0 {
            return Ok(());
        }
        let (buckets, mut left) = (self.pointer(hash, layout.buckets)?, MAX_RECORDS);
        (0..1 << self.integer(hash, layout.hash_bits)?.min(MAX_HASH_BITS)).try_for_each(
            |bucket: u64| {
                self.each_hashed(self.slot(buckets, bucket), 0, MAX_RECORDS, |entry| {
                    left = left.checked_sub(1).ok_or(Damage::TooLong(MAX_RECORDS))?;
                    Ok(visit(entry)?)
                })
            },
        )
    }
}
