//! Decides on each thread that is about to use a file, and holds it until the file has a verdict.
//!
//! A thread that is held sleeps in the guest, and comes back to its breakpoint to ask again. If the
//! file is not all in memory, the same thread is sent to read it.

mod desk;
mod errands;
mod job;
mod known;
mod policy;
mod report;
mod wanted;

use std::collections::VecDeque;
use std::time::Duration;

use exoscope_detect::FileUse;
use exoscope_hooks::{BreakpointOptions, Fault, Keeper, Session, Subject, Visitor, keep_gates};
use exoscope_linux::{Checkpoint, Intent, Look};
use exoscope_memory::VirtAddr;
use foldhash::HashMap;

pub use self::desk::{Counts, Desk, Notice, Unscanned};
use self::errands::Fetcher;
use self::job::{Job, Origin, Outcome};
use self::known::{Knowledge, KnownFiles};
pub use self::policy::{Hold, OpenFilter, Policy};
use self::report::Reporter;
use self::wanted::Wanted;
use crate::Scanner;

const EACCES: u16 = 13;
/// How many uses can wait at once. Each keeps a path.
const MAX_WAITING: usize = 8192;
const LONGEST_TIMEOUT: Duration = Duration::from_secs(60 * 60);

struct Guard {
    policy: Policy,
    scanner: Scanner,
    desk: Desk,
    reporter: Reporter,
    checkpoints: Vec<Checkpoint>,
    known: KnownFiles,
    cases: HashMap<u64, Case>,
    last_case: u64,
    /// The cases that take turns to copy a slice.
    turns: VecDeque<u64>,
    /// By its stack pointer, each thread that will come back.
    held: HashMap<VirtAddr, Held>,
    /// How many uses the cases have yet to report.
    unreported: usize,
    buffer: Vec<u8>,
}

/// A job, and those who want its outcome.
struct Case {
    job: Job,
    held: usize,
    has_turn: bool,
    /// The uses that went on without waiting for it.
    passed: Vec<FileUse>,
}

struct Held {
    case: u64,
    fetcher: Option<Fetcher>,
    used: FileUse,
}

impl Desk {
    /// Guards one boot of a guest, and reports here.
    pub fn guard(
        &self,
        subject: Subject,
        options: &BreakpointOptions,
        (scanner, policy): (&Scanner, &Policy),
    ) -> Result<Box<dyn Session>, Fault> {
        let (scanner, policy, desk) = (scanner.clone(), policy.clone(), self.clone());
        keep_gates(subject, options, move |look| {
            let files = look.files()?;
            look.ensure_callers().and(files.ensure_stored()).and(files.page_cache().map(drop))?;
            let (checkpoints, functions) =
                look.checkpoints(policy.opens.is_some())?.into_iter().unzip();
            let guard = Guard {
                policy,
                scanner,
                reporter: Reporter::new(desk.clone(), look.kernel.boot_identity()),
                desk,
                checkpoints,
                known: KnownFiles::new(),
                cases: HashMap::default(),
                last_case: 0,
                turns: VecDeque::new(),
                held: HashMap::default(),
                unreported: 0,
                buffer: Vec::new(),
            };
            Ok((functions, guard))
        })
    }
}

impl Keeper for Guard {
    fn arrive(
        &mut self,
        look: &Look<'_>,
        gate: usize,
        visitor: &mut Visitor<'_, '_>,
    ) -> Result<(), Fault> {
        self.desk.count(|counts| counts.hits += 1);
        let context = *visitor.context();
        if let Some(held) = self.held.remove(&context.stack()) {
            return self.attend(look, held, visitor);
        }
        let intent = look.intent(self.checkpoints[gate], &context);
        if let Ok(Intent::Unmount(file_system)) = intent {
            self.known.forget_file_system(file_system);
            return Ok(());
        }
        let found =
            intent.and_then(|intent| Wanted::of(look, intent, &self.policy, &mut self.known));
        let Some(wanted) = found.transpose() else { return Ok(()) };
        self.desk.count(|counts| counts.uses += 1);
        let (wanted, outcome) = match wanted {
            Ok(wanted) => match self.case_for(&wanted) {
                Ok(case) => {
                    let used = wanted.describe(look, &context);
                    let fetcher = wanted.stored.map(|file| Fetcher::new(file, wanted.stance));
                    return self.attend(look, Held { case, fetcher, used }, visitor);
                }
                Err(outcome) => (wanted, outcome),
            },
            Err(error) => {
                (Wanted::UNKNOWN, Outcome::Unscanned(format!("it cannot be found: {error}")))
            }
        };
        if !outcome.is_clean() {
            self.conclude(look, wanted.describe(look, &context), &outcome, visitor);
        }
        Ok(())
    }

    fn has_work(&self) -> bool {
        !self.turns.is_empty()
    }

    fn work(&mut self, look: &Look<'_>) {
        let Some(number) = self.turns.pop_front() else { return };
        if let Some(case) = self.cases.get_mut(&number) {
            case.has_turn = false;
            self.advance(look, number);
        }
    }

    fn tick(&mut self) {
        self.cases.values_mut().for_each(|case| case.job.settle(false));
        Vec::from_iter(self.cases.keys().copied())
            .into_iter()
            .for_each(|number| self.close(number));
    }

    /// The threads that are held go on by themselves.
    fn end(&mut self) {
        for Held { case, used, .. } in std::mem::take(&mut self.held).into_values() {
            self.let_pass(case, used);
        }
        for case in self.cases.values_mut() {
            case.job.settle(false);
            case.job.give_up("the guard ended first");
        }
        self.tick();
    }
}

impl Guard {
    /// The case that a use must wait for, or else its outcome.
    fn case_for(&mut self, wanted: &Wanted) -> Result<u64, Outcome> {
        let Wanted { origin, size, ref stored, .. } = *wanted;
        let knowledge = stored.as_ref().and_then(|file| self.known.get(file));
        if let Some(Knowledge::Sha256(sha256)) = knowledge
            && let Some(rules) = self.scanner.verdict(&sha256)
        {
            return Err(Outcome::Verdict(sha256, rules));
        }
        if size > self.policy.size_limit {
            let limit = self.policy.size_limit;
            return Err(Outcome::Unscanned(format!(
                "it is larger than the limit of {limit} bytes"
            )));
        }
        if self.held.len() + self.unreported >= MAX_WAITING {
            return Err(Outcome::Unscanned(format!("{MAX_WAITING} other uses were waiting")));
        }
        if let Some(Knowledge::Job(number)) = knowledge
            && let Some(case) =
                self.cases.get_mut(&number).filter(|case| case.job.outcome().is_none())
        {
            case.held += 1;
            return Ok(number);
        }
        self.last_case += 1;
        self.desk.count(|counts| counts.reads += 1);
        stored.iter().for_each(|file| self.known.begin(file, self.last_case));
        let job = Job::new(origin, size, self.policy.timeout.min(LONGEST_TIMEOUT));
        self.cases
            .insert(self.last_case, Case { job, held: 1, has_turn: false, passed: Vec::new() });
        Ok(self.last_case)
    }

    /// Lets a thread go on, turns it back, or sends it off for a while.
    fn attend(
        &mut self,
        look: &Look<'_>,
        mut held: Held,
        visitor: &mut Visitor<'_, '_>,
    ) -> Result<(), Fault> {
        let number = held.case;
        if !self.cases[&number].has_turn {
            self.advance(look, number);
        }
        let count = self.held.len() + 1;
        let case = self.cases.get_mut(&number).expect("a case outlasts its threads");
        let job = &mut case.job;
        if self.policy.hold == Hold::Guest && job.outcome().is_none() {
            visitor.pause_guest()?;
            while job.is_reading() {
                job.advance(look, &self.scanner, &self.desk, &mut self.buffer);
                job.settle(false);
            }
        }
        job.settle(self.policy.hold == Hold::Guest && self.policy.deny);
        let mut outcome = job.outcome().cloned();
        if outcome.is_none() && (self.policy.deny || !job.has_copy()) {
            let cause = match job.errands(look, held.fetcher.as_mut(), &self.scanner, count) {
                Ok(errands) if visitor.send(look, &errands) => {
                    self.held.insert(visitor.context().stack(), held);
                    return Ok(());
                }
                Ok(_) => "its thread cannot be made to wait".into(),
                Err(cause) => cause,
            };
            // Another thread may fare better, but with the last one the file can go.
            if case.held == 1 && !job.has_copy() {
                job.give_up(&cause);
            }
            outcome = Some(Outcome::Unscanned(cause));
        }
        match outcome {
            Some(outcome) => {
                self.conclude(look, held.used, &outcome, visitor);
                self.cases.entry(number).and_modify(|case| case.held -= 1);
            }
            None => self.let_pass(number, held.used),
        }
        self.close(number);
        Ok(())
    }

    fn advance(&mut self, look: &Look<'_>, number: u64) {
        let Some(case) = self.cases.get_mut(&number) else { return };
        case.job.advance(look, &self.scanner, &self.desk, &mut self.buffer);
        if case.job.is_reading() && !std::mem::replace(&mut case.has_turn, true) {
            self.turns.push_back(number);
        }
    }

    fn conclude(
        &mut self,
        look: &Look<'_>,
        mut used: FileUse,
        outcome: &Outcome,
        visitor: &mut Visitor<'_, '_>,
    ) {
        used.denied = outcome.is_refused(&self.policy) && visitor.turn_back(look, EACCES);
        self.reporter.report(used, outcome);
    }

    fn let_pass(&mut self, number: u64, used: FileUse) {
        if let Some(case) = self.cases.get_mut(&number) {
            case.held -= 1;
            case.passed.push(used);
            self.unreported += 1;
        }
    }

    /// Acts on a case's outcome if it has one, and drops it once no thread will ask again.
    fn close(&mut self, number: u64) {
        let Some(case) = self.cases.get_mut(&number) else { return };
        let Some(outcome) = case.job.outcome() else { return };
        if let (Origin::Cache(contents), Outcome::Verdict(sha256, _)) = (case.job.origin, outcome)
            && !case.job.is_pinned
        {
            self.known.finish(contents, number, *sha256);
        }
        self.unreported -= case.passed.len();
        case.passed.drain(..).for_each(|used| self.reporter.report(used, outcome));
        if case.held == 0 {
            self.cases.remove(&number);
        }
    }
}
