//! Turns what a worker says has happened into records. It believes the worker only about its own guest.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use exoscope::CheckName;
use serde_json::{Value, json};

use super::responses::Responder;
use crate::guest::Guest;
use crate::hub::Hub;
use crate::journal::Change;
use crate::status::Phase;
use crate::{Record, tame};

const CHANGES: [&str; 6] =
    ["process-start", "process-exit", "module-load", "module-unload", "hook-attach", "hook-detach"];
/// Each with the phase that it begins.
const OTHER_KINDS: [(&str, Option<Phase>); 11] = [
    ("attached", Some(Phase::Watched)),
    ("restored", Some(Phase::Watched)),
    ("resumed", Some(Phase::Watched)),
    ("paused", Some(Phase::Paused)),
    ("rebooted", Some(Phase::Booting)),
    ("saved", Some(Phase::Away)),
    ("crashed", Some(Phase::Away)),
    ("detached", Some(Phase::Away)),
    ("finding", None),
    ("cleared", None),
    ("warning", None),
];
/// A command line of 64 KiB takes twelve times that once it is escaped in both forms.
const MAX_EVENT: usize = 2 << 20;
const MAX_FIELDS: usize = 64;
const MAX_OPEN: usize = 4096;
/// What is kept in memory of an open finding.
const KEPT_BYTES: usize = 4096;
/// A guest may use up this many seconds of its rate at once.
const BURST: f64 = 20.0;
/// A record counts once more for each of these.
const BYTES_PER_EVENT: usize = 1024;
const BETWEEN_COUNTS: Duration = Duration::from_secs(10);

pub(super) struct Events {
    hub: Arc<Hub>,
    guest: Arc<Guest>,
    responder: Responder,
    /// The findings that were open before this worker began, and that it has not raised again.
    inherited: HashSet<String>,
    /// Each kind has its own, so that a flood of one hides no other.
    allowances: HashMap<&'static str, Allowance>,
    rate: f64,
    counted_at: Instant,
    /// Whether a record has said that it is watched, and none since that it is not.
    pub is_attached: bool,
}

struct Allowance {
    left: f64,
    at: Instant,
    dropped: u64,
}

impl Events {
    pub fn new(hub: Arc<Hub>, guest: Arc<Guest>) -> Self {
        let (responder, is_attached) =
            (Responder::new(hub.clone(), guest.clone()), !guest.state().open.is_empty());
        let (inherited, allowances) = Default::default();
        Self {
            hub,
            guest,
            responder,
            inherited,
            allowances,
            rate: 0.0,
            counted_at: Instant::now(),
            is_attached,
        }
    }

    /// Returns the findings that it inherits.
    pub fn expect_worker(&mut self, max_events: u32) -> HashSet<String> {
        self.inherited = self.guest.state().open.keys().cloned().collect();
        self.rate = max_events.into();
        self.inherited.clone()
    }

    /// Returns its kind, unless it makes no sense.
    pub fn take(&mut self, kind: &str, fields: &str, words: &str) -> Option<&'static str> {
        let (kind, phase) = CHANGES
            .map(|kind| (kind, None))
            .into_iter()
            .chain(OTHER_KINDS)
            .find(|it| it.0 == kind)?;
        let size = Some(fields.len() + words.len()).filter(|&size| size <= MAX_EVENT)?;
        let fields: Value = serde_json::from_str(fields).ok()?;
        let is_flat = |value: &Value| !value.is_array() && !value.is_object();
        fields.as_object().filter(|all| all.len() <= MAX_FIELDS && all.values().all(is_flat))?;
        let id = fields["id"].as_str().filter(|id| id.len() <= 64).map(str::to_owned);
        let mut state = self.guest.state();
        if CHANGES.contains(&kind) {
            state.changed_at = Some(Instant::now());
        }
        match kind {
            "attached" => {
                (state.status.kernel, state.status.reason) =
                    (fields["kernel"].as_str().map(short), None);
                self.is_attached = true;
            }
            "rebooted" => state.status.kernel = None,
            _ => {}
        }
        let has_kernel = state.status.kernel.is_some();
        let phase =
            phase.map(
                |phase| if phase == Phase::Watched && !has_kernel { Phase::Booting } else { phase },
            );
        state.status.state = phase.unwrap_or(state.status.state);
        let subject = state.subject.clone();
        drop(state);
        match kind {
            "cleared" => self.clear(&id?),
            "detached" => self.detach(fields["reason"].as_str()?, true),
            "finding" => {
                self.raise(id?, size, self.hub.record(kind, Some(&subject), fields, words))?
            }
            _ if self.admits(kind, size) => self.hub.tell(kind, Some(&subject), fields, words),
            _ => {}
        }
        Some(kind)
    }

    fn raise(&mut self, id: String, size: usize, record: Record) -> Option<()> {
        let (check, level) = (CheckName::from_name(record.text("check"))?, record.level()?);
        self.inherited.remove(&id);
        let state = self.guest.state();
        let (is_known, is_full) = (state.open.contains_key(&id), state.open.len() >= MAX_OPEN);
        drop(state);
        if is_known || !self.admits("finding", size) {
            return Some(());
        }
        let mut kept = record.clone();
        kept.shorten(KEPT_BYTES);
        let mut state = self.guest.state();
        *state.status.totals.raised.entry((check.as_str(), level)).or_default() += 1;
        state.found_at = Some(Instant::now());
        state.open.extend((!is_full).then_some((id, kept)));
        drop(state);
        self.hub.emit(
            record.clone(),
            if is_full { Change::None } else { Change::Open(self.guest.key.clone()) },
        );
        self.responder.answer(&record, check, level);
        Some(())
    }

    fn clear(&mut self, id: &str) {
        let Some(finding) = self.guest.state().open.remove(id) else { return };
        let (check, severity) = (finding.text("check"), finding.text("severity"));
        let fields = json!({"id": id, "check": check, "severity": severity});
        let record = self.hub.record(
            "cleared",
            Some(&self.guest.subject()),
            fields,
            &format!("{check}, id {id}"),
        );
        self.hub.emit(record, Change::Close(self.guest.key.clone()));
    }

    /// The worker has looked everywhere, so what it has not raised again has ended.
    pub fn settle(&mut self) {
        std::mem::take(&mut self.inherited).iter().for_each(|id| self.clear(id));
    }

    /// If the machine's watch is over for good, its findings are no longer open.
    pub fn detach(&mut self, reason: &str, is_final: bool) {
        self.count_dropped(true);
        (self.is_attached, self.guest.state().status.reason) = (false, None);
        let record = self.hub.record(
            "detached",
            Some(&self.guest.subject()),
            json!({"reason": reason, "final": is_final}),
            reason,
        );
        if is_final {
            self.guest.state().open.clear();
        }
        self.hub.emit(
            record,
            if is_final { Change::CloseAll(self.guest.key.clone()) } else { Change::None },
        );
    }

    fn admits(&mut self, kind: &'static str, size: usize) -> bool {
        if self.rate == 0.0 {
            return true;
        }
        let (now, full) = (Instant::now(), self.rate * BURST);
        let allowance =
            self.allowances.entry(kind).or_insert(Allowance { left: full, at: now, dropped: 0 });
        let passed = now - std::mem::replace(&mut allowance.at, now);
        allowance.left = (allowance.left + passed.as_secs_f64() * self.rate).min(full);
        if allowance.left >= 1.0 {
            allowance.left -= (1 + size / BYTES_PER_EVENT) as f64;
            return true;
        }
        allowance.dropped += 1;
        self.guest.state().status.totals.dropped += 1;
        false
    }

    /// How long until there is a count of dropped records to tell, if there will be one.
    pub fn until_count(&self) -> Option<Duration> {
        let has_dropped = self.allowances.values().any(|allowance| allowance.dropped > 0);
        has_dropped.then(|| BETWEEN_COUNTS.saturating_sub(self.counted_at.elapsed()))
    }

    pub fn count_dropped(&mut self, at_once: bool) {
        if self.until_count().is_none_or(|wait| !wait.is_zero() && !at_once) {
            return;
        }
        self.counted_at = Instant::now();
        for (kind, allowance) in
            self.allowances.iter_mut().filter(|(_, allowance)| allowance.dropped > 0)
        {
            let count = std::mem::take(&mut allowance.dropped);
            let words = format!(
                "{count} records of {kind}, past the guest's limit of {} a second",
                self.rate
            );
            self.hub.tell(
                "dropped",
                Some(&self.guest.subject()),
                json!({"count": count, "of": kind}),
                &words,
            );
        }
    }
}

fn short(text: &str) -> String {
    tame(&text[..text.floor_char_boundary(128)])
}
