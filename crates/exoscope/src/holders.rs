//! Listings of what processes hold. Each process is read afresh until it holds still.

use std::thread;
use std::time::{Duration, Instant};

use exoscope_linux::{Damage, GuestText, Holdings, Look, Missing, TaskId, Tasks};
use exoscope_memory::ReadPlan;

use crate::error::Problem;
use crate::listing::{self, Listing, RETRIES};
use crate::{ErrorKind, Guest, Result};

/// Processes share their tables and their paths, so a guest could make us hold far more than it does.
pub(crate) const MAX_ROWS: usize = 1 << 20;
const MAX_TEXT: usize = 64 << 20;
/// Past this many processes with lasting damage, no other is read twice or named.
const MAX_DAMAGED: usize = 16;
/// A table that many processes share is read for each, and may give no row.
const MAX_TIME: Duration = Duration::from_secs(60);

/// A process that is being read.
pub(crate) struct Holder {
    pub holdings: Holdings,
    pub pid: u32,
    pub name: GuestText,
}

/// The rows of one process.
pub(crate) struct Sheet<T> {
    rows: Vec<T>,
    /// How many more rows, and bytes of their paths, there is room for.
    room: (usize, usize),
    is_full: bool,
    damage: Option<Damage>,
    /// Whether it is known to have changed while it was read.
    pub is_torn: bool,
}

impl<T> Sheet<T> {
    /// Adds a row, and says whether there was room for it.
    pub fn add(&mut self, row: T, path: Option<&GuestText>) -> bool {
        let text = path.map_or(0, |path| path.as_bytes().len());
        match self.room.0.checked_sub(1).zip(self.room.1.checked_sub(text)) {
            Some(room) => {
                self.room = room;
                self.rows.push(row);
            }
            None => self.is_full = true,
        }
        !self.is_full
    }

    /// The value, or nothing and a note of the damage.
    pub fn note<V>(&mut self, outcome: std::result::Result<V, impl Into<Damage>>) -> Option<V> {
        outcome.map_err(|damage| self.damage.get_or_insert(damage.into())).ok()
    }
}

impl Guest {
    /// The processes, hidden ones too, by pid; or the one that must have this pid.
    pub(crate) fn choose(&mut self, pid: Option<u32>) -> Result<Listing<TaskId>> {
        let mut found = self.ask(|guest| {
            let find = |look: &Look<'_>| listing::find_tasks(&look.tasks()?, false);
            listing::settle(&guest.opened.source, &guest.kernel, &mut ReadPlan::default(), find)
        })?;
        found.rows.retain(|task| pid.is_none_or(|pid| task.pid == pid));
        found.rows.sort_by_key(|task| task.pid);
        match pid {
            Some(pid) if found.rows.is_empty() => Err(self.no_process(pid)),
            _ => Ok(found),
        }
    }

    pub(crate) fn no_process(&self, pid: u32) -> crate::Error {
        let hint = "`exoscope ps` lists its processes; give the PID, not a container's own";
        Problem::new(ErrorKind::NotFound, format!("it has no process {pid}"), hint).at(&self.target)
    }

    /// The rows that `read` finds in each chosen process. `table` names what it reads.
    pub(crate) fn list_held<T>(
        &mut self,
        pid: Option<u32>,
        table: &str,
        read: impl Fn(&Look<'_>, &Holder, &mut Sheet<T>) -> std::result::Result<(), Missing>,
    ) -> Result<Listing<T>> {
        let chosen = self.choose(pid)?;
        self.ask(|guest| {
            listing::look(&guest.opened.source, &guest.kernel, &mut ReadPlan::default(), |look| {
                let mut listing = Listing { rows: Vec::new(), warnings: chosen.warnings.clone() };
                let (start, mut room, mut damaged) = (Instant::now(), (MAX_ROWS, MAX_TEXT), 0);
                for &task in &chosen.rows {
                    let retries = if damaged < MAX_DAMAGED { &RETRIES[..] } else { &[] };
                    let mut sheet = attempt(look, task, room, &read)?;
                    for &wait in retries {
                        if !sheet.is_torn && sheet.damage.is_none() {
                            break;
                        }
                        thread::sleep(wait);
                        sheet = attempt(look, task, room, &read)?;
                    }
                    listing.rows.append(&mut sheet.rows);
                    room = sheet.room;
                    if let Some(damage) = sheet.damage {
                        let warning = damage.in_table(format!("the {table} of process {}", task.pid));
                        listing.warnings.extend((damaged < MAX_DAMAGED).then_some(warning));
                        damaged += 1;
                    }
                    if sheet.is_full || start.elapsed() > MAX_TIME {
                        listing.warnings.push(format!(
                            "the listing ends at process {}, at its limit of {MAX_ROWS} rows, {} MiB of paths or {MAX_TIME:?}",
                            task.pid,
                            MAX_TEXT >> 20
                        ));
                        break;
                    }
                }
                if damaged > MAX_DAMAGED {
                    listing.warnings.push(format!("{} more processes are damaged", damaged - MAX_DAMAGED));
                }
                Ok(listing)
            })
        })
    }
}

fn attempt<T>(
    look: &Look<'_>,
    task: TaskId,
    room: (usize, usize),
    read: impl Fn(&Look<'_>, &Holder, &mut Sheet<T>) -> std::result::Result<(), Missing>,
) -> std::result::Result<Sheet<T>, Missing> {
    let blank = |is_torn| Sheet { rows: Vec::new(), room, is_full: false, damage: None, is_torn };
    let mut sheet = blank(false);
    let holder = look.afresh(&mut ReadPlan::default(), |look| {
        let holder = Holder::of(&look.tasks()?, task)?;
        holder.as_ref().map_or(Ok(()), |holder| read(look, holder, &mut sheet)).map(|()| holder)
    })?;
    let has_left = holder.is_some_and(|holder| !holder.is_there(look));
    Ok(if has_left { blank(true) } else { sheet })
}

impl Holder {
    pub fn of(tasks: &Tasks<'_, '_>, task: TaskId) -> std::result::Result<Option<Self>, Missing> {
        let name = tasks.name(task.address).map(|task| task.name()).unwrap_or_default();
        Ok(tasks.holdings(task)?.map(|holdings| Self { holdings, pid: task.pid, name }))
    }

    /// Whether it has neither ended nor replaced its program, so that what was read was its own.
    pub fn is_there(&self, look: &Look<'_>) -> bool {
        look.afresh(&mut ReadPlan::default(), |look| {
            look.tasks().is_ok_and(|tasks| tasks.still_holds(&self.holdings))
        })
    }
}
