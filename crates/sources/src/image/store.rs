//! Bytes that can be read at any offset: a file, or what some format keeps inside one.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, OnceLock};

use exoscope_memory::SourceLost;

pub(super) type Bytes = Arc<dyn Store>;

pub(super) trait Store: Send + Sync {
    fn len(&self) -> u64;

    /// How many of its bytes were written, and are no gap. A table can be no larger.
    fn written(&self) -> u64 {
        self.len()
    }

    /// Fails if any of the bytes is not there, or is damaged.
    fn read(&self, offset: u64, into: &mut [u8]) -> Option<()>;

    /// Fails if a read so far has found the file beneath broken.
    fn health(&self) -> Result<(), SourceLost>;

    /// The file, if it holds these very bytes.
    fn file(&self) -> Option<&File> {
        None
    }
}

impl dyn Store + '_ {
    pub fn fields<const N: usize>(&self, offset: u64) -> Option<Fields<N>> {
        let mut bytes = [0; N];
        self.read(offset, &mut bytes).map(|()| Fields(bytes))
    }

    /// The caller bounds the length, unless the store's own will do.
    pub fn bytes(&self, offset: u64, len: u64) -> Option<Vec<u8>> {
        offset.checked_add(len).filter(|&end| end <= self.len())?;
        let mut bytes = vec![0; len as usize];
        self.read(offset, &mut bytes).map(|()| bytes)
    }

    /// Up to `len` bytes from the start.
    pub fn head(&self, len: u64) -> Vec<u8> {
        self.bytes(0, len.min(self.len())).unwrap_or_default()
    }

    pub fn cursor(&self) -> Cursor<'_> {
        Cursor { store: self, position: 0 }
    }
}

/// A header, whose fields lie at fixed offsets.
#[derive(Clone, Copy)]
pub(super) struct Fields<const N: usize>(pub [u8; N]);

impl<const N: usize> Fields<N> {
    pub fn little(&self, offset: usize, size: usize) -> u64 {
        self.0[offset..][..size].iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
    }

    pub fn big(&self, offset: usize, size: usize) -> u64 {
        self.0[offset..][..size].iter().fold(0, |value, &byte| value << 8 | u64::from(byte))
    }
}

/// A file or a block device.
pub(super) struct Plain {
    file: File,
    len: u64,
    failure: OnceLock<io::Error>,
}

impl Plain {
    pub fn open(mut file: File) -> io::Result<Bytes> {
        let len = file.seek(SeekFrom::End(0))?;
        Ok(Arc::new(Self { file, len, failure: OnceLock::new() }))
    }
}

impl Store for Plain {
    fn len(&self) -> u64 {
        self.len
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> Option<()> {
        offset.checked_add(into.len() as u64).filter(|&end| end <= self.len)?;
        self.file.read_exact_at(into, offset).map_err(|error| self.failure.set(error)).ok()
    }

    fn health(&self) -> Result<(), SourceLost> {
        self.failure.get().map_or(Ok(()), |error| Err(crate::ram::lost_file(error)))
    }

    fn file(&self) -> Option<&File> {
        Some(&self.file)
    }
}

impl Store for Vec<u8> {
    fn len(&self) -> u64 {
        self[..].len() as u64
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> Option<()> {
        into.copy_from_slice(self.get(usize::try_from(offset).ok()?..)?.get(..into.len())?);
        Some(())
    }

    fn health(&self) -> Result<(), SourceLost> {
        Ok(())
    }
}

/// A store as the libraries want it.
pub(super) struct Cursor<'s> {
    store: &'s dyn Store,
    pub position: u64,
}

impl Read for Cursor<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let len = self.store.len().saturating_sub(self.position).min(into.len() as u64);
        if len > 0 {
            let part = &mut into[..len as usize];
            self.store.read(self.position, part).ok_or(io::ErrorKind::UnexpectedEof)?;
        }
        self.position += len;
        Ok(len as usize)
    }
}

impl Seek for Cursor<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.position = match to {
            SeekFrom::Start(offset) => offset,
            SeekFrom::End(distance) => self.store.len().saturating_add_signed(distance),
            SeekFrom::Current(distance) => self.position.saturating_add_signed(distance),
        };
        Ok(self.position)
    }
}

/// Splits a read among the units of a store. `copy` fills the front of what it is given, and says
/// with how many bytes.
pub(super) fn read_in_parts(
    mut offset: u64,
    mut into: &mut [u8],
    mut copy: impl FnMut(u64, &mut [u8]) -> Option<usize>,
) -> Option<()> {
    while !into.is_empty() {
        let len = copy(offset, into).filter(|&len| len > 0)?;
        (offset, into) = (offset.checked_add(len as u64)?, &mut into[len..]);
    }
    Some(())
}
