//! Breakpoints at which a thread can be turned back, or made to wait while the others run.

use exoscope_linux::Look;
use exoscope_linux::x86::Errand;
use exoscope_memory::x86_64::Context;
use exoscope_memory::{PAGE_SIZE, VirtAddr};

use crate::runner::{Runner, Subject};
use crate::sight::reach;
use crate::site::Place;
use crate::traps::{Handler, Tag, Traps};
use crate::{BreakpointOptions, Fault, Hit, Session};

/// Decides on the threads that come to some functions of the kernel's.
pub trait Keeper: Send + 'static {
    /// Runs while a vCPU waits at the function of this index. Unless told otherwise, it goes on.
    fn arrive(
        &mut self,
        look: &Look<'_>,
        gate: usize,
        visitor: &mut Visitor<'_, '_>,
    ) -> Result<(), Fault>;

    /// Whether [`Self::work`] has anything to do.
    fn has_work(&self) -> bool;

    /// Does a little between two hits.
    fn work(&mut self, look: &Look<'_>);

    /// Runs twenty times a second.
    fn tick(&mut self);

    /// Runs after the last hit.
    fn end(&mut self);
}

/// A thread at the start of a function that may sleep.
pub struct Visitor<'v, 'a> {
    traps: &'v mut Traps<'a>,
    context: &'v Context,
    has_paused: bool,
}

impl Visitor<'_, '_> {
    /// Its registers. They are the same each time that it comes back from errands.
    pub fn context(&self) -> &Context {
        self.context
    }

    /// Has the function return this error at once, and says whether that worked.
    pub fn turn_back(&mut self, look: &Look<'_>, error: u16) -> bool {
        let mut context = *self.context;
        let Ok(caller) = look.follow(context.stack()) else { return false };
        context.general[Context::RAX] = u64::from(error).wrapping_neg();
        context.general[Context::RSP] = (context.stack() + 8).0;
        context.rip = caller.0;
        let is_code =
            reach(look.space.view(), &context, caller, 1).is_some_and(|to| to.is_executable);
        self.traps.diversion = is_code.then_some(context);
        is_code
    }

    /// Has it run errands and then arrive again, and says whether that worked.
    pub fn send(&mut self, look: &Look<'_>, errands: &[Errand]) -> bool {
        let Some(detour) = look.detour(self.context, errands) else { return false };
        let start = detour.context.stack();
        let in_first_page = detour.stack.len().min((PAGE_SIZE - start.page_offset()) as usize);
        let (first, second) = detour.stack.split_at(in_first_page);
        let mut store = |at: VirtAddr, bytes: &[u8]| {
            let found = || reach(look.space.view(), self.context, at, bytes.len());
            bytes.is_empty()
                || found().is_some_and(|to| {
                    to.stores_plainly && self.traps.backend.store((at, to.at), bytes)
                })
        };
        let is_laid = store(start, first) && store(start + first.len() as u64, second);
        self.traps.diversion = is_laid.then_some(detour.context);
        is_laid
    }

    /// Stops the whole guest until this hit ends.
    pub fn pause_guest(&mut self) -> Result<(), Fault> {
        if !std::mem::replace(&mut self.has_paused, true) {
            self.traps.backend.pause(true)?;
        }
        Ok(())
    }
}

struct Gates<K>(K);

impl<K: Keeper> Handler for Gates<K> {
    fn hit(&mut self, traps: &mut Traps<'_>, hit: &Hit<'_>, tag: Tag) -> Result<(), Fault> {
        let mut visitor = Visitor { traps, context: hit.context, has_paused: false };
        hit.sight.look(|look| self.0.arrive(look, tag as usize, &mut visitor))??;
        if visitor.has_paused {
            traps.backend.pause(false)?;
        }
        Ok(())
    }

    fn work(&mut self, traps: &mut Traps<'_>) -> Result<bool, Fault> {
        if self.0.has_work() {
            traps.sight.look_once(|look| self.0.work(look))?;
        }
        Ok(self.0.has_work())
    }

    fn tick(&mut self, _: &mut Traps<'_>) -> Result<(), Fault> {
        self.0.tick();
        Ok(())
    }

    fn end(&mut self) {
        self.0.end();
    }
}

/// Sets breakpoints at the functions that `prepare` finds, for the keeper that it makes.
pub fn keep_gates<K: Keeper>(
    subject: Subject,
    options: &BreakpointOptions,
    prepare: impl FnOnce(&Look<'_>) -> Result<(Vec<VirtAddr>, K), Fault> + Send + 'static,
) -> Result<Box<dyn Session>, Fault> {
    let prepare = |look: &Look<'_>, _: &mut Vec<String>| {
        look.ensure_detours()?;
        let (functions, keeper) = prepare(look)?;
        let places = functions.into_iter().map(|start| Place::function(look, start));
        Ok((places.collect::<Result<_, _>>()?, Gates(keeper)))
    };
    Ok(Box::new(Runner::start(subject, options, prepare)?))
}
