use std::ffi::OsStr;

use exoscope_hooks::{Callbacks, Subject, vet_host};
use exoscope_memory::{Architecture, Refusal, Source};
use exoscope_sources::Door;

use crate::error::{Problem, untraceable};
use crate::guest::{self, find_kernel};
use crate::{Breakpoint, BreakpointOptions, ErrorKind, GuestText, Hit, Result, Site};

/// A live guest that stops at breakpoints, and calls functions of yours there.
///
/// ```no_run
/// use exoscope::{BreakpointOptions, Breakpoints, Site};
///
/// let guest = Breakpoints::attach("web-1", &BreakpointOptions::default())?;
/// let breakpoint = guest.set(Site::Function("do_unlinkat".into()), |hit| {
///     if let Some(caller) = hit.caller() {
///         println!("{} deletes a file", caller.name());
///     }
/// })?;
/// std::thread::sleep(std::time::Duration::from_secs(10));
/// drop(breakpoint);
/// guest.detach()?;
/// # Ok::<(), exoscope::Error>(())
/// ```
///
/// Callbacks run one at a time, on a thread of the library's, while a vCPU waits. One that panics
/// ends all the breakpoints, and so does a reboot or a migration.
///
/// Dropping it removes every breakpoint. If this process is killed, a child that it has forked does.
pub struct Breakpoints {
    target: GuestText,
    callbacks: Callbacks,
}

impl Breakpoints {
    /// Opens a running guest, which takes one such client at a time.
    pub fn attach(target: impl AsRef<OsStr>, options: &BreakpointOptions) -> Result<Self> {
        let (subject, target) = subject(target.as_ref(), options)?;
        let callbacks = Callbacks::start(subject, options);
        Ok(Self { callbacks: callbacks.map_err(|fault| untraceable(fault, &target))?, target })
    }

    /// Fails unless a guest and its host can have breakpoints with these options. It changes nothing.
    /// The error is [`ErrorKind::BadTarget`] if it needs [`Self::clean_up`].
    pub fn ensure_possible(target: impl AsRef<OsStr>, options: &BreakpointOptions) -> Result<()> {
        let (_, door, target) = open_door(target.as_ref())?;
        if door.has_leftovers() {
            let cause =
                "a tracer and its guardian were killed, and have left breakpoints that stall it";
            return Err(Problem::new(
                ErrorKind::BadTarget,
                cause,
                "`exoscope trace TARGET --clean-up` removes them",
            )
            .at(&target));
        }
        vet_host(&door, options).map_err(|refusal| untraceable(refusal, &target))
    }

    /// Removes the breakpoints of a tracer that was killed together with its guardian, and says whether
    /// there were any. Attaching does so too.
    pub fn clean_up(target: impl AsRef<OsStr>, options: &BreakpointOptions) -> Result<bool> {
        let (_, door, target) = open_door(target.as_ref())?;
        door.clean_up(options.gdb.as_deref()).map_err(|refusal| untraceable(refusal, &target))
    }

    /// Has `callback` run at each hit of a site, until the result is dropped.
    pub fn set(
        &self,
        site: Site,
        callback: impl FnMut(&Hit<'_>) + Send + 'static,
    ) -> Result<Breakpoint> {
        self.callbacks
            .set(site, Box::new(callback))
            .map_err(|fault| untraceable(fault, &self.target))
    }

    /// What has limited the breakpoints since this was last asked.
    pub fn warnings(&self) -> Vec<String> {
        self.callbacks.warnings()
    }

    /// Whether they have all been removed, for a reason that [`Self::detach`] gives.
    pub fn has_ended(&self) -> bool {
        self.callbacks.has_ended()
    }

    /// Removes them all. It fails if that did not work, or if they had ended by themselves.
    pub fn detach(self) -> Result<()> {
        self.callbacks.stop().map_err(|fault| untraceable(fault, &self.target))
    }
}

fn open_door(target: &OsStr) -> Result<(Source, Door, GuestText)> {
    let (mut opened, target) = guest::open(target)?;
    opened.find_writer();
    let image = || {
        untraceable(
            Refusal::new("it is an image, and nothing runs in it", "name a running guest"),
            &target,
        )
    };
    Ok((opened.source, opened.door.ok_or_else(image)?, target))
}

/// Opens a guest that can have breakpoints, and frees it from any that were left in it.
pub(crate) fn open(
    target: &OsStr,
    options: &BreakpointOptions,
) -> Result<(Source, Door, GuestText)> {
    let (source, door, target) = open_door(target)?;
    let vetted = door.clean_up(options.gdb.as_deref()).and_then(|_| vet_host(&door, options));
    vetted.map_err(|refusal| untraceable(refusal, &target))?;
    Ok((source, door, target))
}

/// The same, with its kernel.
pub(crate) fn subject(target: &OsStr, options: &BreakpointOptions) -> Result<(Subject, GuestText)> {
    let (source, door, target) = open(target, options)?;
    let kernel =
        find_kernel(&source, options.profile.as_ref()).map_err(|problem| problem.at(&target))?;
    if kernel.architecture() != Architecture::X86_64 {
        let cause = format!(
            "it runs {} Linux, and only x86-64 can have breakpoints",
            kernel.architecture()
        );
        return Err(untraceable(Refusal::new(cause, "`exoscope watch` needs none"), &target));
    }
    Ok((Subject { source, door, kernel }, target))
}
