//! `struct kprobe`, and the pages that hold copies of the instructions which probes replace.

use exoscope_memory::{ReadError, VirtAddr};
use exoscope_types::Integer;

use crate::kernel::Layout;
use crate::{Damage, Kernel, Look, Missing, Walk};

/// Tools that probe every function set some 70,000.
pub(crate) const MAX_KPROBES: usize = 1 << 18;
/// `KPROBE_TABLE_SIZE`.
const BUCKETS: u64 = 64;

/// A place in the code that is probed.
#[derive(Clone, Debug)]
pub struct Kprobe {
    /// Its `struct kprobe`.
    pub address: VirtAddr,
    /// The instruction that it probes.
    pub site: VirtAddr,
    /// What its breakpoint replaces: a byte on x86, and a whole instruction on arm64.
    pub replaced: u32,
    /// Where a jump may lead in place of the breakpoint, and the other bytes that it replaces.
    pub detour: Option<(VirtAddr, [u8; 4])>,
    /// Whether it only stands for the probes on its list.
    pub(crate) is_aggregate: bool,
}

struct KprobeLayout {
    table: VirtAddr,
    link: u64,
    site: Integer,
    replaced: Integer,
    handler: Integer,
    aggregate_handler: VirtAddr,
    detour: Option<(Integer, Integer)>,
}

impl Layout for KprobeLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let optimized = |name| kernel.integer(&format!("optimized_kprobe.optinsn.{name}")).ok();
        Ok(Self {
            table: kernel.symbols.require("kprobe_table")?,
            link: kernel.offset("kprobe.hlist")?,
            site: kernel.integer("kprobe.addr")?,
            replaced: kernel.integer("kprobe.opcode")?,
            handler: kernel.integer("kprobe.pre_handler")?,
            aggregate_handler: kernel.symbols.require("aggr_pre_handler")?,
            detour: optimized("insn").zip(optimized("copied_insn")),
        })
    }
}

struct SlotLayout {
    heads: Vec<VirtAddr>,
    link: u64,
    page: Integer,
}

impl Layout for SlotLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let plain = kernel.symbols.require("kprobe_insn_slots")?;
        let pages = kernel.offset("kprobe_insn_cache.pages")?;
        let caches = [plain].into_iter().chain(kernel.symbols.address("kprobe_optinsn_slots"));
        Ok(Self {
            heads: caches.map(|cache| cache + pages).collect(),
            link: kernel.offset("kprobe_insn_page.list")?,
            page: kernel.integer("kprobe_insn_page.insns")?,
        })
    }
}

impl Look<'_> {
    /// Every place that is probed.
    pub fn kprobes(&self) -> Result<Walk<Kprobe>, Missing> {
        let layout = self.kernel.layout::<KprobeLayout>()?;
        Ok(Walk::gather(|all| {
            (0..BUCKETS).try_for_each(|bucket| {
                self.each_hashed(
                    self.slot(layout.table, bucket),
                    layout.link,
                    MAX_KPROBES,
                    |probe| {
                        if all.len() >= MAX_KPROBES {
                            return Err(Damage::TooLong(MAX_KPROBES));
                        }
                        all.push(self.read_kprobe(layout, probe)?);
                        Ok(())
                    },
                )
            })
        }))
    }

    pub(super) fn kprobe_pages(&self) -> Result<Walk<VirtAddr>, Missing> {
        let layout = self.kernel.layout::<SlotLayout>()?;
        Ok(Walk::gather(|pages| {
            layout.heads.iter().try_for_each(|&head| {
                self.each_listed(head, layout.link, MAX_KPROBES, |entry| {
                    pages.push(self.pointer(entry, layout.page)?);
                    Ok(())
                })
            })
        }))
    }

    fn read_kprobe(&self, layout: &KprobeLayout, probe: VirtAddr) -> Result<Kprobe, ReadError> {
        let is_aggregate = self.pointer(probe, layout.handler)? == layout.aggregate_handler;
        let detour = |(target, bytes)| -> Result<_, ReadError> {
            Ok((self.pointer(probe, target)?, (self.integer(probe, bytes)? as u32).to_le_bytes()))
        };
        Ok(Kprobe {
            address: probe,
            site: self.pointer(probe, layout.site)?,
            replaced: self.integer(probe, layout.replaced)? as u32,
            // Only an aggregate has room for one.
            detour: layout.detour.filter(|_| is_aggregate).map(detour).transpose()?,
            is_aggregate,
        })
    }
}
