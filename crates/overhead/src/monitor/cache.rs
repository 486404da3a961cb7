//! The baseline: guest pages that are mapped as they are read, and kept in a small cache.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use exoscope_memory::{
    Access, Chunk, MappedMemory, PAGE_SIZE, PhysAddr, PhysicalMemory, ReadError, SinglePage,
    SinglePages, Source, SourceLost,
};
use foldhash::HashMap;

static COPIED: AtomicU64 = AtomicU64::new(0);

/// How many pages this process has mapped, or copied into a cache.
pub fn pages_fetched() -> u64 {
    exoscope_sources::pages_mapped() + COPIED.load(Ordering::Relaxed)
}

/// The cache through which a source is read. Once it is over its capacity, it drops the half that
/// was used longest ago, as LibVMI's does.
pub struct PageCache {
    pages: Arc<Mutex<Pages>>,
    /// Whether its pages are copies, which do not change when the guest's do.
    pub holds_copies: bool,
}

struct Pages {
    capacity: usize,
    /// By layout and address, each with the count of reads at its last.
    entries: HashMap<(usize, PhysAddr), (Box<dyn SinglePage>, u64)>,
    reads: u64,
}

struct OnDemand {
    pages: Arc<Mutex<Pages>>,
    layout: usize,
    fetch: Box<dyn SinglePages>,
    ranges: Vec<Range<PhysAddr>>,
    size: u64,
}

/// RAM that cannot be mapped, such as what is private to QEMU.
struct Copier(Box<dyn PhysicalMemory>);

struct Copied(Vec<u8>);

impl PageCache {
    /// Drops all that the source has mapped, and has it read through a cache from now on.
    pub fn install(source: &mut Source, capacity: usize) -> Self {
        let pages = Arc::new(Mutex::new(Pages { capacity, entries: HashMap::default(), reads: 0 }));
        let mut holds_copies = false;
        for (layout, memory) in std::mem::take(&mut source.layouts).into_iter().enumerate() {
            let (ranges, size) = (memory.ranges(), memory.size());
            let fetch = memory.single_pages().unwrap_or_else(|| {
                holds_copies = true;
                Box::new(Copier(memory))
            });
            source.layouts.push(Box::new(OnDemand {
                pages: pages.clone(),
                layout,
                fetch,
                ranges,
                size,
            }));
        }
        Self { pages, holds_copies }
    }

    /// Drops every page.
    pub fn flush(&self) {
        lock(&self.pages).entries.clear();
    }
}

fn lock(pages: &Mutex<Pages>) -> MutexGuard<'_, Pages> {
    pages.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Pages {
    fn evict_older_half(&mut self) {
        let mut times: Vec<u64> = self.entries.values().map(|&(_, time)| time).collect();
        let half = times.len() / 2;
        let oldest_kept = *times.select_nth_unstable(half).1;
        self.entries.retain(|_, (_, time)| *time >= oldest_kept);
    }
}

impl PhysicalMemory for OnDemand {
    fn ranges(&self) -> Vec<Range<PhysAddr>> {
        self.ranges.clone()
    }

    fn size(&self) -> u64 {
        self.size
    }

    /// Nothing is searched for through a cache.
    fn populated(&self, _: Range<PhysAddr>) -> Vec<Range<PhysAddr>> {
        Vec::new()
    }

    fn read(&self, mut at: PhysAddr, mut into: &mut [u8]) -> Result<(), ReadError> {
        let mut pages = lock(&self.pages);
        while !into.is_empty() {
            let (part, rest) =
                into.split_at_mut(into.len().min((PAGE_SIZE - at.page_offset()) as usize));
            pages.reads += 1;
            let (start, now) = (at - at.page_offset(), pages.reads);
            if let Some((page, time)) = pages.entries.get_mut(&(self.layout, start)) {
                page.copy(at, part);
                *time = now;
            } else {
                let page = self.fetch.map(start).ok_or(ReadError::Absent(at))?;
                page.copy(at, part);
                pages.entries.insert((self.layout, start), (page, now));
                if pages.entries.len() > pages.capacity {
                    pages.evict_older_half();
                }
            }
            (at, into) = (at + part.len() as u64, rest);
        }
        Ok(())
    }

    fn access(&self) -> Access<'_> {
        Access::Mapped(self)
    }

    /// A reader of a cache learns of its guest's end only when a page fails to come.
    fn health(&self) -> Result<(), SourceLost> {
        Ok(())
    }
}

/// With no chunk to load from, every read goes through the cache.
impl MappedMemory for OnDemand {
    fn chunk(&self, _: PhysAddr) -> Option<Chunk<'_>> {
        None
    }
}

impl SinglePages for Copier {
    fn map(&self, start: PhysAddr) -> Option<Box<dyn SinglePage>> {
        let mut bytes = vec![0; PAGE_SIZE as usize];
        self.0.read(start, &mut bytes).ok()?;
        COPIED.fetch_add(1, Ordering::Relaxed);
        Some(Box::new(Copied(bytes)))
    }
}

impl SinglePage for Copied {
    fn copy(&self, at: PhysAddr, into: &mut [u8]) {
        into.copy_from_slice(&self.0[at.page_offset() as usize..][..into.len()]);
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn the_older_half_goes_when_it_is_over_capacity_and_all_at_a_flush() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let write = |page: u64, byte| file.as_file().write_all_at(&[byte; 4096], page * PAGE_SIZE);
        (0..1024).for_each(|page| write(page, page as u8).unwrap());
        let mut source = exoscope_sources::open(file.path().as_os_str()).unwrap().source;
        let cache = PageCache::install(&mut source, 512);
        let read = |page: u64| {
            let mut byte = [0];
            source.layouts[0]
                .read(PhysAddr(page * PAGE_SIZE + 5), &mut byte)
                .map(|()| byte[0])
                .unwrap()
        };
        // The kernel's own list of this process's mappings is the oracle.
        let mapped = || {
            let maps = procfs::process::Process::myself().unwrap().maps().unwrap();
            let ours = procfs::process::MMapPath::Path(file.path().into());
            let maps = maps.into_iter().filter(|map| map.pathname == ours);
            let pages = maps
                .map(|map| (map.offset / PAGE_SIZE, (map.address.1 - map.address.0) / PAGE_SIZE));
            let mut pages: Vec<u64> = pages
                .filter(|&(_, len)| len < 1024)
                .flat_map(|(first, len)| first..first + len)
                .collect();
            pages.sort_unstable();
            pages
        };
        (0..512).for_each(|page| assert_eq!(read(page), page as u8));
        assert_eq!(mapped(), Vec::from_iter(0..512));

        write(0, 99).unwrap();
        assert_eq!((read(0), read(512)), (99, 0));
        assert_eq!(mapped(), Vec::from_iter([0].into_iter().chain(257..=512)));
        cache.flush();
        assert_eq!(mapped(), [0; 0]);
    }
}
