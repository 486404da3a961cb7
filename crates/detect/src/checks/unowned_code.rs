//! Executable kernel memory that no record accounts for.

use std::ops::Range;
use std::time::{Duration, Instant};

use exoscope_linux::x86::INT3;
use exoscope_linux::{
    Look, Missing, ModuleState, Owner, Phase, RegionKind, Unreadable, Walk, whole_pages,
};
use exoscope_memory::{CHUNK_SIZE, LeafTable, Mapping, PAGE_SIZE, VirtAddr};
use foldhash::{HashMap, HashSet};

use super::places::Places;
use super::{Check, Observation, Pace, Purpose, Setup};
use crate::{CheckName, Finding};

/// Last-level tables outside the kernel's own area that a watch reads in one run. They map 2 GiB.
const TABLES_PER_RUN: usize = 1024;
/// A healthy kernel has a few thousand pages that need a closer look.
const MAX_PAGES: usize = 1 << 17;
/// The longest that a load or an unload excuses code, since the guest says whether one goes on.
const LONGEST_MOVE: Duration = Duration::from_secs(10);
/// `brk #0x100`.
const ARM_FILLER: [u8; 4] = [0, 0x20, 0x20, 0xd4];
const SHOWN_BYTES: usize = 16;

pub(super) struct UnownedCode {
    purpose: Purpose,
    next_table: usize,
    /// When each stretch that was unowned in the last look was first seen.
    seen: HashMap<VirtAddr, Instant>,
    /// Those of them that were seen while no code was being moved.
    settled: HashSet<VirtAddr>,
}

impl UnownedCode {
    pub fn new(setup: &Setup) -> Self {
        Self {
            purpose: setup.purpose,
            next_table: 0,
            seen: HashMap::default(),
            settled: HashSet::default(),
        }
    }

    /// What is executable, in this run's share of the tables.
    fn executable(
        &mut self,
        look: &Look<'_>,
        gaps: &mut Vec<String>,
    ) -> Result<Vec<Mapping>, Missing> {
        let (view, image) = (look.space.view(), look.kernel.image()?);
        let area = look.module_area();
        let survey = look.kernel.page_tables.survey(view);
        gaps.extend(
            survey
                .is_cut_short
                .then(|| "the kernel's page tables form a loop, or exceed the limit".into()),
        );
        let count = survey.leaves.len().max(1);
        let share = if self.purpose == Purpose::Once { count } else { TABLES_PER_RUN };
        let suspect: HashSet<u64> = self.seen.keys().map(|start| start.0 / CHUNK_SIZE).collect();
        let is_due = |&(index, leaf): &(usize, &LeafTable)| {
            (index + count - self.next_table % count) % count < share
                || leaf.start + CHUNK_SIZE > image.whole.start.min(area.start)
                    && leaf.start < area.end.max(image.whole.end)
                || suspect.contains(&(leaf.start.0 / CHUNK_SIZE))
        };
        let mut mappings = survey.large;
        for (_, leaf) in survey.leaves.iter().enumerate().filter(is_due) {
            leaf.add_executable(view, &mut mappings);
            if mappings.len() > MAX_PAGES {
                gaps.push(format!("more than the limit of {MAX_PAGES} mappings are executable"));
                break;
            }
        }
        self.next_table = (self.next_table + share) % count;
        mappings.sort_unstable_by_key(|mapping| mapping.start);
        Ok(mappings)
    }
}

impl Check for UnownedCode {
    fn run(&mut self, look: &Look<'_>) -> Result<Observation, Unreadable> {
        look.kernel.ensure_described()?;
        let mut text = look.kernel.image()?.text.clone();
        // Before Linux 5.5, the notes and the table of exceptions shared the code's rights.
        let symbol = |name| look.kernel.symbols.address(name);
        if let Some((end, constants)) = symbol("__stop___ex_table").zip(symbol("__start_rodata"))
            && (text.end..constants).contains(&end)
        {
            text.end = end;
        }
        let text = whole_pages(&text);
        if !look.has_no_execute() || !look.protects_modules() {
            return Err(Missing::Mechanism(
                "the rights of its pages (rodata=off, noexec=off, or no PAE)",
            )
            .into());
        }
        if look.kernel.is_before((4, 4)) {
            return Err(Missing::Mechanism(
                "the rights of its pages to keep data from running, as Linux 4.4 began to",
            )
            .into());
        }
        let mut observation = Observation::default();
        if self.purpose == Purpose::Probe || look.phase()? != Phase::Running {
            return Ok(observation);
        }
        let was_moving = look.is_moving_code();
        let mappings = self.executable(look, &mut observation.gaps)?;
        let judge = Judge::new(look, &mut observation.gaps)?;
        let pages = mappings.iter().flat_map(|mapping| {
            let whole = mapping.start..mapping.start + mapping.len;
            // The kernel's own code is most of it.
            let parts =
                [whole.start..whole.end.min(text.start), whole.start.max(text.end)..whole.end];
            parts
                .into_iter()
                .flat_map(|part| (part.start.0..part.end.0).step_by(PAGE_SIZE as usize))
        });
        let stretches = judge.unowned(pages.map(VirtAddr), &mut observation.gaps);

        let (now, is_moving) =
            (Instant::now(), !stretches.is_empty() && (was_moving || look.is_moving_code()));
        self.seen = stretches
            .iter()
            .map(|range| (range.start, self.seen.get(&range.start).copied().unwrap_or(now)))
            .collect();
        let is_settled = |(start, since): &(&VirtAddr, &Instant)| {
            !is_moving || self.settled.contains(start) || now - **since >= LONGEST_MOVE
        };
        self.settled = self.seen.iter().filter(is_settled).map(|(&start, _)| start).collect();
        let settled = stretches.iter().filter(|range| self.settled.contains(&range.start));
        if self.purpose == Purpose::Once
            && let Some(range) = stretches.iter().find(|range| !self.settled.contains(&range.start))
        {
            let start = range.start;
            observation.is_delayed = observation.gaps.is_empty();
            observation.gaps.push(format!("nobody owns the code at {start}, while the kernel says that it is loading or freeing some"));
        }
        observation.suspects = settled.map(|range| judge.finding(range)).collect();
        Ok(observation)
    }

    fn pace(&self) -> Pace {
        if self.seen.len() > self.settled.len() { Pace::EverySweep } else { Pace::Periodic }
    }
}

struct Judge<'l, 'a> {
    places: Places<'l, 'a>,
    /// The pages that BPF has in use without naming them.
    bpf: HashSet<VirtAddr>,
    is_blind: bool,
}

impl<'l, 'a> Judge<'l, 'a> {
    fn new(look: &'l Look<'a>, gaps: &mut Vec<String>) -> Result<Self, Missing> {
        let places = Places::new(look);
        places.map().missing.clone().map_or(Ok(()), Err)?;
        let mut damage = places.gaps();
        let in_use = |packs: Walk<(VirtAddr, bool)>| Walk {
            items: packs
                .items
                .into_iter()
                .filter_map(|(page, is_used)| is_used.then_some(page))
                .collect(),
            damage: packs.damage,
        };
        let mut bpf = HashSet::default();
        // A kernel that lacks either has no such pages.
        for walk in
            [look.bpf_pack_pages().map(in_use), look.bpf_struct_ops_pages()].into_iter().flatten()
        {
            bpf.extend(walk.items);
            damage.extend(walk.damage.map(|damage| damage.in_table("BPF's memory")));
        }
        let is_blind = !damage.is_empty();
        gaps.extend(damage);
        Ok(Self { places, bpf, is_blind })
    }

    /// The runs of these pages that hold code of nobody's.
    fn unowned(
        &self,
        pages: impl Iterator<Item = VirtAddr>,
        gaps: &mut Vec<String>,
    ) -> Vec<Range<VirtAddr>> {
        let (look, mut stretches) = (self.places.look, Vec::<Range<VirtAddr>>::new());
        let (mut bytes, mut program_end) = ([0; PAGE_SIZE as usize], VirtAddr(0));
        for (count, page) in pages.filter(|_| !self.is_blind).enumerate() {
            if count == MAX_PAGES {
                gaps.push(format!("more than the limit of {MAX_PAGES} pages are executable"));
                break;
            }
            // What the source does not have is a device's memory.
            if page < program_end
                || self.is_owned(page)
                // Rights are given to whole pages, which may be larger than these.
                || look.kernel.page_size() > PAGE_SIZE && self.is_owned(page - page.0 % look.kernel.page_size())
                || look.space.read(page, &mut bytes).is_err()
                || is_inert(&bytes)
                || look.is_mirrored_code(page)
            {
                continue;
            }
            if let Some(len) = look.lone_bpf_program(page) {
                program_end = page + len;
            } else if let Some(last) = stretches.last_mut().filter(|last| last.end == page) {
                last.end = page + PAGE_SIZE;
            } else {
                stretches.push(page..page + PAGE_SIZE);
            }
        }
        stretches
    }

    fn is_owned(&self, page: VirtAddr) -> bool {
        let map = self.places.map();
        match map.owner(page) {
            Some(Owner::Kernel(kind)) => kind == RegionKind::Text,
            // A module's pages get their rights while it loads.
            Some(Owner::Module(index, RegionKind::Data | RegionKind::ReadOnly)) => {
                map.modules[index].module.state != ModuleState::Live
            }
            _ => map.owns_page(page) || self.bpf.contains(&page),
        }
    }

    fn finding(&self, range: &Range<VirtAddr>) -> Finding {
        let (look, start, size) = (self.places.look, range.start, range.end - range.start);
        let summary = match self.places.owner(start) {
            Some(_) => format!(
                "{size} bytes of data at {start} ({}) are executable",
                self.places.name(start)
            ),
            None => format!("{size} bytes of kernel code at {start} belong to nobody"),
        };
        let mut bytes = [0; PAGE_SIZE as usize];
        let _ = look.space.read(start, &mut bytes);
        let first = bytes.iter().position(|&byte| byte != 0 && byte != INT3).unwrap_or(0);
        let code = hex::encode(&bytes[first..bytes.len().min(first + SHOWN_BYTES)]);
        let evidence = format!(
            "the page tables let the kernel run them, but they are no code of the kernel, a module, BPF, ftrace or a kprobe; {} holds {code}",
            start + first as u64
        );
        Finding::new(look.kernel, CheckName::UnownedCode, start, summary, evidence)
            .address("address", start)
            .number("size", size)
            .text("bytes", code.as_str())
    }
}

/// Whether a page holds only filler, and the thunks that each jump to a register.
fn is_inert(page: &[u8]) -> bool {
    // Asking with no early exit lets the compiler use vector instructions.
    let is_all = |filler| page.iter().fold(true, |is_all, &byte| is_all & (byte == filler));
    is_all(INT3)
        || page.as_chunks().0.iter().all(|word| *word == ARM_FILLER)
        || is_all(0)
        || page.split(|&byte| byte == INT3).all(|code| {
            matches!(
                code.strip_prefix(&[0xd6, 0x75, 0xfd]).unwrap_or(code),
                [] | [0xff, 0xe0..=0xe7] | [0x41, 0xff, 0xe0..=0xe7]
            )
        })
}
