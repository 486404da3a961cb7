//! The only code that loads from mapped guest memory. It never makes a reference to it.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::marker::PhantomData;

use crate::trail::{FAR, prefetch};
use crate::{PAGE_SIZE, PhysAddr};

/// Mapped sources hand out their RAM in aligned chunks of this size.
pub const CHUNK_SIZE: u64 = 2 << 20;

const SLOTS: usize = 64;

/// Some of the pages of one chunk.
#[derive(Clone, Debug, Default)]
pub struct PageSet([Cell<u64>; (CHUNK_SIZE / PAGE_SIZE / 64) as usize]);

impl PageSet {
    /// All of them.
    pub fn full() -> Self {
        Self(std::array::from_fn(|_| Cell::new(u64::MAX)))
    }

    /// Adds the page of this address.
    pub fn insert(&self, at: PhysAddr) {
        let (word, bit) = self.place(at);
        word.set(word.get() | bit);
    }

    /// Whether the page of this address is in the set.
    #[inline]
    pub fn contains(&self, at: PhysAddr) -> bool {
        let (word, bit) = self.place(at);
        word.get() & bit != 0
    }

    #[inline]
    fn place(&self, at: PhysAddr) -> (&Cell<u64>, u64) {
        let page = at.0 % CHUNK_SIZE / PAGE_SIZE;
        (&self.0[page as usize / 64], 1 << (page % 64))
    }
}

/// One chunk of guest RAM, mapped into this process.
#[derive(Clone, Copy)]
pub struct Chunk<'a> {
    base: *const u8,
    loadable: &'a PageSet,
}

impl<'a> Chunk<'a> {
    /// A chunk of which only the `loadable` pages are touched. The rest are left to
    /// [`PhysicalMemory::read`](crate::PhysicalMemory::read).
    ///
    /// # Safety
    ///
    /// Each page that is in `loadable` at any time in `'a` must stay readable, at its distance
    /// from `base`, for the rest of `'a`.
    pub unsafe fn new(base: *const u8, loadable: &'a PageSet) -> Self {
        Self { base, loadable }
    }

    /// Up to a page of bytes from the place that an address has in its chunk, if all are loadable.
    #[inline(always)]
    pub(crate) fn window(self, address: u64, len: u64) -> Option<Window<'a>> {
        let (offset, last) =
            (address % CHUNK_SIZE, address % CHUNK_SIZE + len.wrapping_sub(1) % PAGE_SIZE);
        let is_loadable = last < CHUNK_SIZE
            && self.loadable.contains(PhysAddr(offset))
            && self.loadable.contains(PhysAddr(last));
        is_loadable.then(|| Window {
            start: self.base.wrapping_add(offset as usize),
            len: last + 1 - offset,
            chunk: PhantomData,
        })
    }
}

/// Remembers chunks by their addresses, which may be physical or virtual.
pub(crate) struct ChunkCache<'a> {
    numbers: [Cell<u64>; SLOTS],
    chunks: [Cell<Option<Chunk<'a>>>; SLOTS],
}

impl<'a> ChunkCache<'a> {
    #[inline]
    pub fn new() -> Self {
        Self {
            numbers: [const { Cell::new(0) }; SLOTS],
            chunks: [const { Cell::new(None) }; SLOTS],
        }
    }

    #[inline(always)]
    pub fn get(&self, address: u64) -> Option<Chunk<'a>> {
        let number = address / CHUNK_SIZE;
        let slot = number as usize % SLOTS;
        self.chunks[slot].get().filter(|_| self.numbers[slot].get() == number)
    }

    pub fn insert(&self, address: u64, chunk: Chunk<'a>) {
        let number = address / CHUNK_SIZE;
        self.numbers[number as usize % SLOTS].set(number);
        self.chunks[number as usize % SLOTS].set(Some(chunk));
    }

    /// Up to a page of bytes, if all of them are loadable in a known chunk.
    #[inline(always)]
    pub fn window(&self, address: u64, len: u64) -> Option<Window<'a>> {
        self.get(address)?.window(address, len)
    }

    #[inline(always)]
    pub fn load<W: Word>(&self, address: u64) -> Option<W> {
        self.window(address, size_of::<W>() as u64)?.load(0)
    }
}

/// Bytes that lie in loadable pages.
#[derive(Clone, Copy)]
pub(crate) struct Window<'a> {
    start: *const u8,
    len: u64,
    chunk: PhantomData<Chunk<'a>>,
}

impl Window<'_> {
    pub const EMPTY: Self = Self { start: std::ptr::null(), len: 0, chunk: PhantomData };

    /// # Safety
    ///
    /// The bytes must stay readable for as long as the window is used.
    #[inline(always)]
    pub unsafe fn new(start: *const u8, len: u64) -> Self {
        Self { start, len, chunk: PhantomData }
    }

    /// Where it lies in this process.
    #[inline(always)]
    pub fn addresses(self) -> std::ops::Range<usize> {
        self.start.addr()..self.start.addr() + self.len as usize
    }

    /// Loads a word in one instruction, if it lies in the window.
    #[inline(always)]
    pub fn load<W: Word>(self, offset: u64) -> Option<W> {
        // An image's segments can lie at any offset in its file.
        #[repr(C, packed)]
        struct Unaligned<W>(W);

        if offset.saturating_add(size_of::<W>() as u64) > self.len {
            return None;
        }
        let place = self.start.wrapping_add(offset as usize);
        // SAFETY: the word lies in pages that `Chunk::new` was promised are readable, and any bytes
        // are a valid `Word`. The load is volatile because the guest writes at any time.
        Some(unsafe { place.cast::<Unaligned<W>>().read_volatile() }.0.little_endian())
    }

    /// Copies its first bytes, if it has that many.
    pub fn copy(self, into: &mut [u8]) -> Option<()> {
        self.copy_before(Self::EMPTY, into)
    }

    /// The same, with one load for an integer, so that the guest cannot change it halfway.
    #[inline(always)]
    pub fn copy_value(self, into: &mut [u8]) -> Option<()> {
        match into.len() {
            1 => into[0] = self.load(0)?,
            2 => into.copy_from_slice(&self.load::<u16>(0)?.to_le_bytes()),
            4 => into.copy_from_slice(&self.load::<u32>(0)?.to_le_bytes()),
            8 => into.copy_from_slice(&self.load::<u64>(0)?.to_le_bytes()),
            16 => {
                let [low, high] = [self.load::<u64>(0)?, self.load(8)?].map(u128::from);
                into.copy_from_slice(&(low | high << 64).to_le_bytes());
            }
            _ => return self.copy(into),
        }
        Some(())
    }

    /// As [`Self::copy`], and has `next` fetched meanwhile. The processor does not look beyond a page.
    #[inline]
    pub fn copy_before(self, next: Self, into: &mut [u8]) -> Option<()> {
        let done = self.copy_vectors(next, into);
        let (words, rest) = into[done..].as_chunks_mut();
        for (word, offset) in words.iter_mut().zip((done as u64..).step_by(8)) {
            *word = self.load::<u64>(offset)?.to_le_bytes();
        }
        for (byte, offset) in rest.iter_mut().zip((done + 8 * words.len()) as u64..) {
            *byte = self.load(offset)?;
        }
        Some(())
    }

    /// Copies as much as aligned vector loads can, and says how much that is.
    #[inline]
    fn copy_vectors(self, next: Self, into: &mut [u8]) -> usize {
        #[cfg(target_arch = "x86_64")]
        type Vector = std::arch::x86_64::__m128i;
        #[cfg(not(target_arch = "x86_64"))]
        type Vector = u128;

        const LINE: usize = 64;
        let len = if self.start.cast::<Vector>().is_aligned() {
            into.len().min(self.len as usize)
        } else {
            0
        };
        let lines = into[..len].as_chunks_mut::<LINE>().0;
        for (line, offset) in lines.iter_mut().zip((0..).step_by(LINE)) {
            if (offset as u64) < next.len {
                prefetch::<FAR>(next.start.addr() + offset);
            }
            let (from, to) = (
                self.start.wrapping_add(offset).cast::<Vector>(),
                line.as_mut_ptr().cast::<Vector>(),
            );
            for index in 0..LINE / size_of::<Vector>() {
                // SAFETY: both lie within their bounds, and the first is aligned. See `load`.
                unsafe { to.add(index).write_unaligned(from.add(index).read_volatile()) };
            }
        }
        lines.len() * LINE
    }
}

/// An unsigned integer that can be read from a guest.
pub trait Word: Copy + sealed::Integer {}

mod sealed {
    pub trait Integer: Sized {
        fn little_endian(self) -> Self;
        fn from_low_bytes(bytes: [u8; 8]) -> Self;
    }
}

macro_rules! words {
    ($($integer:ty)*) => {$(
        impl Word for $integer {}

        impl sealed::Integer for $integer {
            #[inline]
            fn little_endian(self) -> Self {
                Self::from_le(self)
            }

            #[inline]
            fn from_low_bytes(bytes: [u8; 8]) -> Self {
                u64::from_le_bytes(bytes) as Self
            }
        }
    )*};
}
words!(u8 u16 u32 u64);

/// Makes a word of the bytes that `fill` supplies.
#[inline]
pub(crate) fn assemble<W: Word, E>(fill: impl FnOnce(&mut [u8]) -> Result<(), E>) -> Result<W, E> {
    let mut bytes = [0; 8];
    fill(&mut bytes[..size_of::<W>()])?;
    Ok(W::from_low_bytes(bytes))
}
