//! Every check once, with no earlier baseline.

use std::thread;
use std::time::{Duration, Instant};

use exoscope_linux::{Kernel, LookError, Missing, WrongKernel, is_alive};
use exoscope_memory::Source;

use crate::checks::{self, Pace, Purpose, Setup};
use crate::ledger::Moment;
use crate::panel::Panel;
use crate::{CheckName, CheckOptions, Event, Finding};

/// A check looks again only while it has a suspect or a gap.
const MAX_LOOKS: usize = 10;
const BETWEEN_LOOKS: Duration = Duration::from_millis(35);
/// How long a check may take to tell a hang from a slow guest, or damage from a torn read.
const PATIENCE: Duration = Duration::from_secs(20);

/// Whether a check should have needed no profile, so that a kernel in which it does is suspect.
fn is_owed(check: CheckName, kernel: &Kernel) -> bool {
    use CheckName::{HelperPath, HiddenModule, HiddenProcess, Idt, SyscallTable};
    let has = |function| kernel.symbols.address(function).is_some();
    kernel.has_lost_btf()
        || match check {
            HiddenProcess | SyscallTable | Idt => true,
            HiddenModule => has("print_modules"),
            HelperPath => has("__request_module") && (has("do_coredump") || has("vfs_coredump")),
            _ => false,
        }
}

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
    fn note_missing(&mut self, check: CheckName, missing: &Missing, is_owed: bool) {
        // Every kernel has processes, and types for what it has, unless somebody removed them.
        let is_optional = matches!(
            missing,
            Missing::Symbol(_) | Missing::Mechanism(_) | Missing::Source(_) | Missing::Processor(_)
        );
        if missing.needs_profile() && !is_owed {
            self.warnings.push(format!("{check} is skipped, and needs --profile: {missing}"));
        } else if missing.needs_profile() {
            self.incomplete.push((check, format!("it needs --profile: {missing}")));
        } else if is_optional && check != CheckName::HiddenProcess {
            self.warnings.push(format!("{check} is skipped: {missing}"));
        } else {
            self.incomplete.push((check, missing.to_string()));
        }
    }

    /// Firmware and the next boot write all over a dead kernel, and that is no intrusion.
    fn withhold_findings(&mut self) {
        const REASON: &str = "the guest's clock stands still, so it may be rebooting; \
            try again, or if it is paused, check a dump of it";
        for check in std::mem::take(&mut self.completed) {
            let mut suspects = self.findings.iter().filter(|finding| finding.check == check);
            let Some(first) = suspects.next().filter(|_| !check.is_of_a_stopped_kernel()) else {
                self.completed.push(check);
                continue;
            };
            let count = first.count() + suspects.map(Finding::count).sum::<u64>();
            self.incomplete.push((
                check,
                format!("{count} unconfirmed, such as \"{}\": {REASON}", first.summary),
            ));
        }
        self.findings.retain(|finding| finding.check.is_of_a_stopped_kernel());
    }
}

/// Runs the chosen checks until what they saw is confirmed or has gone.
pub fn inspect(
    source: &Source,
    kernel: &Kernel,
    options: &CheckOptions,
) -> Result<Result<Report, WrongKernel>, LookError> {
    let reference = match checks::fit_file(source, kernel, options)? {
        Ok(reference) => reference,
        Err(wrong) => return Ok(Err(wrong)),
    };
    let mut panel = Panel::new(
        options,
        &Setup { purpose: Purpose::Once, reference, may_pause: true, notebook: None },
    );
    let (mut report, mut events) = (Report::default(), Vec::new());
    // The first looks do the heavy reading, and may by themselves take long on a slow host.
    let mut patience_ends = None;
    let is_live = source.presence.is_some();
    // Each check that is not done, with whether a look of it had no gap, and its last look in doubt.
    let mut open: Vec<_> = (0..panel.len()).map(|seat| (seat, false, MAX_LOOKS)).collect();
    for number in 1.. {
        let mut still_open = Vec::new();
        for (seat, mut was_whole, mut last) in open {
            let (name, now) = (panel.name(seat), Instant::now());
            let shortfall = match panel.look(
                seat,
                source,
                kernel,
                Moment { now, alive_at: now },
                &mut events,
            )? {
                Ok(shortfall) => shortfall,
                Err(missing) => {
                    report.note_missing(name, &missing, is_owed(name, kernel));
                    continue;
                }
            };
            if number == 1 {
                report
                    .warnings
                    .extend(shortfall.limits.iter().map(|limit| format!("{name}: {limit}")));
            }
            let is_undecided = panel.pace(seat) == Pace::Undecided;
            was_whole |= shortfall.gaps.is_empty() && !is_undecided;
            let needs_time = is_undecided || is_live && !was_whole && panel.awaits_damage(seat);
            if needs_time && patience_ends.is_none_or(|end| now < end) {
                last = number + MAX_LOOKS;
            }
            if number < last && (needs_time || panel.ledger(seat).has_open_suspects() || !was_whole)
            {
                still_open.push((seat, was_whole, last));
            } else if is_undecided {
                let seconds = PATIENCE.as_secs();
                report.incomplete.push((name, format!("it could not decide within {seconds} s")));
            } else if was_whole {
                report.completed.push(name);
            } else {
                report.incomplete.push((name, shortfall.gaps.join("; ")));
            }
        }
        open = still_open;
        if open.is_empty() {
            break;
        }
        patience_ends.get_or_insert(Instant::now() + PATIENCE);
        thread::sleep(BETWEEN_LOOKS);
    }
    panel.release_folds(None, &mut events);
    for event in events {
        if let Event::Finding(finding) = event {
            report.findings.push(finding);
        }
    }
    report.completed.sort_by_key(|&check| check as usize);
    let needs_life = report.findings.iter().any(|finding| !finding.check.is_of_a_stopped_kernel());
    if needs_life && is_live && !is_alive(source, kernel) {
        report.withhold_findings();
    }
    Ok(Ok(report))
}
