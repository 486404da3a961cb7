//! Write protection by userfaultfd, in both its modes.
//!
//! Only pages that exist are protected. Marks in the holes would cost page tables for all of a sparse
//! area, keep huge pages from forming, and look to CRIU like pages in swap. So a page has changed if
//! it is there without protection, or was there and has gone.
//!
//! A private mapping of a file keeps its marks when its pages are discarded. It is not protected at
//! all, and each page that the process has written there is always named.

mod descriptor;
mod handler;
mod scan;

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::OFlags;
use rustix::io::Errno;

use self::descriptor::{Descriptor, Mode};
use self::handler::Handler;
use super::Backend;
use super::pagemap::{self, BLOCK_PAGES, PROTECTED, is_own};
use crate::error::{Error, Result};
use crate::layout::{Area, Backing, Layout};
use crate::pages::Pages;
use crate::process::{Claim, Process, has_pins};
use crate::{Changes, Lapse, PAGE_SIZE};

/// The top of a thread's stack, where the C library keeps its id. The kernel clears that for whoever
/// joins the thread, at a point where it no longer waits for a handler.
const THREAD_BLOCK: u64 = 2 * PAGE_SIZE;

pub(super) struct Protector {
    descriptor: Arc<Descriptor>,
    pagemap: OwnedFd,
    status: OwnedFd,
    has_pins: bool,
    /// Without one, the kernel lifts the protection by itself.
    handler: Option<Handler>,
    registered: Pages,
    /// The whole mappings that those pages lie in.
    mappings: Vec<Range<u64>>,
    /// The pages of its own that the process had at the last collection.
    own: Pages,
    _claim: Claim,
}

/// The pages of its own that a process is known to have, and those that are not protected.
#[derive(Default)]
struct Survey {
    own: Pages,
    open: Pages,
}

impl Protector {
    pub fn with_handler(process: &Process) -> Result<Self> {
        let mut protector = Self::open(process, Mode::Blocking)?;
        protector.handler = Some(Handler::start(protector.descriptor.clone(), process.is_own)?);
        Ok(protector)
    }

    pub fn with_scan(process: &Process) -> Result<Self> {
        Self::open(process, Mode::Asynchronous)
    }

    fn open(process: &Process, mode: Mode) -> Result<Self> {
        let (pagemap, claim) =
            (process.file("pagemap", OFlags::RDONLY)?, process.claim("pagemap")?);
        Ok(Self {
            descriptor: Arc::new(Descriptor::open(process, mode)?),
            pagemap,
            status: process.file("status", OFlags::RDONLY)?,
            has_pins: false,
            handler: None,
            registered: Pages::default(),
            mappings: Vec::new(),
            own: Pages::default(),
            _claim: claim,
        })
    }

    /// Registers every anonymous mapping that it can, and returns the pages of those that had stayed so.
    ///
    /// To register a part would split the mapping, which the process could then no longer `mremap`.
    fn register(&mut self, layout: &Layout) -> Pages {
        let (mut kept, mut registered) = (Pages::default(), Pages::default());
        self.mappings.clear();
        for areas in layout.0.chunk_by(|a, b| a.whole == b.whole) {
            let Area { whole, backing: Backing::Zeros, .. } = &areas[0] else { continue };
            let is_known = self.registered.within(whole).next().is_some();
            if is_known && self.descriptor.is_registered(whole) {
                areas.iter().for_each(|area| kept.push(area.range.clone()));
            } else if self.descriptor.register(whole).is_err() {
                continue;
            }
            areas.iter().for_each(|area| registered.push(area.range.clone()));
            self.mappings.push(whole.clone());
        }
        self.registered = registered;
        kept
    }

    fn read_pagemap(&self, pages: &Pages) -> Result<Survey> {
        let (mut survey, mut entries) = (Survey::default(), [0; BLOCK_PAGES]);
        for block in pagemap::blocks(pages)? {
            pagemap::read(&self.pagemap, block, &mut entries).map_err(Error::of("read pagemap"))?;
            let is_open = |entry| is_own(entry) && entry & PROTECTED == 0;
            pagemap::select(&mut survey.own, block, |at| is_own(entries[at]));
            pagemap::select(&mut survey.open, block, |at| is_open(entries[at]));
        }
        Ok(Survey { own: survey.own.intersection(pages), open: survey.open.intersection(pages) })
    }

    /// Protects the open pages of each area, and returns any more that it protected with them.
    fn protect(&self, layout: &Layout, open: &Pages) -> Result<Pages> {
        let mut later = Pages::default();
        for area in layout.0.iter().filter(|area| self.registered.covers(&area.range)) {
            let outcome = if self.handler.is_some() {
                let spared = if area.is_guarded { THREAD_BLOCK } else { 0 };
                let mut runs = open.within(&(area.range.start..area.range.end - spared));
                runs.try_for_each(|run| self.descriptor.protect(&run, true))
            } else {
                scan::protect(&self.pagemap, open.within(&area.range), &mut later)
            };
            // The area has just changed. What is left open is named again.
            if let Err(errno) = outcome
                && errno != Errno::NOENT
            {
                return Err(Error::of("protect pages")(errno));
            }
        }
        Ok(later)
    }
}

impl Drop for Protector {
    /// A child that has not run yet still has the descriptor, and would keep the next tracker out.
    fn drop(&mut self) {
        self.mappings.iter().for_each(|mapping| _ = self.descriptor.unregister(mapping));
    }
}

impl Backend for Protector {
    fn collect(&mut self, layout: &Layout, _is_held: bool) -> Result<Changes> {
        let kept = self.register(layout);
        let private = layout.pages_of(|area| area.backing != Backing::Shared);
        let Survey { own, open } = match self.handler {
            Some(_) => self.read_pagemap(&private)?,
            None => scan::survey(&self.pagemap, &private, &self.registered)
                .map_err(Error::of("scan pagemap"))?,
        };
        let later = self.protect(layout, &open)?;
        let clean = own.without(&open).intersection(&kept).without(&later);
        let own = own.union(&later);
        let pages = own.union(&self.own).without(&clean);
        self.own = own;
        let has_pins = has_pins(&self.status)?;
        let had_pins = std::mem::replace(&mut self.has_pins, has_pins);
        Ok(Changes { pages, lapse: (has_pins || had_pins).then_some(Lapse::Pinned) })
    }
}
