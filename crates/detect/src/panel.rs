//! The chosen checks of one boot, and all that lies between a look and an event.

use std::time::{Duration, Instant};

use exoscope_linux::{Kernel, LookError, Missing, Phase};
use exoscope_memory::{ReadPlan, Run, Source};
use foldhash::HashSet;

use crate::archive::Notebook;
use crate::checks::{self, Observation, Pace, Runner, Setup};
use crate::fold::Folder;
use crate::ledger::{Ledger, Moment};
use crate::{AllowList, CheckName, CheckOptions, Event, Fact, Finding, Severity};

/// A torn read differs from look to look. Damage that is the same for this long is none.
const LASTING_DAMAGE: Duration = Duration::from_secs(2);
/// The checks that say more than `kernel-rodata` does of the same changed word.
const SPECIFIC: [CheckName; 2] = [CheckName::SyscallTable, CheckName::FunctionPointer];

pub(crate) struct Panel {
    seats: Vec<Seat>,
    allow: AllowList,
    folder: Folder,
    notebook: Option<Notebook>,
    /// What `kernel-rodata` has left to another check. It may see the end of that later.
    ceded: HashSet<String>,
}

struct Seat {
    runner: Runner,
    ledger: Ledger,
    /// The words that its last look spoke of.
    claims: HashSet<u64>,
    damage: Option<Damage>,
}

struct Damage {
    gaps: Vec<String>,
    since: Instant,
    ticks: Option<u64>,
    is_lasting: bool,
}

/// What one look left unread.
pub(crate) struct Shortfall {
    pub gaps: Vec<String>,
    pub limits: Vec<String>,
}

impl Panel {
    pub fn new(options: &CheckOptions, setup: &Setup) -> Self {
        let seat = |runner: Runner| Seat {
            ledger: Ledger::new(runner.name),
            runner,
            claims: HashSet::default(),
            damage: None,
        };
        let chosen = checks::all(setup).into_iter().filter(|runner| options.includes(runner.name));
        Self {
            seats: chosen.map(seat).collect(),
            allow: options.allow.clone(),
            folder: Folder::new(options.max_findings),
            notebook: setup.notebook.clone(),
            ceded: HashSet::default(),
        }
    }

    pub fn len(&self) -> usize {
        self.seats.len()
    }

    pub fn name(&self, seat: usize) -> CheckName {
        self.seats[seat].runner.name
    }

    pub fn pace(&self, seat: usize) -> Pace {
        self.seats[seat].runner.pace()
    }

    pub fn ledger(&self, seat: usize) -> &Ledger {
        &self.seats[seat].ledger
    }

    /// Whether a check's damage may yet turn out to last.
    pub fn awaits_damage(&self, seat: usize) -> bool {
        let is_young =
            |damage: &Damage| !damage.is_lasting && damage.since.elapsed() < LASTING_DAMAGE * 5 / 4;
        self.seats[seat].damage.as_ref().is_some_and(is_young)
    }

    /// Whether something that a check has seen is yet to be confirmed.
    pub fn awaits_looks(&self, seat: usize) -> bool {
        self.ledger(seat).is_in_doubt() || self.awaits_damage(seat)
    }

    /// Has each check note how things stand.
    pub fn take_baseline(&mut self, source: &Source, kernel: &Kernel) -> Result<(), LookError> {
        let notebook = self.notebook.as_ref();
        self.seats
            .iter_mut()
            .try_for_each(|seat| seat.runner.take_baseline(source, kernel, notebook))
    }

    /// Writes down what the checks know at this time of the guest's.
    pub fn save(&self, ticks: u64) {
        if let Some(notebook) = &self.notebook {
            notebook.note_time(ticks);
            self.seats.iter().for_each(|seat| seat.runner.save(notebook));
        }
    }

    pub fn set_period(&mut self, seat: usize, period: Duration) {
        self.seats[seat].runner.set_period(period);
    }

    pub fn oldest_sight(&self, seat: usize) -> Option<Instant> {
        self.seats[seat].runner.oldest_sight()
    }

    /// Has one check take a look. The inner error is what this guest lacks for it.
    pub fn look(
        &mut self,
        seat: usize,
        source: &Source,
        kernel: &Kernel,
        moment: Moment,
        events: &mut Vec<Event>,
    ) -> Result<Result<Shortfall, Missing>, LookError> {
        let mut observation = match self.seats[seat].observe(source, kernel)? {
            Ok(observation) => observation,
            Err(missing) => return Ok(Err(missing)),
        };
        if self.name(seat) == CheckName::KernelRodata {
            self.leave_to_specific(seat, source, kernel, &mut observation.suspects)?;
        }
        observation.suspects.retain(|suspect| !self.allow.accepts(suspect));
        let seat = &mut self.seats[seat];
        let damage = seat.lasting_damage(source, kernel, &observation.gaps, moment.now);
        observation.suspects.extend(damage.filter(|_| !observation.is_delayed));
        let shortfall = Shortfall {
            gaps: observation.gaps.clone(),
            limits: std::mem::take(&mut observation.limits),
        };
        let mut unfolded = seat.runner.take_events();
        seat.ledger.record(observation, moment, &mut unfolded);
        // Findings that came one by one now come all at once, and are no flood.
        let is_open = |id: &str| self.notebook.as_ref().is_some_and(|it| it.archive.is_open(id));
        events.extend(unfolded.into_iter().filter_map(|event| match event {
            Event::Finding(finding) if is_open(&finding.id) => Some(Event::Finding(finding)),
            event => self.folder.pass(event, moment.now),
        }));
        Ok(Ok(shortfall))
    }

    /// Reports the floods that are due at `now`, or else all.
    pub fn release_folds(&mut self, now: Option<Instant>, events: &mut Vec<Event>) {
        self.folder.release(now, events);
    }

    /// Ends every finding, as a reboot does.
    pub fn close(mut self, events: &mut Vec<Event>) {
        self.notebook.inspect(|notebook| notebook.archive.remove(""));
        let (mut cleared, now) = (Vec::new(), Instant::now());
        self.seats.into_iter().for_each(|seat| seat.ledger.close(&mut cleared));
        events.extend(cleared.into_iter().filter_map(|event| self.folder.pass(event, now)));
        self.folder.release(None, events);
    }

    fn leave_to_specific(
        &mut self,
        seat: usize,
        source: &Source,
        kernel: &Kernel,
        suspects: &mut Vec<Finding>,
    ) -> Result<(), LookError> {
        let is_news = |panel: &Self, suspect: &Finding| {
            !panel.ceded.contains(&suspect.id) && !panel.ledger(seat).has_reported(&suspect.id)
        };
        if suspects.iter().any(|suspect| is_news(self, suspect)) {
            for specific in
                self.seats.iter_mut().filter(|seat| SPECIFIC.contains(&seat.runner.name))
            {
                // Only its claims are wanted now.
                let _ = specific.observe(source, kernel)?;
            }
        }
        let ceded = suspects
            .extract_if(.., |suspect| self.ceded.contains(&suspect.id) || self.is_claimed(suspect));
        self.ceded = ceded.map(|suspect| suspect.id).collect();
        Ok(())
    }

    fn is_claimed(&self, suspect: &Finding) -> bool {
        let (Some(&Fact::Address(start)), Some(&Fact::Number(size))) =
            (suspect.fact("address"), suspect.fact("size"))
        else {
            return false;
        };
        let mut words = (start & !7..start.saturating_add(size)).step_by(8);
        words.all(|word| self.seats.iter().any(|seat| seat.claims.contains(&word)))
    }
}

impl Seat {
    fn observe(
        &mut self,
        source: &Source,
        kernel: &Kernel,
    ) -> Result<Result<Observation, Missing>, LookError> {
        let outcome = self.runner.observe(source, kernel)?;
        if let Ok(observation) = &outcome
            && SPECIFIC.contains(&self.runner.name)
        {
            let address = |suspect: &Finding| match suspect.fact("address") {
                Some(&Fact::Address(address)) => Some(address),
                _ => None,
            };
            self.claims = observation.suspects.iter().filter_map(address).collect();
        }
        Ok(outcome)
    }

    /// A paused guest, like an image, may have been caught in the middle of a change.
    fn lasting_damage(
        &mut self,
        source: &Source,
        kernel: &Kernel,
        gaps: &[String],
        now: Instant,
    ) -> Option<Finding> {
        self.damage.take_if(|damage| damage.gaps != gaps);
        if gaps.is_empty() {
            return None;
        }
        let ticks = || {
            kernel.look(source, &mut ReadPlan::default(), |look| look.ticks().ok()).ok().flatten()
        };
        let damage = self.damage.get_or_insert_with(|| Damage {
            gaps: gaps.to_vec(),
            since: now,
            ticks: ticks(),
            is_lasting: false,
        });
        let phase = || kernel.look(source, &mut ReadPlan::default(), |look| look.phase());
        let runs = || {
            phase() == Ok(Ok(Phase::Running))
                && (ticks() != damage.ticks
                    || matches!(source.run(), Some(Run::Running | Run::Idle)))
        };
        damage.is_lasting = damage.is_lasting || now - damage.since >= LASTING_DAMAGE && runs();
        damage.is_lasting.then(|| {
            let summary =
                "what this check reads stays corrupt or past its limits, and may hide something"
                    .into();
            Finding::new(kernel, self.runner.name, "damage", summary, gaps.join("; "))
                .severity(Severity::Medium)
        })
    }
}
