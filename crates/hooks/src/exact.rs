//! Catches every exec, exit and module load as it happens.

use std::sync::{Arc, Mutex};

use exoscope_linux::{Happening, Look, Missing, Unreadable};
use exoscope_memory::VirtAddr;

use crate::runner::{Runner, Subject, lock};
use crate::site::Place;
use crate::traps::{Handler, Tag, Traps};
use crate::{BreakpointOptions, Fault, Hit, Session};

/// The new program's name and arguments are in place, and it has not yet run.
const EXEC: &[&str] = &["finalize_exec"];
/// Each is told whether the thread is the last of its process, which still has its memory.
const EXIT: &[&str] = &["acct_collect", "taskstats_exit"];
const MODULE_LOAD: &[&str] = &["do_init_module"];
/// What may wait for a slow reader.
const MAX_BYTES: usize = 64 << 20;

/// What has happened, and has not yet been taken.
#[derive(Clone, Default)]
pub struct Happenings(Arc<Mutex<Queue>>);

#[derive(Default)]
struct Queue {
    items: Vec<Happening>,
    bytes: usize,
    dropped: u64,
}

impl Happenings {
    /// Sets the breakpoints that feed it.
    pub fn catch(
        &self,
        subject: Subject,
        options: &BreakpointOptions,
    ) -> Result<Box<dyn Session>, Fault> {
        // What is left belongs to another boot.
        self.take();
        let handler = self.clone();
        let prepare = move |look: &Look<'_>, _: &mut Vec<String>| {
            look.ensure_callers()?;
            let find = |names: &[&'static str]| {
                let start = names.iter().find_map(|name| look.kernel.symbols.address(name));
                Place::function(look, start.ok_or(Missing::Symbol(names[0]))?)
            };
            let mut places = vec![find(EXEC)?, find(EXIT)?];
            if look.modules().is_ok() {
                places.push(find(MODULE_LOAD)?);
            }
            Ok((places, handler))
        };
        Ok(Box::new(Runner::start(subject, options, prepare)?))
    }

    /// All of it, and how many more there was no room for.
    pub fn take(&self) -> (Vec<Happening>, u64) {
        let Queue { items, dropped, .. } = std::mem::take(&mut *lock(&self.0));
        (items, dropped)
    }
}

fn read(look: &Look<'_>, hit: &Hit<'_>, tag: Tag) -> Result<Option<Happening>, Unreadable> {
    let [first, second, ..] = hit.arguments();
    let process = || -> Result<_, Unreadable> {
        let tasks = look.tasks()?;
        Ok(tasks.describe(tasks.id(look.leader(&look.caller(hit.context)?)?)?)?)
    };
    Ok(match tag {
        0 => process()?.map(|(task, process)| Happening::Exec(task, process)),
        1 if second as u32 == 0 => None,
        1 => process()?.map(|(task, process)| Happening::Exit(task, process)),
        _ => Some(Happening::ModuleLoad(look.modules()?.read(VirtAddr(first))?)),
    })
}

impl Handler for Happenings {
    fn hit(&mut self, traps: &mut Traps<'_>, hit: &Hit<'_>, tag: Tag) -> Result<(), Fault> {
        let found = traps.sight.look(|look| read(look, hit, tag))?;
        let mut queue = lock(&self.0);
        match found {
            Ok(None) => {}
            Ok(Some(happening)) if queue.bytes < MAX_BYTES => {
                queue.bytes += size_of::<Happening>();
                if let Happening::Exec(_, process) | Happening::Exit(_, process) = &happening {
                    queue.bytes +=
                        process.command_line.as_ref().map_or(0, |line| line.as_bytes().len());
                }
                queue.items.push(happening);
            }
            _ => queue.dropped += 1,
        }
        Ok(())
    }
}
