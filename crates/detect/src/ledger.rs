//! Turns what one check suspects, look after look, into findings.
//!
//! A running guest tears reads, so only what survives fresh looks is believed. That goes for the
//! end of a condition too.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use foldhash::HashSet;

use crate::checks::Observation;
use crate::{CheckName, Event};

/// A suspect must be in every look for this long.
const CONFIRMATION: Persistence = Persistence { looks: 3, time: Duration::from_millis(100) };
/// On a busy guest, several walks in a row can be torn.
const LASTING_GAP: Persistence = Persistence { looks: 10, time: Duration::from_secs(2) };

struct Persistence {
    looks: u32,
    time: Duration,
}

/// Looks in a row that showed the same.
#[derive(Clone, Copy)]
struct Streak {
    since: Instant,
    looks: u32,
    is_reported: bool,
}

impl Streak {
    fn new(now: Instant) -> Self {
        Self { since: now, looks: 0, is_reported: false }
    }

    /// Counts one more look, and says whether that is the one to report.
    fn extend(&mut self, needed: &Persistence, moment: Moment) -> bool {
        self.looks = self.looks.saturating_add(1);
        let is_due = !self.is_reported
            && self.looks >= needed.looks
            && moment.now - self.since >= needed.time
            && moment.alive_at > self.since;
        self.is_reported |= is_due;
        is_due
    }
}

/// When a look was taken.
#[derive(Clone, Copy)]
pub(crate) struct Moment {
    pub now: Instant,
    /// When the kernel was last known to be alive. Firmware and the next boot write all over a dead
    /// one, so nothing is believed until the kernel has outlived it.
    pub alive_at: Instant,
}

pub(crate) struct Ledger {
    check: CheckName,
    /// By id: the looks that showed each suspect, and those since that did not.
    suspects: BTreeMap<String, (Streak, Option<Streak>)>,
    gap: Option<Streak>,
}

impl Ledger {
    pub fn new(check: CheckName) -> Self {
        Self { check, suspects: BTreeMap::new(), gap: None }
    }

    pub fn record(&mut self, observation: Observation, moment: Moment, events: &mut Vec<Event>) {
        let (check, fresh) = (self.check, Streak::new(moment.now));
        let seen: HashSet<&str> =
            observation.suspects.iter().map(|suspect| suspect.id.as_str()).collect();
        self.suspects.retain(|id, (present, absent)| {
            if seen.contains(id.as_str()) {
                return true;
            }
            // What was not read may still be there.
            let has_ended = present.is_reported
                && observation.gaps.is_empty()
                && absent.get_or_insert(fresh).extend(&CONFIRMATION, moment);
            events.extend(has_ended.then(|| Event::Cleared { id: id.clone(), check }));
            present.is_reported && !has_ended
        });
        for suspect in observation.suspects {
            let (present, absent) =
                self.suspects.entry(suspect.id.clone()).or_insert((fresh, None));
            *absent = None;
            let is_due = match check.is_of_a_stopped_kernel() {
                true => !std::mem::replace(&mut present.is_reported, true),
                false => present.extend(&CONFIRMATION, moment),
            };
            if is_due {
                events.push(Event::Finding(suspect));
            }
        }
        if observation.gaps.is_empty() {
            self.gap = None;
        } else if self.gap.get_or_insert(fresh).extend(&LASTING_GAP, moment) {
            events.extend(
                observation
                    .gaps
                    .iter()
                    .map(|gap| Event::Warning(format!("{check} is incomplete: {gap}"))),
            );
        }
    }

    pub fn has_reported(&self, id: &str) -> bool {
        self.suspects.get(id).is_some_and(|(present, _)| present.is_reported)
    }

    /// Whether a suspect awaits another look.
    pub fn has_open_suspects(&self) -> bool {
        self.suspects.values().any(|(present, absent)| !present.is_reported || absent.is_some())
    }

    /// Whether anything awaits another look.
    pub fn is_in_doubt(&self) -> bool {
        self.has_open_suspects() || self.gap.is_some_and(|gap| !gap.is_reported)
    }

    /// Ends every finding, as a reboot does.
    pub fn close(self, events: &mut Vec<Event>) {
        let reported = self.suspects.into_iter().filter(|(_, (present, _))| present.is_reported);
        events.extend(reported.map(|(id, _)| Event::Cleared { id, check: self.check }));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Finding, Severity};

    /// Plays looks that are 50 ms apart: `x` shows the suspect, `.` does not, `?` has a gap, and
    /// `d` shows it in a kernel that has given no sign of life since the look before.
    fn play(looks: &str) -> String {
        let start = Instant::now();
        let (mut ledger, mut alive_at) = (Ledger::new(CheckName::Idt), start);
        let suspect = Finding {
            id: "a".into(),
            check: CheckName::Idt,
            severity: Severity::High,
            technique: "",
            summary: String::new(),
            evidence: String::new(),
            facts: Vec::new(),
        };
        let play = |(look, step): (char, u32)| {
            let now = start + Duration::from_millis(50) * step;
            alive_at = if look == 'd' { alive_at } else { now };
            let suspects = Vec::from_iter("xd".contains(look).then(|| suspect.clone()));
            let gaps = Vec::from_iter((look == '?').then(String::new));
            let mut events = Vec::new();
            ledger.record(
                Observation { suspects, gaps, ..Observation::default() },
                Moment { now, alive_at },
                &mut events,
            );
            match events[..] {
                [] => '-',
                [Event::Finding(_)] => 'F',
                [Event::Cleared { .. }] => 'C',
                _ => 'W',
            }
        };
        looks.chars().zip(0..).map(play).collect()
    }

    #[test]
    fn a_condition_is_reported_once_and_cleared_once() {
        assert_eq!(play("xxxxx..x....xxx"), "--F-------C---F");
    }

    #[test]
    fn what_does_not_survive_fresh_looks_is_never_reported() {
        assert_eq!(play("x.xx.xx?xx."), "-----------");
    }

    #[test]
    fn a_gap_clears_nothing_and_is_reported_if_it_lasts() {
        assert_eq!(play(&format!("xxx{}", "?".repeat(43))), format!("--F{}W--", "-".repeat(40)));
    }

    #[test]
    fn a_dead_kernel_raises_nothing() {
        assert_eq!(play(".dddddx"), "------F");
    }
}
