//! Finds pages that change while their process does not run, and so were written by another.

use std::hash::BuildHasher;

use exoscope_linux::{Content, Damage, Holdings, Look, Region, Space};
use exoscope_memory::{PAGE_SIZE, ReadPlan, VirtAddr};
use foldhash::fast::RandomState;

/// How many pages of one process are compared, each in pieces of 4 KiB.
const MAX_PAGES: usize = 32;
/// Copying and hashing a page costs about as much as this many small reads.
const COST_OF_PAGE: usize = 4;

#[derive(Default)]
pub(super) struct Slumber {
    /// The process's odometer when these pages were read.
    odometer: Option<u64>,
    pages: Vec<(VirtAddr, Page)>,
    /// The pages that were seen to change. They stay suspect for as long as they are executable.
    planted: Vec<VirtAddr>,
    hasher: RandomState,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Page {
    Unknown,
    /// One look found no page here, which is also so for a moment while the kernel moves one.
    SeemedBlank,
    Blank,
    Hashed(u64),
}

impl Slumber {
    pub fn planted_in(&self, region: &Region) -> Option<VirtAddr> {
        self.planted.iter().copied().find(|page| (region.start..region.end).contains(page))
    }

    /// Compares the first pages of these regions with the last look, and says what that cost.
    pub fn compare(
        &mut self,
        look: &Look<'_>,
        held: &Holdings,
        regions: &[Region],
    ) -> Result<usize, Damage> {
        self.planted
            .retain(|page| regions.iter().any(|region| (region.start..region.end).contains(page)));
        let (earlier, then) = (std::mem::take(&mut self.pages), self.odometer.take());
        if regions.is_empty() {
            return Ok(0);
        }
        let Some(odometer) = rest(look, held) else { return Ok(0) };
        let earlier = if then == Some(odometer) { earlier } else { Vec::new() };
        let pages = regions
            .iter()
            .flat_map(|region| (region.start.0..region.end.0).step_by(PAGE_SIZE as usize));
        let mut changed = Vec::new();
        // Bytes that were fetched before the odometer was read may be older than it.
        let pages = look.afresh(&mut ReadPlan::default(), |look| {
            let Ok(spaces) = look.spaces() else { return Ok(Vec::new()) };
            let compare = |at: VirtAddr| {
                let old =
                    earlier.iter().find(|page| page.0 == at).map_or(Page::Unknown, |page| page.1);
                let new = match (old, self.read(spaces.at(held.memory), at)?) {
                    (Page::SeemedBlank | Page::Blank, Page::SeemedBlank) => Page::Blank,
                    // A page may be freed between the reading of its entry and of its bytes.
                    (_, new) if new != old && self.read_afresh(look, held, at)? != new => {
                        Page::Unknown
                    }
                    (_, new) => new,
                };
                if matches!((old, new), (Page::Blank | Page::Hashed(_), Page::Hashed(_)))
                    && old != new
                {
                    changed.push(at);
                }
                Ok((at, new))
            };
            pages
                .take(MAX_PAGES * (look.kernel.page_size() / PAGE_SIZE) as usize)
                .map(VirtAddr)
                .map(compare)
                .collect::<Result<Vec<_>, Damage>>()
        })?;
        let cost = COST_OF_PAGE * pages.len();
        if rest(look, held) == Some(odometer) {
            changed.retain(|page| !self.planted.contains(page));
            self.planted.extend(changed.into_iter().take(MAX_PAGES - self.planted.len()));
            (self.pages, self.odometer) = (pages, Some(odometer));
        }
        Ok(cost)
    }

    fn read_afresh(&self, look: &Look<'_>, held: &Holdings, at: VirtAddr) -> Result<Page, Damage> {
        look.afresh(&mut ReadPlan::default(), |look| {
            look.spaces().map_or(Ok(Page::Unknown), |spaces| self.read(spaces.at(held.memory), at))
        })
    }

    fn read(&self, space: Space<'_, '_>, at: VirtAddr) -> Result<Page, Damage> {
        let mut bytes = [0; PAGE_SIZE as usize];
        Ok(match space.read(at, &mut bytes)? {
            Content::Away => Page::Unknown,
            Content::Untouched => Page::SeemedBlank,
            Content::Present if bytes == [0; PAGE_SIZE as usize] => Page::Blank,
            Content::Present => Page::Hashed(self.hasher.hash_one(bytes)),
        })
    }
}

/// Its odometer now, if it does not run and no other task has its memory.
fn rest(look: &Look<'_>, held: &Holdings) -> Option<u64> {
    look.afresh(&mut ReadPlan::default(), |look| {
        let tasks = look.tasks().ok()?;
        let odometer = tasks.odometer_at_rest(held.task.address)?;
        let is_shared = look.spaces().ok()?.at(held.memory).is_shared().ok()?;
        (!is_shared && tasks.still_holds(held)).then_some(odometer)
    })
}
