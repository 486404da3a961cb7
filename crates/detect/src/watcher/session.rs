//! Watches one boot.

use std::sync::Arc;
use std::time::{Duration, Instant};

use exoscope_linux::{Happening, Kernel, Process, Unreadable, doubt_of_life, refit};
use exoscope_memory::{ReadPlan, Source};

use super::exact::{self, Feed};
use super::lull::Lull;
use super::modules::ModuleTracker;
use super::processes::ProcessTracker;
use super::pulse::Pulse;
use super::schedule::Schedule;
use super::{Interruption, WatchError};
use crate::archive::Notebook;
use crate::checks::fit_file;
use crate::ledger::Moment;
use crate::{Archive, CheckOptions, Event};

pub(super) struct Session {
    kernel: Kernel,
    /// The reads that every sweep makes.
    plan: ReadPlan,
    /// An HVM guest that panics asks for a reboot like any other.
    pub has_panicked: bool,
    pulse: Pulse,
    lull: Lull,
    processes: ProcessTracker,
    modules: ModuleTracker,
    pub schedule: Schedule,
    online_pages: Option<u64>,
    /// Whether memory has been plugged in or out since its source was opened.
    pub is_resized: bool,
}

impl Session {
    /// Takes the baseline.
    pub fn start(
        source: &Source,
        kernel: Kernel,
        interval: Duration,
        options: &CheckOptions,
        archive: Option<Arc<dyn Archive>>,
        is_first: bool,
        events: &mut Vec<Event>,
    ) -> Result<Self, Interruption> {
        let reference = match fit_file(source, &kernel, options)? {
            Ok(reference) => reference,
            Err(wrong) if is_first => {
                return Err(Interruption::Failed(WatchError::WrongKernel(wrong)));
            }
            Err(wrong) => {
                events.push(Event::Warning(format!(
                    "this boot is not compared with the kernel's file: {wrong}"
                )));
                None
            }
        };
        let (ticks, online_pages) = kernel
            .look(source, &mut ReadPlan::default(), |look| (look.ticks(), look.online_pages()))?;
        let notebook =
            archive.zip(ticks.ok()).map(|(all, ticks)| Notebook::open(all, &kernel, ticks));
        let schedule = Schedule::start(source, &kernel, interval, options, reference, notebook)?;
        let (mut processes, mut modules) = (ProcessTracker::default(), ModuleTracker::default());
        let (release, ticks, has_processes, has_modules) =
            kernel.look(source, &mut ReadPlan::default(), |look| {
                let has_processes = look.tasks().and_then(|tasks| processes.take_baseline(&tasks));
                let has_modules = look.modules().map(|all| modules.take_baseline(&all));
                (look.release(), look.ticks(), has_processes, has_modules)
            })?;
        has_processes?;
        let ticks = ticks.map_err(|error| Interruption::Failed(WatchError::Unreadable(error)))?;

        events.extend(
            kernel
                .warnings
                .iter()
                .cloned()
                .chain(doubt_of_life(source, &kernel))
                .map(Event::Warning),
        );
        events.extend(
            has_modules
                .err()
                .map(|missing| Event::Warning(format!("modules are not watched: {missing}"))),
        );
        events.push(Event::Attached {
            kernel: release.unwrap_or_default(),
            processes: processes.count(),
            modules: modules.count(),
        });
        Ok(Self {
            kernel,
            plan: ReadPlan::default(),
            has_panicked: false,
            pulse: Pulse::new(ticks),
            lull: Lull::new(Instant::now(), !interval.is_zero()),
            processes,
            modules,
            schedule,
            online_pages,
            is_resized: false,
        })
    }

    pub fn sweep(
        &mut self,
        source: &Source,
        feed: Option<&Feed>,
        events: &mut Vec<Event>,
    ) -> Result<(), Interruption> {
        let (kernel, now) = (&self.kernel, Instant::now());
        let (ticks, activity, module_events) = kernel.look(source, &mut self.plan, |look| {
            let module_events = look.modules().map(|modules| self.modules.compare(&modules));
            self.has_panicked |= source.succession.is_some() && look.has_panicked() == Ok(true);
            let online_pages = look.online_pages();
            self.is_resized |=
                std::mem::replace(&mut self.online_pages, online_pages) != online_pages;
            let activity = look.tasks().ok().and_then(|tasks| tasks.activity().ok());
            (look.ticks(), activity, module_events)
        })?;
        // The clock is in the kernel's image, so that is gone.
        let ticks = ticks.map_err(|_: Unreadable| Interruption::Rebooted)?;
        self.pulse.take(source, kernel, ticks, now, events)?;
        events.extend(module_events.into_iter().flatten());
        if self.lull.must_walk(activity, self.processes.is_settled() && feed.is_none(), now) {
            let listed = self.processes.list(source, kernel)?;
            // Whatever has led to this list has been caught by now.
            let happenings = feed.map(|feed| exact::take(feed, events));
            self.processes.expect_feed(happenings.is_some());
            for happening in happenings.into_iter().flatten() {
                match happening {
                    Happening::Exec(task, process) => {
                        self.processes.note_exec(task, process, events)
                    }
                    Happening::Exit(task, process) => {
                        self.processes.note_exit(task, process, events)
                    }
                    Happening::ModuleLoad(module) => self.modules.note_load(module, events),
                }
            }
            self.modules.expect_only_loading();
            self.processes.compare(source, kernel, listed, now, events)?;
        }
        Ok(self.schedule.run_due(
            source,
            kernel,
            Moment { now, alive_at: self.pulse.alive_at },
            events,
        )?)
    }

    /// Goes on with the same boot, which has been found again on another machine.
    pub fn resume(mut self: Box<Self>, kernel: Kernel) -> Box<Self> {
        self.kernel = kernel;
        self.pulse.excuse_absence();
        self
    }

    /// Whether this kernel is the same boot, and no earlier in it.
    pub fn is_continued_by(&self, source: &Source, kernel: &Kernel) -> bool {
        let ticks = kernel.look(source, &mut ReadPlan::default(), |look| look.ticks());
        kernel.continues(&self.kernel)
            && matches!(ticks, Ok(Ok(ticks)) if ticks >= self.pulse.ticks())
    }

    pub fn refit(&mut self, source: &Source) {
        refit(source, &mut self.kernel);
    }

    pub fn save(&self) {
        self.schedule.save(self.pulse.ticks());
    }

    pub fn process_count(&self) -> usize {
        self.processes.count()
    }

    /// The processes that it knows of, as they are now.
    pub fn processes(&self, source: &Source, limit: usize) -> Vec<Process> {
        let listing = self.kernel.look(source, &mut ReadPlan::default(), |look| {
            look.tasks().map(|tasks| self.processes.describe(&tasks, limit)).unwrap_or_default()
        });
        listing.unwrap_or_default()
    }

    pub fn close(self, events: &mut Vec<Event>) {
        self.schedule.close(events);
    }
}
