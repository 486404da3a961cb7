//! One slice: its hash, its baseline, and what was last found in it.

use std::ops::Range;
use std::time::{Duration, Instant};

use exoscope_memory::{ReadError, VirtAddr};

use super::baseline::Baseline;
use super::bytes::Hasher;
use super::{Case, Fault, Judge};
use crate::archive::Notebook;
use crate::checks::Turn;
use crate::{Fact, Finding};

/// For this long, what was found is judged afresh in every look, as its confirmation needs.
const DOUBT: Duration = Duration::from_millis(400);
const LEAST_JUDGEMENTS: u32 = 4;

pub(super) struct Slice {
    /// Nothing until its first visit.
    pub turn: Option<Turn>,
    trouble: Option<Box<Trouble>>,
    range: Range<VirtAddr>,
    /// Of the bytes that were last judged, while that verdict stands.
    hash: Option<u64>,
    rests_on_records: bool,
    /// Since when each verdict has excused something as being patched.
    pub provisional_since: Option<Instant>,
    baseline: Option<Baseline>,
    /// The parts that were wrong from the start, whose baseline is no good. Nothing until that is known.
    tainted: Option<Vec<Range<VirtAddr>>>,
}

pub(super) struct Trouble {
    /// Each with how many judgements in a row have found it.
    suspects: Vec<(u32, Finding)>,
    pub gap: Option<ReadError>,
    /// When the newest of them was first found.
    since: Instant,
    judged_at: Instant,
}

impl Slice {
    pub fn new(range: Range<VirtAddr>) -> Self {
        Self {
            turn: None,
            trouble: None,
            range,
            hash: None,
            rests_on_records: false,
            provisional_since: None,
            baseline: None,
            tainted: None,
        }
    }

    pub fn trouble(&self) -> Option<&Trouble> {
        self.trouble.as_deref()
    }

    /// If it wants a visit: whether that can wait, and since when.
    pub fn urgency(&self, now: Instant, period: Option<Duration>) -> Option<(bool, Instant)> {
        match (self.due(period), &self.trouble) {
            (_, Some(trouble)) if trouble.is_in_doubt(now) => Some((false, trouble.judged_at)),
            (None, _) => Some((false, now)),
            (Some(due), _) if period.is_some() && due <= now => Some((true, due)),
            (_, trouble) => {
                (trouble.is_some() || self.provisional_since.is_some()).then_some((true, now))
            }
        }
    }

    fn due(&self, period: Option<Duration>) -> Option<Instant> {
        self.turn.map(|turn| turn.due(period.unwrap_or_default()))
    }

    pub fn doubt_records(&mut self) {
        if self.rests_on_records {
            (self.hash, self.turn) = (None, self.turn.map(Turn::at_once));
        }
    }

    pub fn take_baseline<'a>(&mut self, judge: &impl Judge<'a>, area: Option<&(Notebook, String)>) {
        let Range { start, end } = self.range;
        let place = area.map(|(notebook, area)| (notebook.clone(), format!("{area}{start}-{end}")));
        let sample = || Some(judge.sample(start, || self.read(judge)).ok()?.bytes);
        self.baseline = Baseline::take(place, sample);
        self.tainted = self.baseline.as_ref().and_then(Baseline::taints);
    }

    /// Says whether it has found trouble.
    pub fn visit<'a, J: Judge<'a>>(
        &mut self,
        judge: &J,
        notes: &J::Notes,
        hasher: &mut Hasher,
        now: Instant,
        period: Option<Duration>,
    ) -> bool {
        let is_due = self.due(period).is_none_or(|due| due <= now);
        if is_due {
            // The first visits come together, and the later ones should not.
            self.turn = Some(self.turn.map_or_else(|| Turn::scattered(now), |_| Turn::next(now)));
        }
        let stands =
            self.trouble.as_ref().is_none_or(|trouble| !is_due && !trouble.is_in_doubt(now));
        if stands
            && self.hash.is_some()
            && hasher.of_memory(judge.look(), &self.range).ok() == self.hash
        {
            return false;
        }
        let (suspects, gap) = match self.judge(judge, notes, hasher) {
            Ok(suspects) => (suspects, None),
            Err(error) => (Vec::new(), Some(error)),
        };
        let earlier = self.trouble.take();
        let count = |new: &Finding| {
            earlier
                .iter()
                .flat_map(|old| &old.suspects)
                .find(|old| old.1.id == new.id)
                .map_or(0, |old| old.0)
        };
        let suspects: Vec<_> =
            suspects.into_iter().map(|new| (count(&new).saturating_add(1), new)).collect();
        let since =
            earlier.filter(|_| suspects.iter().all(|new| new.0 > 1)).map_or(now, |old| old.since);
        if gap.is_some() || !suspects.is_empty() {
            self.trouble = Some(Box::new(Trouble { suspects, gap, since, judged_at: now }));
        }
        self.trouble.is_some()
    }

    fn judge<'a, J: Judge<'a>>(
        &mut self,
        judge: &J,
        notes: &J::Notes,
        hasher: &Hasher,
    ) -> Result<Vec<Finding>, ReadError> {
        let (start, mut hash) = (self.range.start, 0);
        self.hash = None;
        let sample =
            judge.sample(start, || self.read(judge).inspect(|bytes| hash = hasher.of(bytes)))?;
        let mut before =
            self.baseline.as_ref().and_then(|baseline| baseline.bytes(sample.bytes.len()));
        let mut has_adopted = false;
        if let (Some(before), Some(baseline)) = (&mut before, &mut self.baseline) {
            for extent in self.tainted.iter().flatten() {
                let part = (extent.start.max(start) - start) as usize
                    ..(extent.end.min(self.range.end) - start) as usize;
                has_adopted |= before[part.clone()] != sample.bytes[part.clone()];
                before[part.clone()].copy_from_slice(&sample.bytes[part]);
            }
            if has_adopted {
                baseline.set(before);
            }
        }
        let is_unproven =
            before.is_none() || self.tainted.as_ref().is_none_or(|tainted| !tainted.is_empty());
        let verdict = judge.verdict(notes, Case { start, sample: &sample, before, is_unproven });

        let was_there = |fault: &&Fault| {
            !fault.is_change
                && self.tainted.as_ref().is_none_or(|tainted| tainted.contains(&fault.extent))
        };
        let tainted = Vec::from_iter(
            verdict.faults.iter().filter(was_there).map(|fault| fault.extent.clone()),
        );
        if tainted != self.tainted.as_deref().unwrap_or_default() {
            self.baseline.iter().for_each(|baseline| baseline.note_taints(&tainted));
        }
        self.tainted = Some(tainted);
        (self.hash, self.rests_on_records) =
            (Some(hash).filter(|_| !verdict.is_provisional), verdict.rests_on_records);
        self.provisional_since =
            verdict.is_provisional.then(|| self.provisional_since.unwrap_or_else(Instant::now));
        Ok(self.findings(verdict.faults))
    }

    fn findings(&self, faults: Vec<Fault>) -> Vec<Finding> {
        let count = faults.len();
        let mut findings: Vec<Finding> =
            faults.into_iter().filter_map(|fault| fault.finding).collect();
        if let Some(last) = findings.last().filter(|_| count > findings.len()) {
            let (rest, Range { start, end }) = (count - findings.len(), &self.range);
            findings.push(Finding {
                id: Finding::id_of(format_args!("after {}", last.id)),
                summary: format!(
                    "{rest} more places between {start} and {end} are wrong, folded into one"
                ),
                evidence: format!("they follow this one: {}", last.summary),
                facts: vec![("count", Fact::Number(rest as u64))],
                ..last.clone()
            });
        }
        findings
    }

    fn read<'a>(&self, judge: &impl Judge<'a>) -> Result<Vec<u8>, ReadError> {
        let mut bytes = vec![0; (self.range.end - self.range.start) as usize];
        judge.look().space.read(self.range.start, &mut bytes).map(|()| bytes)
    }
}

impl Trouble {
    /// What one judgement found must not pass for several looks, if time ran out before the next.
    pub fn suspects(&self, now: Instant) -> impl Iterator<Item = &Finding> {
        let current = self
            .suspects
            .iter()
            .filter(move |(count, _)| self.judged_at == now || *count >= LEAST_JUDGEMENTS);
        current.map(|(_, finding)| finding)
    }

    fn is_in_doubt(&self, now: Instant) -> bool {
        now - self.since < DOUBT || self.suspects.iter().any(|(count, _)| *count < LEAST_JUDGEMENTS)
    }
}
