//! Folds a flood of one check's findings into a few that carry a count.

use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};

use crate::{CheckName, Event, Fact, Finding};

const WINDOW: Duration = Duration::from_secs(60);
/// Every check has covered its ground within this time, so one fold holds one flood.
const FIRST_GATHERING: Duration = Duration::from_secs(2);
const LATER_GATHERING: Duration = Duration::from_secs(10);

pub(crate) struct Folder {
    limit: usize,
    windows: HashMap<CheckName, Window>,
    folds: Vec<Fold>,
}

struct Window {
    since: Instant,
    findings: usize,
    folds: usize,
}

struct Fold {
    id: String,
    check: CheckName,
    /// The findings in it that have not been cleared.
    members: HashSet<String>,
    /// Until it is reported: when that will be, its gravest finding, and its count.
    gathering: Option<(Instant, Finding, u64)>,
}

impl Folder {
    pub fn new(limit: usize) -> Self {
        Self { limit, windows: HashMap::default(), folds: Vec::new() }
    }

    /// Passes an event on, unless it belongs in a fold.
    pub fn pass(&mut self, event: Event, now: Instant) -> Option<Event> {
        match event {
            Event::Finding(finding) if self.limit > 0 => {
                self.admit(finding, now).map(Event::Finding)
            }
            Event::Cleared { ref id, .. }
                if self.folds.iter_mut().any(|fold| fold.members.remove(id)) =>
            {
                None
            }
            event => Some(event),
        }
    }

    /// Reports the folds that are due at `now`, or else all, and the end of those that are empty.
    pub fn release(&mut self, now: Option<Instant>, events: &mut Vec<Event>) {
        self.folds.retain_mut(|fold| {
            if let Some((_, gravest, count)) =
                fold.gathering.take_if(|(due, ..)| now.is_none_or(|now| now >= *due))
            {
                events.push(Event::Finding(summarise(&fold.id, gravest, count)));
            }
            let has_ended = fold.gathering.is_none() && fold.members.is_empty();
            events.extend(
                has_ended.then(|| Event::Cleared { id: fold.id.clone(), check: fold.check }),
            );
            !has_ended
        });
    }

    fn admit(&mut self, finding: Finding, now: Instant) -> Option<Finding> {
        let fresh = || Window { since: now, findings: 0, folds: 0 };
        let window = self.windows.entry(finding.check).or_insert_with(fresh);
        if now - window.since >= WINDOW {
            *window = fresh();
        }
        window.findings += 1;
        if window.findings <= self.limit {
            return Some(finding);
        }
        let is_open = |fold: &Fold| fold.check == finding.check && fold.gathering.is_some();
        let index = self.folds.iter().position(is_open).unwrap_or_else(|| {
            window.folds += 1;
            let due = now + if window.folds == 1 { FIRST_GATHERING } else { LATER_GATHERING };
            self.folds.push(Fold {
                id: Finding::id_of(format_args!("fold {} {}", finding.id, self.folds.len())),
                check: finding.check,
                members: HashSet::default(),
                gathering: Some((due, finding.clone(), 0)),
            });
            self.folds.len() - 1
        });
        let fold = &mut self.folds[index];
        let (_, gravest, count) = fold.gathering.as_mut()?;
        fold.members.insert(finding.id.clone());
        *count += finding.count();
        if finding.severity > gravest.severity {
            *gravest = finding;
        }
        None
    }
}

fn summarise(id: &str, gravest: Finding, count: u64) -> Finding {
    Finding {
        id: id.into(),
        summary: format!("{count} more of this check, folded into one"),
        evidence: format!("among them: {}; --max-findings 0 shows each", gravest.summary),
        facts: vec![("count", Fact::Number(count))],
        ..gravest
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Severity;

    fn finding(check: CheckName, number: u32) -> Event {
        let severity = if number == 7 { Severity::Critical } else { Severity::Low };
        let (id, summary) = (format!("{check} {number}"), format!("number {number}"));
        Event::Finding(Finding {
            id,
            check,
            severity,
            technique: "",
            summary,
            evidence: String::new(),
            facts: Vec::new(),
        })
    }

    #[test]
    fn a_flood_is_counted_spares_other_checks_and_is_cleared_once() {
        let (start, mut folder) = (Instant::now(), Folder::new(3));
        let shown =
            (0..100).filter_map(|number| folder.pass(finding(CheckName::Idt, number), start));
        assert_eq!(shown.count(), 3);
        assert!(folder.pass(finding(CheckName::Preload, 0), start).is_some());

        let mut events = Vec::new();
        folder.release(Some(start), &mut events);
        assert_eq!(events, []);
        folder.release(Some(start + FIRST_GATHERING), &mut events);
        let [Event::Finding(fold)] = &std::mem::take(&mut events)[..] else { panic!("no fold") };
        assert_eq!(
            (fold.fact("count"), fold.severity),
            (Some(&Fact::Number(97)), Severity::Critical)
        );
        assert!(fold.evidence.contains("number 7"));

        let cleared =
            |number| Event::Cleared { id: format!("idt {number}"), check: CheckName::Idt };
        assert_eq!((0..100).filter_map(|number| folder.pass(cleared(number), start)).count(), 3);
        folder.release(Some(start + WINDOW), &mut events);
        assert_eq!(events, [Event::Cleared { id: fold.id.clone(), check: CheckName::Idt }]);
        assert!(folder.pass(finding(CheckName::Idt, 0), start + WINDOW).is_some());
    }
}
