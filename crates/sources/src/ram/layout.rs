//! Where blocks of RAM lie among guest-physical addresses.

use std::ops::Range;

use exoscope_memory::{PhysAddr, ReadError};

pub(crate) const MIB: u64 = 1 << 20;
pub(crate) const GIB: u64 = 1 << 30;

/// Guest-physical addresses that are one run of one block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Region {
    pub start: PhysAddr,
    pub len: u64,
    pub block: usize,
    pub offset: u64,
}

impl Region {
    pub fn end(&self) -> PhysAddr {
        self.start + self.len
    }

    /// The offset in the block of an address in this region.
    pub fn offset_of(&self, at: PhysAddr) -> u64 {
        self.offset + (at - self.start)
    }
}

/// Regions in order, none of which overlap.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Layout(Vec<Region>);

impl Layout {
    /// Where regions overlap, the one that starts first is kept. Those that continue are joined.
    pub fn new(mut regions: Vec<Region>) -> Self {
        regions.retain(|region| region.start.0.checked_add(region.len).is_some());
        regions.sort_by_key(|region| region.start);
        let mut kept: Vec<Region> = Vec::new();
        for region in regions {
            let start = kept.last().map_or(region.start, |last| last.end().max(region.start));
            if start >= region.end() {
                continue;
            }
            let (len, offset) = (region.end() - start, region.offset_of(start));
            match kept.last_mut() {
                Some(last)
                    if (last.end(), last.block, last.offset + last.len)
                        == (start, region.block, offset) =>
                {
                    last.len += len;
                }
                _ => kept.push(Region { start, len, offset, ..region }),
            }
        }
        Self(kept)
    }

    /// Blocks of these sizes end to end, as a PC has them: what would lie from `hole` on is moved
    /// to 4 GiB, to leave room for PCI devices.
    pub fn around_hole(sizes: &[u64], hole: u64) -> Self {
        let mut regions = Vec::new();
        let mut position = 0;
        for (block, &size) in sizes.iter().enumerate() {
            let low = size.min(hole.saturating_sub(position));
            regions.push(Region { start: PhysAddr(position), len: low, block, offset: 0 });
            let start = PhysAddr(4 * GIB) + (position + low).saturating_sub(hole);
            regions.push(Region { start, len: size - low, block, offset: low });
            position += size;
        }
        Self::new(regions)
    }

    /// Without what lies beyond the end of each block.
    pub fn clipped(&self, size_of_block: impl Fn(usize) -> u64) -> Self {
        let clip = |&region: &Region| Region {
            len: region.len.min(size_of_block(region.block).saturating_sub(region.offset)),
            ..region
        };
        Self::new(self.0.iter().map(clip).collect())
    }

    pub fn size(&self) -> u64 {
        self.0.iter().map(|region| region.len).sum()
    }

    pub fn regions(&self) -> &[Region] {
        &self.0
    }

    pub fn ranges(&self) -> Vec<Range<PhysAddr>> {
        self.0.iter().map(|region| region.start..region.end()).collect()
    }

    /// The region that holds an address, and its place in the order.
    pub fn find(&self, at: PhysAddr) -> Option<(usize, &Region)> {
        let index = self.0.partition_point(|region| region.start <= at).checked_sub(1)?;
        (at < self.0[index].end()).then(|| (index, &self.0[index]))
    }

    /// Splits a read among the regions. `copy` says whether it filled its part.
    pub fn read(
        &self,
        mut at: PhysAddr,
        mut into: &mut [u8],
        mut copy: impl FnMut(&Region, PhysAddr, &mut [u8]) -> bool,
    ) -> Result<(), ReadError> {
        while !into.is_empty() {
            let (_, region) = self.find(at).ok_or(ReadError::Absent(at))?;
            let (part, rest) =
                into.split_at_mut((region.end() - at).min(into.len() as u64) as usize);
            if !copy(region, at, part) {
                return Err(ReadError::Absent(at));
            }
            (at, into) = (at + part.len() as u64, rest);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn region(start: u64, len: u64, block: usize, offset: u64) -> Region {
        Region { start: PhysAddr(start), len, block, offset }
    }

    #[test]
    fn a_block_that_meets_the_hole_is_split() {
        let layout = Layout::around_hole(&[GIB, 3 * GIB, GIB], 2 * GIB);
        let expected = [
            region(0, GIB, 0, 0),
            region(GIB, GIB, 1, 0),
            region(4 * GIB, 2 * GIB, 1, GIB),
            region(6 * GIB, GIB, 2, 0),
        ];
        assert_eq!(layout.regions(), expected);
        assert_eq!(layout.find(PhysAddr(2 * GIB)), None);
    }

    #[test]
    fn overlaps_are_clipped_and_continuations_joined() {
        let regions = vec![
            region(10, 10, 0, 110),
            region(0, 15, 0, 100),
            region(18, 4, 1, 0),
            region(u64::MAX, 2, 0, 0),
        ];
        assert_eq!(Layout::new(regions).regions(), [region(0, 20, 0, 100), region(20, 2, 1, 2)]);
    }
}
