//! Bounded copies from a process, which go on where an absent page stopped them.

use exoscope_memory::{PAGE_SIZE, VirtAddr};

pub(super) const MAX_TEXT: usize = 4096;
pub(super) const MAX_LIST_TEXTS: usize = 1024;
pub(super) const MAX_LIST_BYTES: usize = 128 << 10;
/// Most paths are shorter.
const PIECE: usize = 256;

pub(super) type Read<'a> = dyn FnMut(VirtAddr, &mut [u8]) -> bool + 'a;

/// Why a copy is not whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stop {
    /// A page is absent, or nothing has been tried yet.
    Absent,
    /// The address is not one that a process can have.
    Invalid,
    TooLong,
}

/// Reads as much as lies in one page and fits.
fn piece<'b>(read: &mut Read<'_>, at: u64, into: &'b mut [u8]) -> Result<&'b [u8], Stop> {
    // A process must not get the kernel's memory into a trace by pointing at it.
    if at >> 63 != 0 {
        return Err(Stop::Invalid);
    }
    let length = into.len().min((PAGE_SIZE - at % PAGE_SIZE) as usize);
    if read(VirtAddr(at), &mut into[..length]) { Ok(&into[..length]) } else { Err(Stop::Absent) }
}

/// Fills a buffer from any number of pages.
pub(super) fn exactly(read: &mut Read<'_>, at: u64, into: &mut [u8]) -> Result<(), Stop> {
    let mut done = 0;
    while done < into.len() {
        done += piece(read, at.saturating_add(done as u64), &mut into[done..])?.len();
    }
    Ok(())
}

/// A little-endian number of up to 8 bytes.
pub(super) fn number(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

/// What has been copied for one argument.
#[derive(Clone, Debug, Default)]
pub(super) struct Copied {
    pub bytes: Vec<u8>,
    /// How many texts of a list are whole. Each ends with a NUL.
    texts: usize,
    /// Where the next one starts in `bytes`, and in the process if that is known.
    start: usize,
    source: Option<u64>,
}

impl Copied {
    pub fn clear(&mut self) {
        self.bytes.clear();
        (self.texts, self.start, self.source) = (0, 0, None);
    }

    /// Copies `length` bytes to place `start`, which is no further than the copy has come.
    pub fn block(
        &mut self,
        read: &mut Read<'_>,
        at: u64,
        start: usize,
        length: usize,
    ) -> Result<(), Stop> {
        while self.bytes.len() < start + length {
            let done = self.bytes.len() - start;
            let buffer = &mut [0; PIECE][..PIECE.min(length - done)];
            self.bytes.extend_from_slice(piece(read, at.saturating_add(done as u64), buffer)?);
        }
        Ok(())
    }

    /// Copies a text without its NUL, until `limit` bytes are held in all.
    pub fn text(&mut self, read: &mut Read<'_>, at: u64, limit: usize) -> Result<(), Stop> {
        while self.bytes.len() < limit {
            let done = self.bytes.len() - self.start;
            let buffer = &mut [0; PIECE][..PIECE.min(limit - self.bytes.len())];
            let bytes = piece(read, at.saturating_add(done as u64), buffer)?;
            let end = bytes.iter().position(|&byte| byte == 0);
            self.bytes.extend_from_slice(&bytes[..end.unwrap_or(bytes.len())]);
            if end.is_some() {
                return Ok(());
            }
        }
        Err(Stop::TooLong)
    }

    /// Copies the texts of an array of pointers that are `width` bytes each.
    pub fn list(&mut self, read: &mut Read<'_>, at: u64, width: usize) -> Result<(), Stop> {
        loop {
            // The pointer is kept, so that the two parts of a text come from one place.
            let source = match self.source {
                Some(source) => source,
                None => {
                    let pointer = &mut [0; 8][..width];
                    exactly(read, at.saturating_add((self.texts * width) as u64), pointer)?;
                    number(pointer)
                }
            };
            if source == 0 {
                return Ok(());
            }
            if self.texts == MAX_LIST_TEXTS {
                return Err(Stop::TooLong);
            }
            self.source = Some(source);
            self.text(read, source, MAX_LIST_BYTES)?;
            self.bytes.push(0);
            (self.texts, self.start, self.source) = (self.texts + 1, self.bytes.len(), None);
        }
    }
}
