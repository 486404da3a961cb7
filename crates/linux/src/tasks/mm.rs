//! `struct mm_struct`: a process's memory.

use exoscope_memory::{PAGE_SIZE, PageTables, VirtAddr};
use exoscope_types::Integer;

use super::Tasks;
use crate::kernel::Layout;
use crate::{GuestText, Kernel, Missing, Unreadable};

/// A longer command line is cut here.
const MAX_COMMAND_LINE: u64 = 64 << 10;
/// Tasks can share their arguments, so a few pages could cost us gigabytes. Past this total in one
/// look, command lines are cut shorter.
const ALL_COMMAND_LINES: u64 = 8 << 20;
const SHORT_COMMAND_LINE: u64 = 256;
/// `NR_CPUS` is no higher on x86.
const MAX_CPUS: u32 = 8192;

struct MmLayout {
    of_task: Integer,
    page_tables: Integer,
    arguments_start: Integer,
    arguments_end: Integer,
    environment_end: Integer,
}

impl Layout for MmLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let mm = kernel.structure("mm_struct")?;
        Ok(Self {
            of_task: kernel.integer("task_struct.mm")?,
            page_tables: mm.integer("pgd")?,
            arguments_start: mm.integer("arg_start")?,
            arguments_end: mm.integer("arg_end")?,
            environment_end: mm.integer("env_end")?,
        })
    }
}

struct MappedPages(Integer);

impl Layout for MappedPages {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        kernel.integer("mm_struct.total_vm").map(Self)
    }
}

struct RssLayout {
    /// The counts of file, anonymous and shared pages, each with the pointer to its per-CPU part.
    counters: Vec<(Integer, Option<Integer>)>,
    cpu_offsets: VirtAddr,
    cpu_count: VirtAddr,
}

impl Layout for RssLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let stat = kernel.structure("mm_struct")?.require("rss_stat")?;
        let counter = |index| -> Result<_, Missing> {
            // Linux 6.2 made each count a `percpu_counter`.
            let Ok(counters) = stat.array() else {
                return Ok((stat.require("count")?.array()?.element(index)?.integer()?, None));
            };
            let counter = counters.element(index)?;
            Ok((
                counter.require("count")?.integer()?,
                Some(counter.require("counters")?.integer()?),
            ))
        };
        Ok(Self {
            // Between them lies the count of pages in swap. Linux 4.5 added the last.
            counters: [0, 1, 3]
                .into_iter()
                .take(if kernel.is_before((4, 5)) && counter(3).is_err() { 2 } else { 3 })
                .map(counter)
                .collect::<Result<_, _>>()?,
            cpu_offsets: kernel.symbols.require("__per_cpu_offset")?,
            cpu_count: kernel.symbols.require("nr_cpu_ids")?,
        })
    }
}

impl Tasks<'_, '_> {
    /// The page tables of a task, unless it is a kernel thread or has exited.
    pub fn page_tables(&self, task: VirtAddr) -> Result<PageTables, Unreadable> {
        self.tables_of(self.look.pointer(task, self.look.kernel.layout::<MmLayout>()?.of_task)?)
    }

    fn tables_of(&self, mm: VirtAddr) -> Result<PageTables, Unreadable> {
        let (look, layout) = (self.look, self.look.kernel.layout::<MmLayout>()?);
        let root = look.space.translate(look.pointer(mm, layout.page_tables)?)?;
        Ok(look.kernel.page_tables.of_process(root))
    }

    pub(super) fn virtual_bytes(&self, mm: VirtAddr) -> Result<u64, Unreadable> {
        let MappedPages(pages) = *self.look.kernel.layout()?;
        Ok(self.look.integer(mm, pages)?.saturating_mul(self.look.kernel.page_size()))
    }

    pub(super) fn resident_bytes(&self, mm: VirtAddr) -> Result<u64, Unreadable> {
        let (look, layout) = (self.look, self.look.kernel.layout::<RssLayout>()?);
        let cpus = look.space.word::<u32>(layout.cpu_count)?.min(MAX_CPUS);
        let mut pages = 0_u64;
        for &(count, per_cpu) in &layout.counters {
            let mut count = look.signed(mm, count)?;
            if let Some(per_cpu) = per_cpu {
                let part = look.pointer(mm, per_cpu)?;
                for cpu in 0..u64::from(cpus) {
                    let offset = look.integer(
                        layout.cpu_offsets,
                        Integer { offset: cpu * u64::from(per_cpu.size), ..per_cpu },
                    )?;
                    count = count.saturating_add(
                        (look.space.word::<u32>(look.kernel.wrap(part + offset))? as i32).into(),
                    );
                }
            }
            pages = pages.saturating_add(count.max(0) as u64);
        }
        Ok(pages.saturating_mul(look.kernel.page_size()))
    }

    /// Says so once command lines are being cut short.
    pub fn command_line_warning(&self) -> Option<String> {
        (self.command_bytes.get() > ALL_COMMAND_LINES).then(|| {
            format!("the command lines exceed {} MiB, so the rest are cut at {SHORT_COMMAND_LINE} bytes", ALL_COMMAND_LINES >> 20)
        })
    }

    pub(super) fn command_line(&self, mm: VirtAddr) -> Result<GuestText, Unreadable> {
        let (look, layout) = (self.look, self.look.kernel.layout::<MmLayout>()?);
        let tables = self.tables_of(mm)?;
        let start = look.pointer(mm, layout.arguments_start)?;
        let read = |len: u64| {
            self.command_bytes.set(self.command_bytes.get() + len);
            let mut bytes = vec![0; len as usize];
            look.space.read_other(tables, start, &mut bytes).map(|()| bytes)
        };
        let len = look.integer(mm, layout.arguments_end)?.saturating_sub(start.0);
        let limit = if self.command_line_warning().is_none() {
            MAX_COMMAND_LINE
        } else {
            SHORT_COMMAND_LINE
        };
        let mut bytes = read(len.min(limit))?;
        // A program that renames itself may write on into its environment, up to a NUL.
        if len <= limit && bytes.last().is_some_and(|&last| last != 0) {
            let room = look.integer(mm, layout.environment_end)?.saturating_sub(start.0);
            return Ok(GuestText::from_c(&read(room.max(len).min(limit.min(PAGE_SIZE)))?));
        }
        bytes.truncate(bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1));
        bytes.iter_mut().filter(|byte| **byte == 0).for_each(|byte| *byte = b' ');
        Ok(bytes[..].into())
    }
}
