//! Keeps watch over the memory of the kernel and its modules that should not change.
//!
//! That is tens of megabytes, so it is cut into slices, and each is hashed at a random moment of
//! its own. Only one whose hash has changed is judged.

mod baseline;
mod bytes;
mod slice;

use std::cell::Cell;
use std::ops::Range;
use std::time::{Duration, Instant};

use exoscope_linux::{
    Look, Module, ModuleState, Modules, Phase, RegionKind, Unreadable, whole_pages,
};
use exoscope_memory::{ReadError, VirtAddr};

use self::bytes::Hasher;
pub(super) use self::bytes::differences;
use self::slice::Slice;
use super::{Observation, Pace, Purpose, Setup};
use crate::Finding;
use crate::archive::Notebook;

/// Small enough to stay in the processor's cache between its copy and its hash.
pub(super) const SLICE_SIZE: u64 = 64 << 10;
/// The modules of a large machine have some 100 MiB of each kind.
const MAX_BYTES: u64 = 512 << 20;
/// Their tables of symbols and of sites have some 15 MiB.
const MAX_TABLES: u64 = 128 << 20;
/// The share of the time that a watch may spend. A slow host then takes longer to get round.
const DUTY: f64 = 0.2;
const LEAST_BUDGET: Duration = Duration::from_millis(2);
/// The guest says whether it is patching, so a watch believes that for no longer than this.
const LONGEST_PATCH: Duration = Duration::from_secs(30);
const ROLL_CALLS_PER_PERIOD: u32 = 5;

/// Says what is wrong with one kind of memory, in one look.
pub(super) trait Judge<'a> {
    const KIND: RegionKind;
    /// What it knows of one area, for as long as that exists.
    type Notes;

    fn look(&self) -> &Look<'a>;

    fn notes(
        &self,
        module: Option<&Module>,
        range: &Range<VirtAddr>,
    ) -> Result<Self::Notes, Unreadable>;

    /// The first address from `at` on where a slice may end.
    fn cut(&self, _: &Self::Notes, at: VirtAddr) -> VirtAddr {
        at
    }

    /// Has `read` get a slice, and takes out of it what comes and goes.
    fn sample(
        &self,
        _: VirtAddr,
        read: impl FnOnce() -> Result<Vec<u8>, ReadError>,
    ) -> Result<Sample, ReadError> {
        Ok(Sample { bytes: read()?, is_probed: false, is_patching: false })
    }

    /// A digest of the records on which verdicts may rest.
    fn records(&self) -> u64 {
        0
    }

    fn verdict(&self, notes: &Self::Notes, case: Case<'_>) -> Verdict;
}

pub(super) struct Sample {
    pub bytes: Vec<u8>,
    pub is_probed: bool,
    pub is_patching: bool,
}

/// A slice that is to be judged.
pub(super) struct Case<'c> {
    pub start: VirtAddr,
    pub sample: &'c Sample,
    /// What it held at the baseline.
    pub before: Option<Vec<u8>>,
    /// Whether some of it has never been found right, and so must be judged by itself.
    pub is_unproven: bool,
}

#[derive(Default)]
pub(super) struct Verdict {
    pub faults: Vec<Fault>,
    /// Whether something was excused as being patched just now.
    pub is_provisional: bool,
    /// Whether something was excused by the records that [`Judge::records`] digests.
    pub rests_on_records: bool,
}

pub(super) struct Fault {
    /// The function or the words that it is in.
    pub extent: Range<VirtAddr>,
    /// Whether it differs from the baseline. If not, the baseline has it too.
    pub is_change: bool,
    /// Few faults of a slice are put into words.
    pub finding: Option<Finding>,
}

pub(super) struct Patrol<N> {
    pub purpose: Purpose,
    notebook: Option<Notebook>,
    hasher: Hasher,
    areas: Vec<Area<N>>,
    records: u64,
    roll_call_at: Option<Instant>,
    rests_since: Instant,
    /// What the last roll call could not read.
    gaps: Vec<String>,
    /// The bytes of the areas, and of the tables behind their notes. What a roll call reads in vain
    /// counts until the next.
    bytes: u64,
    tables: Cell<u64>,
}

struct Area<N> {
    /// With its load number.
    module: Option<(Module, u64)>,
    range: Range<VirtAddr>,
    notes: N,
    /// How many bytes were read for those.
    tables: u64,
    slices: Vec<Slice>,
    /// How the keys of their baselines start.
    archived: Option<(Notebook, String)>,
}

impl<N> Area<N> {
    fn discard(self) {
        if let Some((notebook, prefix)) = self.archived {
            notebook.archive.remove(&prefix);
        }
    }
}

impl<N> Patrol<N> {
    pub fn new(setup: &Setup) -> Self {
        Self {
            purpose: setup.purpose,
            notebook: setup.notebook.clone(),
            hasher: Hasher::new(),
            areas: Vec::new(),
            records: 0,
            roll_call_at: None,
            rests_since: Instant::now(),
            gaps: Vec::new(),
            bytes: 0,
            tables: Cell::new(0),
        }
    }

    pub fn period(&self) -> Option<Duration> {
        if let Purpose::Watch(period) = self.purpose { Some(period) } else { None }
    }

    pub fn oldest_sight(&self) -> Option<Instant> {
        self.slices().filter_map(|slice| Some(slice.turn?.after)).min()
    }

    pub fn pace(&self) -> Pace {
        let has_backlog =
            self.period().is_some() && self.slices().any(|slice| slice.turn.is_none());
        if has_backlog { Pace::Undecided } else { Pace::EverySweep }
    }

    fn slices(&self) -> impl Iterator<Item = &Slice> {
        self.areas.iter().flat_map(|area| &area.slices)
    }

    pub fn take_baseline<'a, J: Judge<'a, Notes = N>>(&mut self, judge: &J) {
        // The first run will meet the same error.
        let _ = self.roll_call(judge, Instant::now());
    }

    pub fn run<'a, J: Judge<'a, Notes = N>>(
        &mut self,
        judge: &J,
    ) -> Result<Observation, Unreadable> {
        let (look, now) = (judge.look(), Instant::now());
        look.kernel.ensure_described()?;
        look.kernel.image()?;
        let (period, budget) = match self.purpose {
            Purpose::Probe => return Ok(Observation::default()),
            Purpose::Once => (None, None),
            Purpose::Watch(period) => {
                (Some(period), Some((now - self.rests_since).mul_f64(DUTY).max(LEAST_BUDGET)))
            }
        };
        let is_stale = |at| period.is_some_and(|period| now - at >= period / ROLL_CALLS_PER_PERIOD);
        if self.roll_call_at.is_none_or(is_stale) {
            self.roll_call(judge, now)?;
        }

        let mut due = Vec::new();
        for (number, area) in self.areas.iter().enumerate() {
            let slices = area.slices.iter().enumerate();
            due.extend(
                slices.filter_map(|(index, slice)| {
                    Some((slice.urgency(now, period)?, number, index))
                }),
            );
        }
        due.sort_unstable();
        let mut strangers = Vec::new();
        for (_, number, index) in due {
            let Area { module, notes, slices, .. } = &mut self.areas[number];
            // A module's memory is freed, or given to another, without a word.
            if slices[index].visit(judge, notes, &mut self.hasher, now, period)
                && !is_still_loaded(look, module)
            {
                strangers.push(number);
            }
            if budget.is_some_and(|budget| now.elapsed() > budget) {
                break;
            }
        }
        strangers.sort_unstable();
        strangers.dedup();
        for number in strangers.into_iter().rev() {
            self.areas.remove(number).discard();
        }

        let mut observation = Observation { gaps: self.gaps.clone(), ..Observation::default() };
        let slices = || self.slices().filter_map(Slice::trouble);
        observation.suspects.extend(slices().flat_map(|trouble| trouble.suspects(now).cloned()));
        observation
            .gaps
            .extend(slices().find_map(|trouble| trouble.gap).map(|error| error.to_string()));
        let patience = if period.is_some() { LONGEST_PATCH } else { Duration::ZERO };
        let excused = self.slices().filter_map(|slice| slice.provisional_since).min();
        if excused.is_some_and(|since| since.elapsed() >= patience) {
            observation.is_delayed = period.is_none() && observation.gaps.is_empty();
            observation.gaps.push(
                "a site is out of step with its record, while the kernel says that it is patching"
                    .into(),
            );
        }
        self.rests_since = Instant::now();
        Ok(observation)
    }

    /// Takes in the modules that have come, and drops those that have gone.
    fn roll_call<'a, J: Judge<'a, Notes = N>>(
        &mut self,
        judge: &J,
        now: Instant,
    ) -> Result<(), Unreadable> {
        let (look, image) = (judge.look(), judge.look().kernel.image()?);
        look.kernel.ensure_described()?;
        self.gaps.clear();
        if self.areas.is_empty() {
            if look.phase() == Ok(Phase::Booting) {
                self.gaps.push("the kernel is still booting".into());
                return Ok(());
            }
            let range = if J::KIND == RegionKind::Text { &image.text } else { &image.rodata };
            self.count_areas();
            self.add(judge, None, whole_pages(range), true)?;
        }
        if let Ok(modules) = look.modules() {
            let listed = modules.list();
            let key = |module: &Module| (module.address, modules.load_number(module).unwrap_or(0));
            let live = listed.items.iter().filter(|module| module.state == ModuleState::Live);
            let mut unknown: foldhash::HashMap<_, _> =
                live.map(|module| (key(module), module)).collect();
            let stays = |(module, number): &(Module, u64)| {
                unknown.contains_key(&(module.address, *number)) || listed.damage.is_some()
            };
            self.areas
                .extract_if(.., |area| !area.module.as_ref().is_none_or(stays))
                .for_each(Area::discard);
            for (module, number) in self.areas.iter().filter_map(|area| area.module.as_ref()) {
                unknown.remove(&(module.address, *number));
            }
            self.count_areas();
            for ((_, number), module) in unknown {
                self.add_module(judge, &modules, module, number)?;
            }
        }
        let records = judge.records();
        if std::mem::replace(&mut self.records, records) != records {
            self.areas.iter_mut().flat_map(|area| &mut area.slices).for_each(Slice::doubt_records);
        }
        self.roll_call_at = Some(now);
        Ok(())
    }

    fn count_areas(&mut self) {
        self.bytes = self.areas.iter().map(|area| area.range.end - area.range.start).sum();
        self.tables.set(self.areas.iter().map(|area| area.tables).sum());
    }

    fn add_module<'a, J: Judge<'a, Notes = N>>(
        &mut self,
        judge: &J,
        modules: &Modules<'_, '_>,
        module: &Module,
        number: u64,
    ) -> Result<(), Unreadable> {
        let owner = Some((module.clone(), number));
        // A live patch is linked anew for each module that it patches.
        let (known, keeps_baseline) = (self.areas.len(), !modules.is_live_patch(module));
        let outcome = modules.memory(module).and_then(|memory| {
            // Its data becomes read-only just before it gives up its start-up code.
            let has_started = memory.of_kind(RegionKind::Init).next().is_none();
            let mut ranges = memory.of_kind(J::KIND).filter(|_| has_started);
            ranges.try_for_each(|range| {
                self.add(judge, owner.clone(), whole_pages(&range), keeps_baseline)
            })
        });
        let is_there = is_still_loaded(judge.look(), &owner);
        if outcome.is_err() || !is_there {
            self.areas.drain(known..).for_each(Area::discard);
        }
        match outcome {
            Err(Unreadable::Memory(error)) if is_there => {
                self.gaps.push(format!("module {} cannot be read: {error}", module.name))
            }
            Err(Unreadable::Missing(missing)) => return Err(missing.into()),
            _ => {}
        }
        Ok(())
    }

    fn add<'a, J: Judge<'a, Notes = N>>(
        &mut self,
        judge: &J,
        module: Option<(Module, u64)>,
        range: Range<VirtAddr>,
        keeps_baseline: bool,
    ) -> Result<(), Unreadable> {
        let (size, earlier_tables) = (range.end - range.start, self.tables.get());
        if self.bytes + size > MAX_BYTES || earlier_tables > MAX_TABLES {
            self.gaps = vec![format!(
                "the kernel and its modules exceed the limit of {} MiB, or their tables that of {} MiB",
                MAX_BYTES >> 20,
                MAX_TABLES >> 20
            )];
            return Ok(());
        }
        self.bytes += size;
        let notes = judge.look().space.metered(&self.tables, || {
            judge.notes(module.as_ref().map(|(module, _)| module), &range)
        })?;
        let tables = self.tables.get() - earlier_tables;
        // Without a number, a module cannot be told from its next load.
        let load = module.as_ref().map_or(Some(0), |&(_, number)| Some(number).filter(|&n| n != 0));
        let archived =
            self.notebook.clone().zip(load.map(|load| format!("{}/{load}/", range.start)));
        let (mut slices, mut start) = (Vec::new(), range.start);
        while start < range.end {
            let len = (judge.cut(&notes, start + SLICE_SIZE) - start)
                .clamp(SLICE_SIZE, 4 * SLICE_SIZE)
                .min(range.end - start);
            let mut slice = Slice::new(start..start + len);
            if keeps_baseline && self.purpose != Purpose::Once {
                slice.take_baseline(judge, archived.as_ref());
            }
            slices.push(slice);
            start = start + len;
        }
        self.areas.push(Area { module, range, notes, tables, slices, archived });
        Ok(())
    }
}

/// The kernel always is.
fn is_still_loaded(look: &Look<'_>, module: &Option<(Module, u64)>) -> bool {
    let is_same = |(module, number): &(Module, u64)| {
        look.modules()
            .is_ok_and(|all| all.is_live(module) && all.load_number(module).unwrap_or(0) == *number)
    };
    module.as_ref().is_none_or(is_same)
}
