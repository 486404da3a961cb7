//! What a trace does while a vCPU waits.

use std::sync::Arc;
use std::time::SystemTime;

use exoscope_linux::Look;
use exoscope_memory::x86_64::Context;
use exoscope_memory::{PageTables, VirtAddr};

use super::Filter;
use super::call::{Function, Slot};
use super::outbox::Outbox;
use super::returns::{RETURN, Returns, Waiting};
use crate::backend::Key;
use crate::calls::{Entry, Selection};
use crate::site::Place;
use crate::traps::{Handler, Tag, Traps};
use crate::{Fault, Hit};

/// The kernel has copied an exec's arguments by then, and the old program's memory is still there.
const MID_EXEC: [&str; 2] = ["begin_new_exec", "flush_old_exec"];
const IN_EXEC: Tag = RETURN + 1;
/// Threads that have exited in a call are looked for once in this many ticks.
const REAP_EVERY: u32 = 20;

/// What a site is.
pub(super) enum Role {
    Syscall(Entry),
    /// Its place among the functions, and whether it is the start of one in the kernel.
    Function(usize, bool),
}

pub(super) struct Tracing {
    pub roles: Vec<Role>,
    pub functions: Arc<[Function]>,
    pub selection: Selection,
    pub filter: Filter,
    pub wants_results: bool,
    pub outbox: Arc<Outbox>,
    pub returns: Returns,
    pub mid_exec: Option<Key>,
    pub ticks: u32,
}

/// A call at its start.
struct Begun {
    slot: Box<Slot>,
    /// Its process's, if an argument is missing.
    tables: Option<PageTables>,
    /// Where it returns to, if it is to wait for that.
    returns_to: Option<VirtAddr>,
}

impl Tracing {
    fn begin(&self, look: &Look<'_>, hit: &Hit<'_>, role: &Role) -> Option<Begun> {
        let (context, view) = (hit.context, look.space.view());
        let (caller, tables) = (look.caller(context).ok(), context.page_tables()?);
        if !self.filter.accepts(caller.as_ref()) {
            return None;
        }
        let mut slot = self.outbox.slot();
        (slot.time, slot.caller, slot.vcpu, slot.result) =
            (SystemTime::now(), caller, hit.vcpu, None);
        let (is_whole, returns) = match *role {
            Role::Function(index, is_start) => {
                (slot.function, slot.is_32_bit, slot.registers) =
                    (Some(index), false, context.arguments());
                slot.fetch_texts(&self.functions[index], view, tables);
                (true, is_start)
            }
            Role::Syscall(ref entry) => {
                let frame = VirtAddr(context.arguments()[0]);
                let found = caller.and_then(|caller| look.syscall_arguments(&caller, frame).ok());
                let (is_32_bit, registers) = found.unwrap_or_default();
                (slot.function, slot.is_32_bit) = (None, is_32_bit);
                slot.capture.begin(entry, is_32_bit, registers);
                if !slot.capture.is_wanted(&self.selection) {
                    self.outbox.discard(slot);
                    return None;
                }
                (slot.fetch(view, tables), slot.capture.returns())
            }
        };
        let waits = returns && (self.wants_results || !is_whole);
        let returns_to = waits.then(|| look.follow(context.stack()).ok()).flatten();
        Some(Begun { slot, tables: (!is_whole).then_some(tables), returns_to })
    }

    fn enter(&mut self, traps: &mut Traps<'_>, hit: &Hit<'_>, tag: Tag) -> Result<(), Fault> {
        let begun = traps.sight.look(|look| self.begin(look, hit, &self.roles[tag as usize]))?;
        let Some(Begun { slot, tables, returns_to }) = begun else { return Ok(()) };
        if tables.is_some() && slot.capture.is_exec() {
            self.watch_execs(traps);
        }
        let unkept = match returns_to {
            Some(returns_to) => {
                self.returns.keep(traps, (hit.context.stack(), returns_to), slot, tables)
            }
            None => Some(slot),
        };
        unkept.into_iter().for_each(|slot| self.outbox.send(slot));
        Ok(())
    }

    /// Without this trap, the arguments of an exec that succeeds stay as they were at its start.
    fn watch_execs(&mut self, traps: &mut Traps<'_>) {
        if self.mid_exec.is_none() {
            let start = MID_EXEC.iter().find_map(|name| traps.sight.kernel.symbols.address(name));
            let place = start.and_then(|start| {
                traps.sight.look_once(|look| Place::function(look, start)).ok()?.ok()
            });
            self.mid_exec = place.and_then(|place| traps.add_helper(&place, IN_EXEC).ok());
        }
        let _ = self.mid_exec.map(|key| traps.arm(key, IN_EXEC, true));
    }

    fn pass_mid_exec(&mut self, traps: &mut Traps<'_>, hit: &Hit<'_>) -> Result<(), Fault> {
        let (task, mut others) = (hit.caller().map(|caller| caller.address), false);
        for waiting in self.returns.all().filter(|waiting| waiting.tables.is_some()) {
            if waiting.slot.caller.map(|caller| caller.address) == task {
                fetch_again(traps, waiting);
                waiting.tables = None;
            } else {
                others |= waiting.slot.capture.is_exec();
            }
        }
        Ok(self.mid_exec.map_or(Ok(()), |key| traps.arm(key, IN_EXEC, others))?)
    }

    fn leave(&mut self, traps: &mut Traps<'_>, hit: &Hit<'_>) -> Result<(), Fault> {
        let (sight, context) = (traps.sight, hit.context);
        Ok(self.returns.take_returning(
            traps,
            context.stack(),
            |Waiting { mut slot, tables, .. }, returns_to| {
                // A stack outlives its thread, and a call that never returned may have left it behind.
                if returns_to.0 == context.rip
                    && hit.caller().map(|now| now.address) == slot.caller.map(|then| then.address)
                {
                    if let Some(tables) =
                        tables.filter(|&tables| Some(tables) == context.page_tables())
                    {
                        sight.view(|view| slot.fetch(view, tables));
                    }
                    slot.result = self.wants_results.then_some(context.general[Context::RAX]);
                }
                self.outbox.send(slot);
            },
        )?)
    }
}

fn fetch_again(traps: &Traps<'_>, waiting: &mut Waiting) {
    waiting.tables.take_if(|tables| traps.sight.view(|view| waiting.slot.fetch(view, *tables)));
}

impl Handler for Tracing {
    fn hit(&mut self, traps: &mut Traps<'_>, hit: &Hit<'_>, tag: Tag) -> Result<(), Fault> {
        match tag {
            RETURN => self.leave(traps, hit),
            IN_EXEC => self.pass_mid_exec(traps, hit),
            _ => self.enter(traps, hit, tag),
        }
    }

    /// A call that blocks has paged its arguments in, and need not hold its report back.
    fn tick(&mut self, traps: &mut Traps<'_>) -> Result<(), Fault> {
        self.ticks = (self.ticks + 1) % REAP_EVERY;
        self.returns.all().for_each(|waiting| fetch_again(traps, waiting));
        let (sight, reaps) = (traps.sight, self.ticks == 0);
        let is_done = |waiting: &mut Waiting| {
            let has_exited = |caller| sight.look_once(|look| look.has_exited(&caller)) == Ok(true);
            !self.wants_results && waiting.tables.is_none()
                || reaps && waiting.slot.caller.is_none_or(has_exited)
        };
        Ok(self.returns.take_if(traps, is_done, |waiting| self.outbox.send(waiting.slot))?)
    }

    fn end(&mut self) {
        std::mem::take(&mut self.returns).into_slots().for_each(|slot| self.outbox.send(slot));
    }
}
