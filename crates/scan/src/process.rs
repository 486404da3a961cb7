//! Runs rules over the memory of one process after another. Nothing in the guest is changed.

use exoscope_linux::{Content, Damage, Look, Missing, Region};
use exoscope_memory::{PAGE_SIZE, VirtAddr};
use yara_x::blocks;

use crate::Rules;
use crate::engine::{MAX_MATCHES, ensure_complete};

const PAGE: usize = PAGE_SIZE as usize;
const BLOCK: usize = 4 << 20;
/// A match that is longer can be missed where two blocks meet.
const OVERLAP: usize = 64 << 10;
/// Of a larger mapping of a file, only the pages that the process has touched are read.
const LARGEST_WHOLE_FILE: u64 = 256 << 20;
/// How many pages are tried in one look.
const PAGES_AT_ONCE: usize = 1024;

/// How much of a process was scanned.
#[derive(Clone, Copy, Debug, Default)]
pub struct Coverage {
    /// How many pages were tried.
    pub tried: u64,
    /// How many of its own were in swap, or are a device's.
    pub away: u64,
    /// The first damage that was met.
    pub damage: Option<Damage>,
}

/// A rule sees all of a process at once, though that is read in blocks.
pub struct ProcessScan<'r> {
    scanner: blocks::Scanner<'r>,
    block: Vec<u8>,
    start: VirtAddr,
    failure: Option<String>,
    /// How much of the present process has been scanned.
    pub coverage: Coverage,
}

impl<'r> ProcessScan<'r> {
    /// One that is ready for its first process.
    pub fn new(rules: &'r Rules) -> Self {
        let mut scanner = blocks::Scanner::new(&rules.0);
        scanner.fast_scan(true).max_matches_per_pattern(MAX_MATCHES);
        Self {
            scanner,
            block: Vec::new(),
            start: VirtAddr(0),
            failure: None,
            coverage: Coverage::default(),
        }
    }

    /// Scans a part of a region of an address space, and returns where the next part starts.
    pub fn feed(
        &mut self,
        look: &Look<'_>,
        memory: VirtAddr,
        region: &Region,
        mut at: VirtAddr,
    ) -> Result<VirtAddr, Missing> {
        let (spaces, files) = (look.spaces()?, look.files()?);
        let (space, cache) = (spaces.at(memory), files.page_cache()?);
        let file =
            region.file.filter(|_| region.is_readable() && region.size() <= LARGEST_WHOLE_FILE);
        let contents = file.and_then(|file| files.file(file).ok()).map(|file| file.contents);
        let mut page = [0; PAGE];
        for _ in 0..PAGES_AT_ONCE {
            if at >= region.end {
                break;
            }
            self.coverage.tried += 1;
            let mut next = at + PAGE_SIZE;
            match (space.read(at, &mut page), contents) {
                (Ok(Content::Present), _) => self.add(at, &page),
                (Ok(Content::Away), _) => self.coverage.away += u64::from(region.is_anonymous),
                (Ok(Content::Untouched), Some(contents)) => {
                    let offset = region.offset.wrapping_add(at - region.start);
                    if cache.read(contents, offset, &mut page) == Ok(Content::Present) {
                        self.add(at, &page);
                    }
                }
                (Ok(Content::Untouched), None) => next = space.after_untouched(at).unwrap_or(next),
                (Err(damage), _) => {
                    self.coverage.damage.get_or_insert(damage);
                    next = region.end;
                }
            }
            at = if next > at { next } else { region.end };
        }
        Ok(at)
    }

    fn add(&mut self, at: VirtAddr, page: &[u8]) {
        if at != self.start + self.block.len() as u64 {
            self.flush(0);
            self.start = at;
        } else if self.block.len() >= BLOCK {
            self.flush(OVERLAP);
        }
        self.block.extend(page);
    }

    fn flush(&mut self, kept: usize) {
        if !self.block.is_empty()
            && let Err(error) = self.scanner.scan(self.start.0 as usize, &self.block)
        {
            self.failure.get_or_insert(error.to_string());
        }
        let done = self.block.len() - kept;
        self.block.drain(..done);
        self.start = self.start + done as u64;
    }

    /// Ends a process, and returns each rule that it matches, with the address of its first match.
    pub fn finish(&mut self) -> Result<Vec<(String, Option<VirtAddr>)>, String> {
        self.flush(0);
        self.coverage = Coverage::default();
        let (results, failure) = (self.scanner.finish(), self.failure.take());
        let results = results.map_err(|error| error.to_string())?;
        ensure_complete(&results)?;
        let found = results.matching_rules().map(|rule| {
            let matches = rule.patterns().flat_map(|pattern| pattern.matches());
            let first = matches.map(|found| VirtAddr(found.range().start as u64)).min();
            (rule.identifier().into(), first)
        });
        failure.map_or(Ok(found.collect()), Err)
    }
}
