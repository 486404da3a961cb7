//! The RAM of an image that cannot be mapped.

use std::ops::Range;

use exoscope_memory::{
    Access, BatchedMemory, PhysAddr, PhysicalMemory, Piece, ReadError, SourceLost,
};

use super::store::Bytes;
use crate::ram::Layout;

pub(super) struct StoredRam {
    pub store: Bytes,
    pub layout: Layout,
}

impl PhysicalMemory for StoredRam {
    fn ranges(&self) -> Vec<Range<PhysAddr>> {
        self.layout.ranges()
    }

    fn populated(&self, within: Range<PhysAddr>) -> Vec<Range<PhysAddr>> {
        vec![within]
    }

    fn read(&self, at: PhysAddr, into: &mut [u8]) -> Result<(), ReadError> {
        self.layout.read(at, into, |region, at, part| {
            self.store.read(region.offset_of(at), part).is_some()
        })
    }

    fn access(&self) -> Access<'_> {
        Access::Batched(self)
    }

    fn health(&self) -> Result<(), SourceLost> {
        self.store.health()
    }
}

impl BatchedMemory for StoredRam {
    fn read_batch(&self, pieces: &[Piece], mut into: &mut [u8]) -> usize {
        pieces
            .iter()
            .map_while(|piece| self.read(piece.at, into.split_off_mut(..piece.len)?).ok())
            .count()
    }
}
