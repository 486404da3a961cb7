//! Shows a guest's memory as the guest itself sees it: without the `int3` bytes of a tracer.
//!
//! Only an `int3` at an address in the tracer's record is replaced, and by the byte that the guest
//! last put there. So no other change is masked.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use exoscope_memory::x86_64::INT3;
use exoscope_memory::{
    Access, BatchedMemory, BulkMemory, CHUNK_SIZE, Chunk, MappedMemory, PAGE_SIZE, Page,
    PagedMemory, PhysAddr, PhysicalMemory, Piece, ReadError, Refusal, SinglePages, Source,
    SourceLost,
};
use rustix::time::{ClockId, clock_gettime};

use super::record::Shelf;

/// A finding takes longer than this to confirm.
const RECORD_HOLDS: Duration = Duration::from_millis(40);
/// A longer read may become a baseline, so the record is read again after it.
const SMALL_READ: usize = 512;

struct Unpatched<M: ?Sized> {
    memory: Box<M>,
    patches: Patches,
}

/// The guest's own byte, for each physical address that holds an `int3` of a tracer's.
pub(crate) type Originals = BTreeMap<u64, u8>;
/// Gives them, if they may have changed since it last did.
pub(crate) type PatchNews = Box<dyn FnMut() -> Option<Originals> + Send>;

struct Patches {
    news: RefCell<PatchNews>,
    originals: RefCell<Originals>,
    asked_at: Cell<i64>,
}

/// In nanoseconds. Each look asks, and in dom0 a finer clock may take a system call.
fn coarse_time() -> i64 {
    let now = clock_gettime(ClockId::MonotonicCoarse);
    now.tv_sec * 1_000_000_000 + now.tv_nsec
}

/// Has a live guest's memory read through its record.
pub(crate) fn unpatch(source: Source, shelf: &Shelf) -> Source {
    unpatch_by(source, || {
        let (shelf, mut known) = (shelf.clone(), None);
        Box::new(move || {
            let file = fs::metadata(&shelf.path).ok();
            let edition = file.map(|file| (file.ino(), file.ctime(), file.ctime_nsec()));
            (std::mem::replace(&mut known, edition) != edition).then(|| shelf.originals())
        })
    })
}

pub(crate) fn unpatch_by(mut source: Source, news: impl Fn() -> PatchNews) -> Source {
    let wrap = |memory| Box::new(Unpatched::<dyn PhysicalMemory>::new(memory, news())) as _;
    source.layouts = source.layouts.into_iter().map(wrap).collect();
    source.bulk = source.bulk.map(|bulk| Box::new(Unpatched::new(bulk, news())) as _);
    source
}

impl<M: ?Sized> Unpatched<M> {
    fn new(memory: Box<M>, news: PatchNews) -> Self {
        let patches = Patches {
            news: RefCell::new(news),
            originals: RefCell::default(),
            asked_at: Cell::new(coarse_time()),
        };
        patches.refresh();
        Self { memory, patches }
    }
}

impl Patches {
    fn refresh(&self) {
        if let Some(originals) = self.news.borrow_mut()() {
            self.originals.replace(originals);
        }
    }

    /// Whether any lies in the aligned block of this size that holds an address.
    fn touch(&self, at: PhysAddr, size: u64) -> bool {
        let start = at.0 - at.0 % size;
        self.originals.borrow().range(start..=start + (size - 1)).next().is_some()
    }

    fn undo_in(&self, at: PhysAddr, bytes: &mut [u8]) {
        let range = at.0..at.0.saturating_add(bytes.len() as u64);
        for (address, &original) in self.originals.borrow().range(range) {
            let byte = &mut bytes[(address - at.0) as usize];
            if *byte == INT3 {
                *byte = original;
            }
        }
    }

    /// A patch may have come or gone while the bytes were read.
    fn undo_in_long(&self, at: PhysAddr, bytes: &mut [u8]) {
        self.undo_in(at, bytes);
        self.refresh();
        self.undo_in(at, bytes);
    }
}

impl PhysicalMemory for Unpatched<dyn PhysicalMemory> {
    fn ranges(&self) -> Vec<Range<PhysAddr>> {
        self.memory.ranges()
    }

    fn size(&self) -> u64 {
        self.memory.size()
    }

    fn populated(&self, within: Range<PhysAddr>) -> Vec<Range<PhysAddr>> {
        self.memory.populated(within)
    }

    fn read(&self, at: PhysAddr, into: &mut [u8]) -> Result<(), ReadError> {
        self.memory.read(at, into)?;
        if into.len() > SMALL_READ {
            self.patches.undo_in_long(at, into);
        } else {
            self.patches.undo_in(at, into);
        }
        Ok(())
    }

    fn access(&self) -> Access<'_> {
        let now = coarse_time();
        if now - self.patches.asked_at.get() >= RECORD_HOLDS.as_nanos() as i64 {
            self.patches.asked_at.set(now);
            self.patches.refresh();
        }
        match self.memory.access() {
            access if self.patches.originals.borrow().is_empty() => access,
            Access::Mapped(_) => Access::Mapped(self),
            Access::Paged(_) => Access::Paged(self),
            Access::Batched(_) => Access::Batched(self),
        }
    }

    fn health(&self) -> Result<(), SourceLost> {
        self.memory.health()
    }

    fn single_pages(&self) -> Option<Box<dyn SinglePages>> {
        self.memory.single_pages()
    }
}

// What has a patch is not lent, and so is copied by `read`.
impl MappedMemory for Unpatched<dyn PhysicalMemory> {
    fn chunk(&self, start: PhysAddr) -> Option<Chunk<'_>> {
        let Access::Mapped(memory) = self.memory.access() else { return None };
        memory.chunk(start).filter(|_| !self.patches.touch(start, CHUNK_SIZE))
    }
}

// SAFETY: holds and pages are those of the memory beneath.
unsafe impl PagedMemory for Unpatched<dyn PhysicalMemory> {
    fn hold(&self) {
        if let Access::Paged(memory) = self.memory.access() {
            memory.hold();
        }
    }

    unsafe fn release(&self) {
        if let Access::Paged(memory) = self.memory.access() {
            // SAFETY: the caller vouches for it.
            unsafe { memory.release() };
        }
    }

    fn page(&self, at: PhysAddr) -> Option<Page<'_>> {
        let Access::Paged(memory) = self.memory.access() else { return None };
        memory.page(at).filter(|_| !self.patches.touch(at, PAGE_SIZE))
    }
}

impl BatchedMemory for Unpatched<dyn PhysicalMemory> {
    fn read_batch(&self, pieces: &[Piece], mut into: &mut [u8]) -> usize {
        let Access::Batched(memory) = self.memory.access() else { return 0 };
        let count = memory.read_batch(pieces, into);
        for piece in &pieces[..count] {
            let (part, rest) = into.split_at_mut(piece.len);
            self.patches.undo_in(piece.at, part);
            into = rest;
        }
        count
    }
}

impl BulkMemory for Unpatched<dyn BulkMemory> {
    fn survey(&self) -> Result<Vec<Range<PhysAddr>>, Refusal> {
        self.memory.survey()
    }

    fn copy(&self, at: PhysAddr, into: &mut [u8]) -> Result<u64, SourceLost> {
        self.memory.copy(at, into).inspect(|_| self.patches.undo_in_long(at, into))
    }
}
