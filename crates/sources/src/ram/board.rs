//! Where the machines of QEMU and its peers put their RAM.

use exoscope_memory::PhysAddr;

use super::{GIB, Layout, MIB, Region};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Board {
    /// From address zero, with a hole for PCI devices from here to 4 GiB.
    Pc { hole: u64 },
    /// In one piece from here, as Arm's machines have it.
    Flat { base: u64 },
}

impl Board {
    /// By the rules of `pc_q35_init`, `pc_init1` and `virt_set_memmap`. The limit is `max-ram-below-4g`.
    pub fn of_machine(kind: &str, limit: Option<u64>, size: u64) -> Vec<Self> {
        if kind.contains("q35") {
            let default = if size >= 0xb000_0000 { 2 * GIB } else { 0xb000_0000 };
            vec![Self::Pc { hole: limit.unwrap_or(default).min(default) }]
        } else if kind.starts_with("pc") {
            let limit = limit.unwrap_or(0xe000_0000);
            vec![Self::Pc { hole: if size >= limit { limit.min(3 * GIB) } else { limit } }]
        } else if kind.starts_with("virt") {
            vec![Self::Flat { base: GIB }]
        } else {
            Self::any(size).chain([Self::Pc { hole: size }]).collect()
        }
    }

    /// Those that would move some of this much RAM. On Arm, Firecracker and kvmtool start at 2 GiB.
    pub fn any(size: u64) -> impl Iterator<Item = Self> {
        let flat = [GIB, 2 * GIB].map(|base| Self::Flat { base });
        pci_hole_starts(size).map(|hole| Self::Pc { hole }).chain(flat)
    }

    /// Places blocks of these sizes, and then DIMMs, which may have their own addresses. Each region's
    /// block is its place in that order. Also returns the address of the next DIMM.
    pub fn place(
        self,
        sizes: &[u64],
        dimms: impl IntoIterator<Item = (u64, Option<u64>)>,
    ) -> (Vec<Region>, u64) {
        let (hole, base, lowest_dimm) = match self {
            Self::Pc { hole } => (hole, 0, 4 * GIB),
            Self::Flat { base } => (u64::MAX, base, 0),
        };
        let mut regions = Layout::around_hole(sizes, hole).regions().to_vec();
        regions.iter_mut().for_each(|region| region.start = region.start + base);
        let mut next =
            regions.last().map_or(0, |last| last.end().0).max(lowest_dimm).next_multiple_of(GIB);
        for (block, (len, address)) in (sizes.len()..).zip(dimms) {
            let start = address.unwrap_or(next);
            regions.push(Region { start: PhysAddr(start), len, block, offset: 0 });
            next = next.max(start + len);
        }
        (regions, next)
    }
}

/// Where the PCI hole may start in RAM of this size, when nothing says: QEMU's defaults first, then
/// what `max-ram-below-4g` is likely to be set to.
pub(crate) fn pci_hole_starts(size: u64) -> impl Iterator<Item = u64> {
    const DEFAULTS: [u64; 2] = [2 * GIB, 3 * GIB];
    let others = (1..32).rev().map(|step| step * 128 * MIB).filter(|hole| !DEFAULTS.contains(hole));
    DEFAULTS.into_iter().chain(others).filter(move |&hole| hole < size)
}
