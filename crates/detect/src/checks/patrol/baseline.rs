//! What a slice held at first. It is compressed, since all of them would be most of the heap.

use std::ops::Range;

use exoscope_memory::VirtAddr;

use crate::archive::Notebook;

pub(super) struct Baseline {
    /// Its key in an archive.
    place: Option<(Notebook, String)>,
    /// Its bytes, unless the archive has them.
    held: Option<Box<[u8]>>,
}

impl Baseline {
    /// Takes up the one that the archive has, or else has `sample` get the bytes.
    pub fn take(
        place: Option<(Notebook, String)>,
        sample: impl FnOnce() -> Option<Vec<u8>>,
    ) -> Option<Self> {
        let mut baseline = Self { place, held: None };
        if baseline.archived().is_none() {
            baseline.set(&sample()?);
        }
        Some(baseline)
    }

    pub fn set(&mut self, bytes: &[u8]) {
        let packed = lz4_flex::compress(bytes);
        let is_archived =
            self.place.as_ref().is_some_and(|(notebook, key)| notebook.archive.put(key, &packed));
        self.held = (!is_archived).then(|| packed.into());
    }

    pub fn bytes(&self, len: usize) -> Option<Vec<u8>> {
        let unpack = |packed: &[u8]| lz4_flex::decompress(packed, len).ok();
        let bytes = match &self.held {
            Some(packed) => unpack(packed),
            None => unpack(&self.archived()?),
        };
        bytes.filter(|bytes| bytes.len() == len)
    }

    /// The parts that an earlier watch has found wrong from the start.
    pub fn taints(&self) -> Option<Vec<Range<VirtAddr>>> {
        let (notebook, key) = self.place.as_ref()?;
        notebook.read(&format!("{key}/taints"))
    }

    pub fn note_taints(&self, taints: &[Range<VirtAddr>]) {
        if let Some((notebook, key)) = &self.place {
            notebook.write(&format!("{key}/taints"), &taints);
        }
    }

    fn archived(&self) -> Option<Vec<u8>> {
        let (notebook, key) = self.place.as_ref()?;
        notebook.archive.get(key)
    }
}
