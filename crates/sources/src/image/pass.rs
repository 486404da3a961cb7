//! One pass through a format that has no index.

use super::Progress;
use super::store::{Fields, Store};

/// Progress is reported each time that this much has been passed.
const STRIDE: u64 = 4 << 20;

pub(super) struct Pass<'s, 'p> {
    store: &'s dyn Store,
    pub position: u64,
    /// How much is read at once: much if most of the file is headers, and otherwise little.
    window: u64,
    buffer: Vec<u8>,
    buffer_start: u64,
    progress: Progress<'p>,
}

impl<'s, 'p> Pass<'s, 'p> {
    pub fn new(store: &'s dyn Store, position: u64, window: u64, progress: Progress<'p>) -> Self {
        Self { store, position, window, buffer: Vec::new(), buffer_start: 0, progress }
    }

    pub fn left(&self) -> u64 {
        self.store.len().saturating_sub(self.position)
    }

    /// The next bytes, which stay the next. The caller bounds their number.
    pub fn peek(&mut self, len: u64) -> Option<&[u8]> {
        let held = self.buffer_start..self.buffer_start + self.buffer.len() as u64;
        if !held.contains(&self.position) || held.end - self.position < len {
            if len > self.left() {
                return None;
            }
            if self.position / STRIDE != self.buffer_start / STRIDE {
                (self.progress)(self.position, self.store.len());
            }
            self.buffer_start = self.position;
            // A store may lack a part, which need not spoil what lies before it.
            let mut sizes = [self.window.max(len).min(self.left()), len].into_iter();
            let is_read = sizes.any(|size| {
                self.buffer.resize(size as usize, 0);
                self.store.read(self.position, &mut self.buffer).is_some()
            });
            if !is_read {
                self.buffer.clear();
                return None;
            }
        }
        Some(&self.buffer[(self.position - self.buffer_start) as usize..][..len as usize])
    }

    pub fn take(&mut self, len: u64) -> Option<&[u8]> {
        self.peek(len)?;
        self.position += len;
        Some(&self.buffer[(self.position - len - self.buffer_start) as usize..][..len as usize])
    }

    pub fn fields<const N: usize>(&mut self) -> Option<Fields<N>> {
        self.take(N as u64)?.first_chunk().copied().map(Fields)
    }

    pub fn big<const N: usize>(&mut self) -> Option<u64> {
        Some(self.fields::<N>()?.big(0, N))
    }

    /// Passes bytes that are there, and says where they start.
    pub fn skip(&mut self, len: u64) -> Option<u64> {
        let start = self.position;
        (len <= self.left()).then(|| self.position += len).map(|()| start)
    }
}
