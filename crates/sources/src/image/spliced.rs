//! Bytes that lie in pieces within other bytes.

use std::collections::BTreeMap;

use exoscope_memory::SourceLost;

use super::store::{Bytes, Store, read_in_parts};

pub(super) struct Spliced {
    outer: Bytes,
    /// By where each starts: its length, and its offset in the outer bytes. None overlap.
    pieces: BTreeMap<u64, (u64, u64)>,
}

impl Spliced {
    pub fn new(outer: Bytes) -> Self {
        Self { outer, pieces: BTreeMap::new() }
    }

    /// Lays a piece over whatever is there. Its end must not overflow.
    pub fn lay(&mut self, start: u64, len: u64, outer: u64) {
        if len == 0 {
            return;
        }
        self.split(start);
        self.split(start + len);
        while let Some((&covered, _)) = self.pieces.range(start..start + len).next() {
            self.pieces.remove(&covered);
        }
        match self.pieces.range_mut(..start).next_back() {
            Some((&before, last)) if (before + last.0, last.1 + last.0) == (start, outer) => {
                last.0 += len
            }
            _ => drop(self.pieces.insert(start, (len, outer))),
        }
    }

    fn split(&mut self, at: u64) {
        if let Some((&start, (len, outer))) = self.pieces.range_mut(..at).next_back()
            && start + *len > at
        {
            let rest = (start + *len - at, *outer + (at - start));
            *len = at - start;
            self.pieces.insert(at, rest);
        }
    }
}

impl Store for Spliced {
    fn len(&self) -> u64 {
        self.pieces.last_key_value().map_or(0, |(start, (len, _))| start + len)
    }

    fn written(&self) -> u64 {
        self.pieces.values().map(|piece| piece.0).sum::<u64>().min(self.outer.written())
    }

    /// Between the pieces lie zeros, as in a file that was written with seeks.
    fn read(&self, offset: u64, into: &mut [u8]) -> Option<()> {
        read_in_parts(offset, into, |offset, into| {
            let limit = |len: u64| len.min(into.len() as u64) as usize;
            let last = self.pieces.range(..=offset).next_back();
            if let Some((&start, &(len, outer))) =
                last.filter(|(start, (len, _))| offset - *start < *len)
            {
                let len = limit(start + len - offset);
                return self.outer.read(outer + (offset - start), &mut into[..len]).map(|()| len);
            }
            let len = limit(self.pieces.range(offset..).next()?.0 - offset);
            into[..len].fill(0);
            Some(len)
        })
    }

    fn health(&self) -> Result<(), SourceLost> {
        self.outer.health()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn pieces_read_as_a_file_that_was_written_so(writes in prop::collection::vec((0..60_usize, 1..20_usize, 0..200_usize), 1..12)) {
            let outer = Vec::from_iter(1..=255);
            let (mut spliced, mut file) = (Spliced::new(Arc::new(outer.clone())), Vec::new());
            for (start, len, from) in writes {
                spliced.lay(start as u64, len as u64, from as u64);
                file.resize(file[..].len().max(start + len), 0);
                file[start..][..len].copy_from_slice(&outer[from..][..len]);
            }
            let spliced: &dyn Store = &spliced;
            prop_assert_eq!(spliced.read(spliced.len(), &mut [0]), None);
            prop_assert_eq!(spliced.bytes(0, spliced.len()), Some(file));
        }
    }
}
