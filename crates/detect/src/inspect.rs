//! Every check once, with no earlier baseline.

use std::thread;
use std::time::{Duration, Instant};

use exoscope_linux::{Kernel, LookError, Missing, is_alive};
use exoscope_memory::Source;

use crate::ledger::{Ledger, Moment};
use crate::{CheckName, Event, Finding, checks};

/// A check looks again only while it has a suspect or a gap.
const MAX_LOOKS: usize = 10;
const BETWEEN_LOOKS: Duration = Duration::from_millis(35);

/// The outcome of running every check.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// What was found.
    pub findings: Vec<Finding>,
    /// The checks that read all that they need.
    pub completed: Vec<CheckName>,
    /// The checks that could not, with the reason. With any, no findings does not mean clean.
    pub incomplete: Vec<(CheckName, String)>,
    /// The checks, or parts of them, that do not apply to this guest.
    pub warnings: Vec<String>,
}

impl Report {
    /// Firmware and the next boot write all over a dead kernel, and that is no intrusion.
    fn withhold_findings(&mut self) {
        const REASON: &str = "the guest's clock stands still, so it may be rebooting; \
            try again, or if it is paused, check a dump of it";
        for check in std::mem::take(&mut self.completed) {
            let mut suspects = self.findings.iter().filter(|finding| finding.check == check);
            let Some(first) = suspects.next() else {
                self.completed.push(check);
                continue;
            };
            let count = 1 + suspects.count();
            self.incomplete.push((
                check,
                format!("{count} unconfirmed, such as \"{}\": {REASON}", first.summary),
            ));
        }
        self.findings.clear();
    }
}

/// Runs every check until what it saw is confirmed or has gone.
pub fn inspect(source: &Source, kernel: &Kernel) -> Result<Report, LookError> {
    let mut report = Report::default();
    let mut events = Vec::new();
    let mut open: Vec<_> =
        checks::all().into_iter().map(|runner| (Ledger::new(runner.name), runner, false)).collect();
    for number in 1..=MAX_LOOKS {
        let mut still_open = Vec::new();
        for (mut ledger, mut runner, mut was_whole) in open {
            let name = runner.name;
            let observation = match runner.observe(source, kernel)? {
                Ok(observation) => observation,
                // Every kernel has processes, and types for what it has, unless somebody removed them.
                Err(missing)
                    if name == CheckName::HiddenProcess
                        || !matches!(missing, Missing::Symbol(_) | Missing::Mechanism(_)) =>
                {
                    report.incomplete.push((name, missing.to_string()));
                    continue;
                }
                Err(missing) => {
                    report.warnings.push(format!("{name} is skipped: {missing}"));
                    continue;
                }
            };
            if number == 1 {
                report
                    .warnings
                    .extend(observation.limits.iter().map(|limit| format!("{name}: {limit}")));
            }
            let gaps = observation.gaps.join("; ");
            was_whole |= gaps.is_empty();
            let now = Instant::now();
            ledger.record(observation, Moment { now, alive_at: now }, &mut events);
            if number < MAX_LOOKS && (ledger.has_open_suspects() || !was_whole) {
                still_open.push((ledger, runner, was_whole));
            } else if was_whole {
                report.completed.push(name);
            } else {
                report.incomplete.push((name, gaps));
            }
        }
        open = still_open;
        if open.is_empty() {
            break;
        }
        thread::sleep(BETWEEN_LOOKS);
    }
    for event in events {
        if let Event::Finding(finding) = event {
            report.findings.push(finding);
        }
    }
    if !report.findings.is_empty() && source.presence.is_some() && !is_alive(source, kernel) {
        report.withhold_findings();
    }
    Ok(report)
}
