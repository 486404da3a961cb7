//! Kernel or module code that the kernel's own patching does not explain.

mod arm64;
mod dispatch;
mod forms;
mod functions;
mod probes;
mod sites;
mod stray;

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::ops::Range;
use std::time::{Duration, Instant};

use exoscope_linux::{Look, Module, Reference, RegionKind, Site, SiteKind, Unreadable};
use exoscope_memory::{ReadError, VirtAddr};

use self::functions::Functions;
use self::probes::Probes;
use self::sites::SiteJudge;
use super::patrol::{Case, Fault, Judge, Patrol, Sample, Verdict, differences};
use super::places::Places;
use super::{Check, Observation, Pace, Purpose, Setup};
use crate::{CheckName, Finding};

/// How many functions of one slice get a finding of their own.
const MAX_WORDED: usize = 8;
const SHOWN_BYTES: usize = 16;
const LOCK_PREFIXES: [u8; 2] = [0xf0, 0x3e];

pub(super) struct KernelText {
    patrol: Patrol<Notes>,
    reference: Option<Reference>,
}

impl KernelText {
    pub fn new(setup: &Setup) -> Self {
        Self { patrol: Patrol::new(setup), reference: setup.reference.clone() }
    }
}

impl Check for KernelText {
    fn take_baseline(&mut self, look: &Look<'_>) {
        self.patrol.take_baseline(&TextJudge::new(look, self.reference.as_ref()));
    }

    fn run(&mut self, look: &Look<'_>) -> Result<Observation, Unreadable> {
        self.patrol.run(&TextJudge::new(look, self.reference.as_ref()))
    }

    fn set_period(&mut self, period: Duration) {
        self.patrol.purpose = Purpose::Watch(period);
    }

    fn oldest_sight(&self) -> Option<Instant> {
        self.patrol.oldest_sight()
    }

    fn pace(&self) -> Pace {
        self.patrol.pace()
    }
}

struct Notes {
    functions: Functions,
    /// By address.
    sites: Vec<Site>,
}

/// Something wrong at one place in a function.
struct Flaw {
    at: VirtAddr,
    /// A word for programs.
    reason: &'static str,
    /// What follows the place's name in a summary.
    words: String,
    target: Option<VirtAddr>,
}

/// All that is wrong with one function.
#[derive(Default)]
struct Flaws {
    end: VirtAddr,
    telling: Option<Flaw>,
    /// The offset of the first byte that differs, how many do, and whether from the baseline.
    change: Option<(usize, usize, bool)>,
}

struct TextJudge<'l, 'a> {
    places: Places<'l, 'a>,
    reference: Option<&'l Reference>,
    sites: SiteJudge,
    probes: Probes,
    ftrace_sites: OnceCell<Vec<(VirtAddr, bool)>>,
    lock_prefixes: OnceCell<Vec<VirtAddr>>,
}

impl<'a> Judge<'a> for TextJudge<'_, 'a> {
    const KIND: RegionKind = RegionKind::Text;
    type Notes = Notes;

    fn look(&self) -> &Look<'a> {
        self.places.look
    }

    fn notes(&self, module: Option<&Module>, range: &Range<VirtAddr>) -> Result<Notes, Unreadable> {
        let look = self.places.look;
        let functions = Functions::new(look, module, range)?;
        let mut sites = match (module, self.reference) {
            (None, Some(reference)) => reference.listed_sites(look.kernel)?,
            _ => look.listed_sites(module)?,
        };
        sites.extend(
            module.map_or_else(|| look.named_sites(), |_| look.named_sites_of(functions.symbols())),
        );
        let entries = self
            .ftrace_sites
            .get_or_init(|| look.ftrace_sites().map(|walk| walk.items).unwrap_or_default());
        let entries = entries[entries.partition_point(|entry| entry.0 < range.start)..]
            .iter()
            .take_while(|entry| entry.0 < range.end);
        sites.extend(entries.map(|&(address, _)| Site { address, kind: SiteKind::Ftrace }));
        sites.retain(|site| range.contains(&site.address));
        sites.sort_by_key(|site| site.address);
        sites.dedup_by_key(|site| site.address);
        sites.shrink_to_fit();
        Ok(Notes { functions: functions.without_data(), sites })
    }

    fn cut(&self, notes: &Notes, at: VirtAddr) -> VirtAddr {
        notes.functions.extent(self.look(), at - 1).end
    }

    fn sample(
        &self,
        start: VirtAddr,
        read: impl FnOnce() -> Result<Vec<u8>, ReadError>,
    ) -> Result<Sample, ReadError> {
        self.probes.sample_without(self.look(), start, read)
    }

    fn records(&self) -> u64 {
        foldhash::fast::FixedState::default().hash_one(self.look().hook_records())
    }

    fn verdict(&self, notes: &Notes, case: Case<'_>) -> Verdict {
        let Case { start, sample, mut before, is_unproven } = case;
        let (look, live) = (self.places.look, &sample.bytes[..]);
        let end = start + live.len() as u64;
        let sites = &notes.sites[notes.sites.partition_point(|site| site.address < start)
            ..notes.sites.partition_point(|site| site.address < end)];
        let reference =
            self.reference.filter(|_| is_unproven && notes.functions.module().is_none());
        let mut shipped = reference.map(|reference| reference.shipped(start, live));

        let mut verdict = Verdict { rests_on_records: sample.is_probed, ..Verdict::default() };
        let mut telling = Vec::new();
        for site in sites {
            let offset = (site.address - start) as usize;
            telling.extend(self.sites.flaw(
                &self.places,
                site,
                &live[offset..],
                sample.is_patching,
                &mut verdict,
            ));
            before.iter_mut().for_each(|before| {
                forms::cover(look.kernel, &live[offset..], &mut before[offset..])
            });
            if let Some(shipped) = shipped
                .as_mut()
                .filter(|shipped| self.sites.is_shipped(look, site, &shipped[offset..]))
            {
                forms::cover(look.kernel, &live[offset..], &mut shipped[offset..]);
            }
        }
        if let Some(before) = &mut before {
            self.cover_users(&notes.sites, start, live, before, sample.is_patching, &mut verdict);
        }
        if let (Some(reference), Some(shipped)) = (reference, &mut shipped) {
            reference.apply_boot_patches(look, start, live, shipped);
        }

        let mut functions = BTreeMap::<VirtAddr, Flaws>::new();
        for (expected, is_baseline) in [(&before, true), (&shipped, false)] {
            let Some(expected) = expected else { continue };
            let is_explained = |&offset: &usize| {
                is_baseline
                    && self.is_lock_prefix(start + offset as u64, [expected[offset], live[offset]])
            };
            for offset in differences(expected, live).filter(|offset| !is_explained(offset)) {
                let change = flaws_at(&mut functions, look, notes, start + offset as u64)
                    .change
                    .get_or_insert((offset, 0, is_baseline));
                change.1 += usize::from(change.2 == is_baseline);
            }
        }
        if is_unproven || !functions.is_empty() {
            telling.extend(dispatch::flaws(&self.places, start, live));
            telling.extend(stray::flaws(&self.places, &notes.functions, sites, start, live));
        }
        for flaw in telling {
            flaws_at(&mut functions, look, notes, flaw.at).telling.get_or_insert(flaw);
        }
        for (index, (function, flaws)) in functions.into_iter().enumerate() {
            let is_change = flaws.change.is_some_and(|(.., is_baseline)| is_baseline);
            let expected = if is_change { before.as_deref() } else { shipped.as_deref() };
            let finding = (index < MAX_WORDED)
                .then(|| self.finding(notes, function, &flaws, start, live, expected));
            verdict.faults.push(Fault { extent: function..flaws.end, is_change, finding });
        }
        verdict
    }
}

fn flaws_at<'f>(
    functions: &'f mut BTreeMap<VirtAddr, Flaws>,
    look: &Look<'_>,
    notes: &Notes,
    at: VirtAddr,
) -> &'f mut Flaws {
    let known = functions.range(..=at).next_back().filter(|(_, flaws)| at < flaws.end);
    let extent =
        known.map_or_else(|| notes.functions.extent(look, at), |(&start, flaws)| start..flaws.end);
    functions.entry(extent.start).or_insert(Flaws { end: extent.end, ..Flaws::default() })
}

impl<'l, 'a> TextJudge<'l, 'a> {
    fn new(look: &'l Look<'a>, reference: Option<&'l Reference>) -> Self {
        Self {
            places: Places::new(look),
            reference,
            sites: SiteJudge::default(),
            probes: Probes::default(),
            ftrace_sites: OnceCell::new(),
            lock_prefixes: OnceCell::new(),
        }
    }

    /// Excuses the pointers that arm64 keeps before its functions. One may precede the next slice's first.
    fn cover_users(
        &self,
        sites: &[Site],
        start: VirtAddr,
        live: &[u8],
        before: &mut [u8],
        is_patching: bool,
        verdict: &mut Verdict,
    ) {
        let look = self.places.look;
        let later = sites[sites.partition_point(|site| site.address < start)..]
            .iter()
            .filter(|site| site.kind == SiteKind::Ftrace);
        let places = later
            .map_while(|site| arm64::user_of_site(look, site.address))
            .filter(|&place| place >= start);
        for offset in places
            .map(|place| (place - start) as usize)
            .take_while(|offset| offset + 8 <= live.len())
        {
            let (old, new) = (&mut before[offset..offset + 8], &live[offset..offset + 8]);
            let is_user =
                || self.sites.is_user(look, VirtAddr(u64::from_le_bytes(new.as_chunks().0[0])));
            if old != new && (is_user() || is_patching) {
                (verdict.rests_on_records, verdict.is_provisional) =
                    (true, verdict.is_provisional || !is_user());
                old.copy_from_slice(new);
            }
        }
    }

    fn is_lock_prefix(&self, at: VirtAddr, bytes: [u8; 2]) -> bool {
        bytes.iter().all(|byte| LOCK_PREFIXES.contains(byte))
            && self
                .lock_prefixes
                .get_or_init(|| self.places.look.lock_prefixes())
                .binary_search(&at)
                .is_ok()
    }

    fn finding(
        &self,
        notes: &Notes,
        function: VirtAddr,
        flaws: &Flaws,
        start: VirtAddr,
        live: &[u8],
        expected: Option<&[u8]>,
    ) -> Finding {
        let changed = flaws.change.map(|(offset, count, is_baseline)| {
            let (reason, how) = if is_baseline {
                ("changed", "changed")
            } else {
                ("differs", "different from the kernel's file")
            };
            Flaw {
                at: start + offset as u64,
                reason,
                words: format!("is {how}, in {count} byte{}", if count == 1 { "" } else { "s" }),
                target: None,
            }
        });
        let flaw =
            flaws.telling.as_ref().or(changed.as_ref()).expect("a function is entered for a flaw");
        let shown = |bytes: &[u8]| {
            let rest = &bytes[(flaw.at - start) as usize..];
            hex::encode(&rest[..rest.len().min(SHOWN_BYTES)])
        };
        let (name, found) = (notes.functions.name(&self.places, function), shown(live));
        let place = format!("{name}+{:#x}", flaw.at - function);
        let expected = expected.filter(|_| changed.is_some()).map(shown);
        let original =
            expected.as_ref().map(|bytes| format!(", in place of {bytes}")).unwrap_or_default();
        let evidence = format!(
            "{} ({place}) holds {found}{original}; none of the kernel's own patching explains that",
            flaw.at
        );
        let mut finding = Finding::new(
            self.places.look.kernel,
            CheckName::KernelText,
            function,
            format!("the code of {place} {}", flaw.words),
            evidence,
        )
        .text("function", name.as_str())
        .text("reason", flaw.reason)
        .address("address", flaw.at)
        .text("bytes", found.as_str());
        if let Some(expected) = expected {
            finding = finding.text("expected", expected.as_str());
        }
        if let Some(target) = flaw.target {
            finding = finding
                .address("target", target)
                .text("target_name", self.places.name(target).as_str());
        }
        match notes.functions.module() {
            Some(module) => finding.text("module", module.name.clone()),
            None => finding,
        }
    }
}
