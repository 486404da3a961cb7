//! Physical memory, the kernel's and a process's.

use std::ops::Range;

use exoscope_linux::{GuestText, LookError, TaskId, Unreadable};
use exoscope_memory::{
    Architecture, Glance, PAGE_SIZE, PageTables, PhysAddr, ReadError, Regions, VirtAddr,
};
use rustix::time::{ClockId, Timespec, clock_gettime};

use crate::error::Problem;
use crate::{Error, ErrorKind, Guest, Result};

/// What an address counts in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Space {
    /// The guest's RAM. For a PV guest of Xen's, these are the machine's addresses.
    Physical,
    /// The kernel's virtual addresses.
    Kernel,
    /// Those of the process with this id, and the kernel's above them.
    Process(u32),
    /// Those of the page tables at this physical address, which may be a value of CR3.
    Tables(u64),
}

/// What single reads have learnt.
#[derive(Default)]
pub(crate) struct Recall {
    /// The tick of the host's clock in which the guest was last seen to run the same kernel.
    tick: Timespec,
    /// The kernel's, for that tick.
    regions: Box<Regions>,
    /// The process that was read last.
    task: Option<TaskId>,
}

impl Guest {
    /// Fills `into` from an address. It fails with [`ErrorKind::BadAddress`] unless all of that is in
    /// memory: a page that is swapped out, or that a process has never used, is not.
    ///
    /// ```no_run
    /// use exoscope::{Guest, Space};
    ///
    /// let mut guest = Guest::open("web-1")?;
    /// let start = guest.maps(Some(1))?.rows[0].start;
    /// let mut magic = [0; 4];
    /// guest.read(Space::Process(1), start, &mut magic)?;
    /// assert_eq!(&magic, b"\x7fELF");
    /// # Ok::<(), exoscope::Error>(())
    /// ```
    #[inline(always)]
    pub fn read(&mut self, space: Space, address: u64, into: &mut [u8]) -> Result<()> {
        if self.peek(space, address, into) {
            return Ok(());
        }
        self.copy(space, address, into)?.1.map_err(|error| self.bad_address(error))
    }

    /// Reads as far as the pages are in memory, and returns how many bytes that was.
    #[inline(always)]
    pub fn read_some(&mut self, space: Space, address: u64, into: &mut [u8]) -> Result<usize> {
        if self.peek(space, address, into) {
            return Ok(into.len());
        }
        Ok(self.copy(space, address, into)?.0)
    }

    /// The text that ends at a NUL, or else after `limit` bytes.
    pub fn read_text(&mut self, space: Space, address: u64, limit: usize) -> Result<GuestText> {
        let mut text = Vec::new();
        while text.len() < limit {
            let (done, at) = (text.len(), VirtAddr(address) + text.len() as u64);
            let part = (PAGE_SIZE - at.page_offset()).min(done.max(64) as u64) as usize;
            text.resize(limit.min(done + part), 0);
            self.read(space, at.0, &mut text[done..])?;
            if let Some(end) = text[done..].iter().position(|&byte| byte == 0) {
                return Ok(text[..done + end].into());
            }
        }
        Ok(text[..].into())
    }

    /// The physical address behind an address.
    pub fn translate(&mut self, space: Space, address: u64) -> Result<u64> {
        let Some(tables) = self.tables(space, address)? else { return Ok(address) };
        let found = Glance::new(self.kernel.memory(&self.opened.source))
            .translate(tables, VirtAddr(address));
        self.ensure_healthy()?;
        found.map(|at| at.0).map_err(|error| self.bad_address(error))
    }

    /// The physical address of a space's top-level page table. A kernel thread has the kernel's.
    pub fn page_table(&mut self, space: Space) -> Result<u64> {
        Ok(self.tables(space, 0)?.unwrap_or(self.kernel.page_tables).root.0)
    }

    /// The process whose top-level page table lies at an address, which may be a value of CR3.
    pub fn owner_of_page_table(&mut self, root: u64) -> Result<Option<u32>> {
        self.look(|look| {
            let (tasks, root) = (look.tasks()?, look.kernel.page_tables.paging.root_in(root));
            let roots =
                tasks.list().items.into_iter().filter_map(|task| {
                    Some((task.pid, tasks.page_tables(task.address).ok()?.root))
                });
            let roots = Vec::from_iter(roots);
            // With page-table isolation, user mode has a table of its own in the next page.
            Ok([root, root - PAGE_SIZE]
                .iter()
                .find_map(|root| roots.iter().find(|own| own.1 == *root))
                .map(|own| own.0))
        })
    }

    /// The physical addresses that can hold RAM, in order.
    pub fn ram(&self) -> Vec<Range<u64>> {
        let ranges = self.kernel.memory(&self.opened.source).ranges();
        ranges.into_iter().map(|range| range.start.0..range.end.0).collect()
    }

    /// The short way to most of the kernel's data. If it fails, the long way says why.
    #[inline(always)]
    fn peek(&self, space: Space, address: u64, into: &mut [u8]) -> bool {
        let memory = self.kernel.memory(&self.opened.source);
        space == Space::Kernel
            && clock_gettime(ClockId::MonotonicCoarse) == self.recall.tick
            && self.recall.regions.peek(memory, VirtAddr(address), into).is_some()
            && memory.health().is_ok()
    }

    /// How many bytes were read, and why that is not all.
    #[inline(never)]
    fn copy(
        &mut self,
        space: Space,
        address: u64,
        into: &mut [u8],
    ) -> Result<(usize, std::result::Result<(), ReadError>)> {
        let tables = self.tables(space, address)?;
        let memory = self.kernel.memory(&self.opened.source);
        let (glance, mut done, mut outcome) = (Glance::new(memory), 0, Ok(()));
        // One call of the source's is the fastest way to a large piece of RAM.
        if tables.is_none()
            && into.len() > PAGE_SIZE as usize
            && glance.read(PhysAddr(address), into).is_ok()
        {
            done = into.len();
        }
        while done < into.len() && outcome.is_ok() {
            let at = VirtAddr(address) + done as u64;
            let end = into.len().min(done + (PAGE_SIZE - at.page_offset()) as usize);
            let place = match (space, tables) {
                (Space::Kernel, Some(tables)) => {
                    glance.translate_by(&mut self.recall.regions, tables, at)
                }
                (_, Some(tables)) => glance.translate(tables, at),
                (_, None) => Ok(PhysAddr(at.0)),
            };
            outcome = place
                .and_then(|place| glance.read(place, &mut into[done..end]))
                .map(|()| done = end);
        }
        drop(glance);
        self.ensure_healthy().map(|()| (done, outcome))
    }

    /// The tables that translate an address, unless it is physical.
    #[inline(always)]
    pub(crate) fn tables(&mut self, space: Space, address: u64) -> Result<Option<PageTables>> {
        self.refresh()?;
        let own = self.kernel.page_tables;
        let is_kernels = || self.kernel.is_high(VirtAddr(address));
        Ok(Some(match space {
            Space::Physical => return Ok(None),
            Space::Kernel => own,
            Space::Process(pid) if is_kernels() => self.tables_of(pid).map(|_| own)?,
            Space::Process(pid) => self.tables_of(pid)?,
            Space::Tables(_)
                if self.kernel.architecture() == Architecture::Arm64 && is_kernels() =>
            {
                own
            }
            Space::Tables(root) => own.of_process(own.paging.root_in(root)),
        }))
    }

    /// Asking after the guest costs a hundred reads, so it is done once in each tick of the host's.
    #[inline(always)]
    pub(crate) fn refresh(&mut self) -> Result<()> {
        let tick = clock_gettime(ClockId::MonotonicCoarse);
        if tick == self.recall.tick { Ok(()) } else { self.begin_tick(tick) }
    }

    #[cold]
    fn begin_tick(&mut self, tick: Timespec) -> Result<()> {
        self.look(|_| Ok(()))?;
        (self.recall.tick, *self.recall.regions) = (tick, Regions::default());
        Ok(())
    }

    fn tables_of(&mut self, pid: u32) -> Result<PageTables> {
        let last = self.recall.task.filter(|task| task.pid == pid);
        let found = self.look(|look| {
            let tasks = look.tasks()?;
            let is_it = |task: &TaskId| task.pid == pid;
            let task = match last
                .filter(|&task| tasks.is_alive(task))
                .or_else(|| tasks.list().items.into_iter().find(is_it))
            {
                None => tasks.census()?.processes.iter().map(|seen| seen.task).find(is_it),
                task => task,
            };
            task.map(|task| match tasks.page_tables(task.address) {
                Err(Unreadable::Missing(missing)) => Err(missing),
                // It has no memory of its own.
                tables => Ok((task, tables.unwrap_or(look.kernel.page_tables))),
            })
            .transpose()
        })?;
        let (task, tables) = found.ok_or_else(|| self.no_process(pid))?;
        self.recall.task = Some(task);
        Ok(tables)
    }

    #[inline(always)]
    fn ensure_healthy(&self) -> Result<()> {
        let health = self.kernel.memory(&self.opened.source).health();
        health.map_err(|lost| Problem::from(LookError::Lost(lost)).at(&self.target))
    }

    #[cold]
    pub(crate) fn bad_address(&self, error: ReadError) -> Error {
        let hint = "check the address and its space; a page that is swapped out or was never used cannot be read";
        Problem::new(ErrorKind::BadAddress, error, hint).at(&self.target)
    }
}
