use std::ffi::OsStr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use exoscope_detect::{CheckOptions, Report};
use exoscope_linux::{
    GuestText, Kernel, Look, LookError, Missing, Module, Process, ProcessName, Profile, Search,
    attach, doubt_of_life,
};
use exoscope_memory::{ReadPlan, Source};
use exoscope_sources::{Opened, Progress};

use crate::error::Problem;
use crate::listing::{self, Listing, ProcessOutline};
use crate::memory::Recall;
use crate::{Info, Result, info};

/// A mapping outlives its guest, and asking after the guest costs more than a short listing does.
const PRESENCE_HOLDS: Duration = Duration::from_millis(1);

/// How to open a guest. Start from the default and change fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct OpenOptions {
    /// A description of its kernel, for what cannot be inferred of one that has no BTF.
    pub profile: Option<Profile>,
}

/// A guest, or an image of one. It follows a reboot by itself.
pub struct Guest {
    pub(crate) target: GuestText,
    pub(crate) opened: Opened,
    pub(crate) kernel: Kernel,
    /// A number that no other boot has, of this guest or another.
    pub(crate) boot: u64,
    pub(crate) recall: Recall,
    profile: Option<Profile>,
    present_at: Instant,
    names_plan: ReadPlan,
    outlines_plan: ReadPlan,
    plan: ReadPlan,
}

impl Guest {
    /// Opens a target and finds its kernel.
    pub fn open(target: impl AsRef<OsStr>) -> Result<Self> {
        Self::open_with(target, &OpenOptions::default(), |_, _| {})
    }

    /// The same with options. While an image that has no index is passed through, `progress` is told
    /// how many of its bytes are done, and how many it has.
    pub fn open_with(
        target: impl AsRef<OsStr>,
        options: &OpenOptions,
        mut progress: impl FnMut(u64, u64),
    ) -> Result<Self> {
        let (opened, target) = open_with(target.as_ref(), &mut progress)?;
        let kernel = find_kernel(&opened.source, options.profile.as_ref())
            .map_err(|problem| problem.at(&target))?;
        Ok(Self {
            target,
            opened,
            kernel,
            boot: next_boot(),
            recall: Recall::default(),
            profile: options.profile.clone(),
            present_at: Instant::now(),
            names_plan: ReadPlan::default(),
            outlines_plan: ReadPlan::default(),
            plan: ReadPlan::default(),
        })
    }

    /// The hypervisor's name for the guest, or the image's path.
    pub fn name(&self) -> &str {
        &self.opened.source.name
    }

    /// The guest's UUID, if it has one.
    pub fn uuid(&self) -> Option<&str> {
        self.opened.source.uuid.as_deref()
    }

    /// What was doubtful in finding its kernel.
    pub fn warnings(&self) -> &[String] {
        &self.kernel.warnings
    }

    /// Fails if the guest has RAM that the target lacks, so that any answer may be partial.
    pub fn ensure_whole(&self) -> Result<()> {
        match self.kernel.missing_ram {
            0 => Ok(()),
            missing => Err(Problem::cut_off(missing).at(&self.target)),
        }
    }

    /// Its kernel, its paging, and the checks that apply to it.
    pub fn info(&mut self) -> Result<Info> {
        self.ask(|guest| info::read(&guest.opened, &guest.kernel).map(Ok))
    }

    /// Every process that the kernel has any record of, by pid. A hidden one also gives a warning.
    pub fn processes(&mut self) -> Result<Listing<Process>> {
        self.ask(|guest| {
            listing::processes(&guest.opened.source, &guest.kernel, &mut guest.plan, false)
        })
    }

    /// The same processes with little more than their names, in a tenth of the time.
    pub fn process_outlines(&mut self) -> Result<Listing<ProcessOutline>> {
        self.ask(|guest| {
            listing::outlines(&guest.opened.source, &guest.kernel, &mut guest.outlines_plan)
        })
    }

    /// Every thread of those processes.
    pub fn threads(&mut self) -> Result<Listing<Process>> {
        self.ask(|guest| {
            listing::processes(&guest.opened.source, &guest.kernel, &mut guest.plan, true)
        })
    }

    /// The id and name of each process on the kernel's task list, oldest first, in microseconds.
    pub fn process_names(&mut self) -> Result<Listing<ProcessName>> {
        self.ask(|guest| listing::names(&guest.opened.source, &guest.kernel, &mut guest.names_plan))
    }

    /// Every module that the kernel has any record of, newest first. A hidden one also gives a
    /// warning.
    pub fn modules(&mut self) -> Result<Listing<Module>> {
        self.ask(|guest| listing::modules(&guest.opened.source, &guest.kernel, &mut guest.plan))
    }

    /// Runs every check once. It takes longer, up to a few seconds, if it has to confirm a finding.
    pub fn check(&mut self) -> Result<Report> {
        self.check_with(&CheckOptions::default())
    }

    /// Runs the chosen checks once.
    pub fn check_with(&mut self, options: &CheckOptions) -> Result<Report> {
        self.opened.find_writer();
        let report = self.ask(|guest| {
            listing::look(&guest.opened.source, &guest.kernel, &mut ReadPlan::default(), |_| ())?;
            Ok(Ok(exoscope_detect::inspect(&guest.opened.source, &guest.kernel, options)?))
        })?;
        report.map_err(|wrong| Problem::from(wrong).at(&self.target))
    }

    /// Takes one look, for a job that does not recur.
    pub(crate) fn look<T>(
        &mut self,
        job: impl Fn(&Look<'_>) -> std::result::Result<T, Missing>,
    ) -> Result<T> {
        self.ask(|guest| {
            listing::look(&guest.opened.source, &guest.kernel, &mut ReadPlan::default(), &job)
        })
    }

    pub(crate) fn ask<T>(
        &mut self,
        question: impl Fn(&mut Self) -> listing::Answer<T>,
    ) -> Result<T> {
        let answer = match self.check_presence().and_then(|()| question(self)) {
            Err(error) => self.catch_up(error).and_then(|()| Ok(question(self)??)),
            Ok(answer) => answer.map_err(Problem::from),
        };
        answer.map_err(|problem: Problem| problem.at(&self.target))
    }

    /// Finds the kernel that has taken the last one's place, on this machine or on its successor.
    fn catch_up(&mut self, error: LookError) -> std::result::Result<(), Problem> {
        let succession = self.opened.source.succession.as_ref();
        let successor = match error {
            LookError::Replaced => None,
            _ => Some(succession.and_then(|succession| succession.next()).ok_or(error)?),
        };
        let kernel =
            find_kernel(successor.as_ref().unwrap_or(&self.opened.source), self.profile.as_ref())?;
        if !kernel.continues(&self.kernel) {
            self.boot = next_boot();
        }
        (self.kernel, self.recall) = (kernel, Recall::default());
        if let Some(source) = successor {
            self.opened.source = source;
        }
        Ok(())
    }

    fn check_presence(&mut self) -> std::result::Result<(), LookError> {
        let now = Instant::now();
        if now - self.present_at >= PRESENCE_HOLDS {
            self.opened.source.check_presence()?;
            self.present_at = now;
        }
        Ok(())
    }
}

fn next_boot() -> u64 {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    COUNT.fetch_add(1, Ordering::Relaxed)
}

pub(crate) fn find_kernel(
    source: &Source,
    profile: Option<&Profile>,
) -> std::result::Result<Kernel, Problem> {
    let mut kernel = attach(source, Search::Thorough)?;
    profile.map(|profile| kernel.adopt(source, profile)).transpose()?;
    kernel.warnings.extend(doubt_of_life(source, &kernel));
    Ok(kernel)
}

/// Opens a target, and returns with it the name by which errors know it.
pub(crate) fn open(target: &OsStr) -> Result<(Opened, GuestText)> {
    open_with(target, &mut |_, _| {})
}

fn open_with(target: &OsStr, progress: Progress<'_>) -> Result<(Opened, GuestText)> {
    let name = GuestText::from(target.as_encoded_bytes());
    Ok((
        exoscope_sources::open_with(target, progress)
            .map_err(|error| Problem::from(error).at(&name))?,
        name,
    ))
}
