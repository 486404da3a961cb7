//! Breakpoints that call the user's own functions.

use foldhash::HashMap;

use crate::runner::{Remote, Runner, Session, Subject};
use crate::site::Place;
use crate::traps::{Handler, Tag, Traps};
use crate::{BreakpointOptions, Fault, Hiding, Hit, Method, Site};

type Callback = Box<dyn FnMut(&Hit<'_>) + Send>;

#[derive(Default)]
struct Table {
    callbacks: HashMap<Tag, Callback>,
    next: Tag,
}

impl Handler for Table {
    #[inline]
    fn hit(&mut self, _: &mut Traps<'_>, hit: &Hit<'_>, tag: Tag) -> Result<(), Fault> {
        self.callbacks.get_mut(&tag).into_iter().for_each(|callback| callback(hit));
        Ok(())
    }
}

/// A guest that is ready for callbacks.
pub struct Callbacks(Runner<Table>);

/// One breakpoint. Dropping it removes it, and once that has returned its callback is not run again.
#[must_use = "dropping it removes the breakpoint"]
pub struct Breakpoint {
    remote: Remote<Table>,
    tag: Tag,
    method: Method,
    hiding: Hiding,
}

impl Callbacks {
    /// Takes a guest, and sets no breakpoint of the user's yet.
    pub fn start(subject: Subject, options: &BreakpointOptions) -> Result<Self, Fault> {
        Runner::start(subject, options, |_, _| Ok((Vec::new(), Table::default()))).map(Self)
    }

    /// Has `callback` run at each hit of a site.
    pub fn set(&self, site: Site, callback: Callback) -> Result<Breakpoint, Fault> {
        let remote = self.0.remote.clone();
        if remote.is_in_callback() {
            return Err(Fault::refused(
                "a callback cannot set a breakpoint",
                "set it from another thread",
            ));
        }
        let set = move |table: &mut Table, traps: &mut Traps<'_>| {
            let place =
                traps.sight.look_once(|look| Place::find(look, &site, traps.options.force))?;
            let tag = table.next;
            Ok(place.and_then(|place| traps.add(&place, tag)).map(|method| {
                table.callbacks.insert(tag, callback);
                table.next += 1;
                (tag, method, traps.hiding())
            }))
        };
        let ended =
            || Fault::refused("its breakpoints have ended", "`Breakpoints::detach` says why");
        let (tag, method, hiding) = remote.call(set).ok_or_else(ended)??;
        Ok(Breakpoint { remote, tag, method, hiding })
    }

    /// What has limited the breakpoints since this was last asked.
    pub fn warnings(&self) -> Vec<String> {
        self.0.warnings()
    }

    /// Whether they have all been removed, for a reason that [`Self::stop`] gives.
    pub fn has_ended(&self) -> bool {
        self.0.has_ended()
    }

    /// Removes them all.
    pub fn stop(mut self) -> Result<(), Fault> {
        self.0.stop()
    }
}

impl Breakpoint {
    /// How the instruction beneath it is run, while the guest leaves that as it is.
    pub fn method(&self) -> Method {
        self.method
    }

    /// How it is hidden.
    pub fn hiding(&self) -> Hiding {
        self.hiding
    }
}

impl Drop for Breakpoint {
    fn drop(&mut self) {
        let tag = self.tag;
        self.remote.call(move |table, traps| {
            table.callbacks.remove(&tag);
            Ok(traps.remove(tag)?)
        });
    }
}
