//! Saves a guest's memory as an image, with a manifest.

mod manifest;
mod ram;

use std::ffi::OsStr;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use exoscope_linux::{GuestText, Kernel, LookError, Search, attach};
use exoscope_memory::{
    Architecture, PAGE_SIZE, Paused, PhysAddr, ReadPlan, Refusal, Run, Source, SourceLost,
};
use exoscope_sources::{Context, Plan};

use self::ram::Ram;
use crate::draft::Draft;
use crate::error::Problem;
use crate::internal::DumpFiles;
use crate::{Error, ErrorKind, Result, guest};

/// A busy QMP socket gives no answer, and each question waits only briefly.
const TRIES: usize = 10;

/// How to dump a guest. Start from the default and change fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DumpOptions {
    /// Whether to hold the guest still while its memory is copied.
    ///
    /// This forks a child process, which resumes the guest even if the caller is killed.
    pub pause: bool,
}

/// How far a dump has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct DumpProgress {
    /// What it is doing.
    pub stage: DumpStage,
    /// How many bytes of this stage are done.
    pub done: u64,
    /// How many bytes this stage has.
    pub total: u64,
}

/// The stages of a dump, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DumpStage {
    /// Memory is copied. A pause lasts for this stage only.
    Copying,
    /// The file is read back for its SHA-256.
    Hashing,
}

/// A dump that is whole and on disk.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Dump {
    /// The hypervisor's name for the guest, or the path of the image that was copied.
    pub name: String,
    /// The guest's UUID, if it has one.
    pub uuid: Option<String>,
    /// Where the manifest lies: the image's path, and `.manifest.json`.
    pub manifest: PathBuf,
    /// The SHA-256 of the image, in hex.
    pub sha256: String,
    /// The size of the image.
    pub size: u64,
    /// How much of that is not holes.
    pub stored_bytes: u64,
    /// How much RAM it holds.
    pub memory_bytes: u64,
    /// How much of that RAM could not be read, and so is zeros.
    pub unreadable_bytes: u64,
    /// When the copy began.
    pub started: SystemTime,
    /// When the copy ended.
    pub finished: SystemTime,
    /// Whether the hypervisor says that the guest stood still from the one to the other.
    pub paused: bool,
    /// How long the dump itself held the guest, if it did.
    pub pause: Option<Duration>,
    /// What is doubtful about the image, or about the guest's state now.
    pub warnings: Vec<String>,
}

/// Writes a target's memory to a new file, as an ELF dump, and a manifest beside it.
///
/// The guest need not run Linux. `progress` is called every few MiB, and may stop the dump. After
/// an error neither file exists, and the guest runs if it did before.
///
/// ```no_run
/// use std::ops::ControlFlow::Continue;
///
/// let dump = exoscope::dump("web-1", "web-1.elf", &Default::default(), |_| Continue(()))?;
/// println!("{}", dump.sha256);
/// # Ok::<(), exoscope::Error>(())
/// ```
pub fn dump(
    target: impl AsRef<OsStr>,
    file: impl AsRef<Path>,
    options: &DumpOptions,
    mut progress: impl FnMut(DumpProgress) -> ControlFlow<()>,
) -> Result<Dump> {
    let (mut opened, target) = guest::open(target.as_ref())?;
    opened.find_writer();
    let files = DumpFiles::new(file.as_ref())?;
    let dump = fill(&opened.source, target, &files, options, &mut progress)?;
    files.publish()?;
    Ok(dump)
}

/// Writes both files, which have no names yet.
pub(crate) fn fill(
    source: &Source,
    target: GuestText,
    DumpFiles { image, manifest }: &DumpFiles,
    options: &DumpOptions,
    progress: &mut dyn FnMut(DumpProgress) -> ControlFlow<()>,
) -> Result<Dump> {
    let (kernel, warnings) = find_kernel(source, &target)?;
    let kernel = kernel.as_ref();
    let mut job = Job { source, kernel, target, warnings, progress };
    let (taken, pause) = job.capture(image, options)?;
    let Taken { size, memory_bytes, unreadable_bytes, started, finished, paused } = taken;
    let dump = Dump {
        name: source.name.clone(),
        uuid: source.uuid.clone(),
        manifest: manifest.path.clone(),
        sha256: image.sha256(|done| job.report(DumpStage::Hashing, done, size))?,
        size,
        stored_bytes: image.settle()?,
        memory_bytes,
        unreadable_bytes,
        started,
        finished,
        paused,
        pause,
        warnings: job.warnings.clone(),
    };
    manifest.write(0, manifest::text(&dump, &image.path, source, kernel).as_bytes())?;
    manifest.settle()?;
    // The disk may have taken long enough for the caller to give up.
    job.report(DumpStage::Hashing, size, size)?;
    Ok(dump)
}

/// A live guest is worth saving whatever it runs. A file without a whole kernel is a mistake.
fn find_kernel(source: &Source, target: &GuestText) -> Result<(Option<Kernel>, Vec<String>)> {
    let (kernel, problem) = match attach(source, Search::Thorough) {
        Ok(kernel) if kernel.missing_ram == 0 => (Some(kernel), None),
        Ok(kernel) => {
            let problem = Problem::cut_off(kernel.missing_ram);
            (Some(kernel), Some(problem))
        }
        Err(error) => (None, Some(error.into())),
    };
    let mut warnings = kernel.as_ref().map(|kernel| kernel.warnings.clone()).unwrap_or_default();
    if let Some(error) = problem.map(|problem| problem.at(target)) {
        if source.presence.is_none() || error.kind() == ErrorKind::Gone {
            return Err(error);
        }
        warnings.push(error.cause().into());
    }
    if kernel.is_none() && source.layouts.len() > 1 {
        warnings.push("with no kernel to settle it, the layout of its RAM is a guess".into());
    }
    Ok((kernel, warnings))
}

struct Job<'a> {
    source: &'a Source,
    kernel: Option<&'a Kernel>,
    target: GuestText,
    warnings: Vec<String>,
    progress: &'a mut dyn FnMut(DumpProgress) -> ControlFlow<()>,
}

/// The fields of a [`Dump`] that the copy decides.
struct Taken {
    size: u64,
    memory_bytes: u64,
    unreadable_bytes: u64,
    started: SystemTime,
    finished: SystemTime,
    paused: bool,
}

impl<'a> Job<'a> {
    /// Copies the guest, inside a pause if one is wanted.
    fn capture(
        &mut self,
        image: &Draft,
        options: &DumpOptions,
    ) -> Result<(Taken, Option<Duration>)> {
        let ram = self.survey()?;
        image.ensure_room(ram.populated_bytes(), ram.size())?;
        let began = Instant::now();
        let Some(pause) = (if options.pause { self.pause()? } else { None }) else {
            let is_still = options.pause || self.is_moving() == Some(false);
            return Ok((self.copy(&ram, image, is_still)?, None));
        };
        let taken = self.survey().and_then(|ram| self.copy(&ram, image, true));
        match (taken, pause.resume()) {
            (Ok(taken), resumed) => {
                // The image is good all the same, and may be the only one that there will be.
                self.warnings.extend(
                    resumed.err().map(|Refusal { cause, hint }| format!("{cause}; {hint}")),
                );
                Ok((taken, Some(began.elapsed())))
            }
            (Err(error), Err(Refusal { cause, hint })) if error.kind() != ErrorKind::Gone => {
                Err(self
                    .refused(Refusal { cause: format!("{}, and {cause}", error.cause()), hint }))
            }
            (Err(error), _) => Err(error),
        }
    }

    fn survey(&self) -> Result<Ram<'a>> {
        Ram::survey(self.source, self.kernel).map_err(|refusal| self.refused(refusal))
    }

    fn copy(&mut self, ram: &Ram<'_>, image: &Draft, is_still: bool) -> Result<Taken> {
        let (source, kernel) = (self.source, self.kernel);
        let context = Context {
            vcpus: source
                .registers
                .as_ref()
                .and_then(|all| (0..TRIES).find_map(|_| all.vcpus()))
                .unwrap_or_default(),
            is_paravirtualized: source.is_paravirtualized,
            is_selective: source.account.is_selective,
            page_table: kernel.filter(|_| !is_still).map(|kernel| kernel.page_tables.root),
        };
        let alias = kernel.filter(|_| source.is_paravirtualized).and_then(root_alias);
        if context.is_selective && ram.ranges.len() > Plan::MAX_SEGMENTS {
            // Zeros would have to stand for what is absent.
            let cause = format!(
                "its pages lie in {} pieces, and an ELF dump holds {}",
                ram.ranges.len(),
                Plan::MAX_SEGMENTS
            );
            return Err(self.refused(Refusal::new(cause, "keep the image as it is")));
        }
        let architecture = kernel.map_or(Architecture::X86_64, Kernel::architecture);
        let plan = Plan::new(&ram.ranges, architecture, &context, alias);
        image.start(&plan.headers, plan.size)?;
        let started = SystemTime::now();
        let unreadable_bytes = self.transfer(ram, &plan, image)?;
        let finished = SystemTime::now();

        source.check_presence().map_err(|lost| self.lost(lost))?;
        let paused = is_still && self.is_moving() != Some(true);
        if is_still && !paused {
            self.warnings.push("somebody resumed the guest while it was being copied".into());
        }
        let look = |kernel: &Kernel| kernel.look(source, &mut ReadPlan::default(), |_| ());
        if kernel.map(look) == Some(Err(LookError::Replaced)) {
            self.warnings
                .push("the guest has rebooted, and the image may hold parts of both boots".into());
        }
        self.warnings.extend(ram.shortfall(unreadable_bytes));
        Ok(Taken {
            size: plan.size,
            memory_bytes: ram.size(),
            unreadable_bytes,
            started,
            finished,
            paused,
        })
    }

    /// Returns how many bytes could not be read.
    fn transfer(&mut self, ram: &Ram<'_>, plan: &Plan, image: &Draft) -> Result<u64> {
        let (mut buffer, mut unreadable, total) = (vec![0; ram::PIECE as usize], 0, ram.size());
        for (piece, done) in ram.pieces() {
            self.report(DumpStage::Copying, done, total)?;
            let bytes = &mut buffer[..(piece.end - piece.start) as usize];
            unreadable += ram.read(piece.start, bytes).map_err(|lost| self.lost(lost))?;
            image.write(plan.offset_of(piece.start).expect("the plan has every range"), bytes)?;
        }
        self.report(DumpStage::Copying, total, total)?;
        Ok(unreadable)
    }

    fn pause(&self) -> Result<Option<Box<dyn Paused>>> {
        let (cause, hint) = match (&self.source.pause, &self.source.presence) {
            (Some(pause), _) => return pause.pause().map_err(|refusal| self.refused(refusal)),
            (None, Some(_)) => (
                "pausing it needs a free QMP socket",
                "give qmp:SOCKET; or pause it yourself, as with `virsh suspend`, and dump it without --pause",
            ),
            (None, None) => ("a file cannot be paused", "dump it without --pause"),
        };
        Err(Problem::new(ErrorKind::Refused, cause, hint).at(&self.target))
    }

    fn is_moving(&self) -> Option<bool> {
        (0..TRIES).find_map(|_| self.source.run()).map(Run::is_moving)
    }

    fn report(&mut self, stage: DumpStage, done: u64, total: u64) -> Result<()> {
        if (self.progress)(DumpProgress { stage, done, total }).is_break() {
            let hint = "nothing was written; dump it again";
            return Err(Problem::new(ErrorKind::Interrupted, "interrupted", hint).at(&self.target));
        }
        Ok(())
    }

    fn refused(&self, Refusal { cause, hint }: Refusal) -> Error {
        Problem::new(ErrorKind::Refused, GuestText::from(cause.as_str()), &hint).at(&self.target)
    }

    fn lost(&self, lost: SourceLost) -> Error {
        Problem::from(LookError::Lost(lost)).at(&self.target)
    }
}

/// Volatility 3 seeks the top-level table where the kernel believes it to be, and in a PV guest it
/// is not there. Every table below is named by its true address.
fn root_alias(kernel: &Kernel) -> Option<(PhysAddr, PhysAddr)> {
    let [believed, _] = kernel.boot_identity();
    (believed % PAGE_SIZE == 0 && believed < 1 << 52)
        .then_some((PhysAddr(believed), kernel.page_tables.root))
}
