//! Reports system calls, kernel functions and addresses as they are reached.

mod call;
mod handler;
mod outbox;
mod returns;

use std::sync::{Arc, Mutex};

use exoscope_linux::{Caller, Look};

pub use self::call::Call;
use self::call::Function;
use self::handler::{Role, Tracing};
use self::outbox::Outbox;
use crate::calls::Selection;
use crate::runner::{Runner, lock};
use crate::site::Place;
use crate::{BreakpointOptions, Fault, Session, Site, Subject};

/// Whose calls are reported. A thread must match each list that is not empty.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Filter {
    /// Process ids, as seen from outside any container.
    pub pids: Vec<u32>,
    /// Names of threads, of which the first 15 bytes count.
    pub names: Vec<String>,
    /// Real user ids.
    pub uids: Vec<u32>,
}

impl Filter {
    fn accepts(&self, caller: Option<&Caller>) -> bool {
        let has =
            |ids: &[u32], id: Option<u32>| ids.is_empty() || id.is_some_and(|id| ids.contains(&id));
        has(&self.pids, caller.map(|caller| caller.pid))
            && has(&self.uids, caller.map(|caller| caller.uid))
            && (self.names.is_empty()
                || caller.is_some_and(|caller| self.names.iter().any(|name| caller.is_named(name))))
    }
}

/// What to trace, and the calls that have not yet been taken. It serves one boot after another.
#[derive(Clone)]
pub struct Tracer {
    selection: Selection,
    sites: Vec<Site>,
    filter: Filter,
    wants_results: bool,
    outbox: Arc<Outbox>,
    /// Those of the latest boot, in the order of `sites`.
    functions: Arc<Mutex<Arc<[Function]>>>,
}

impl Tracer {
    /// Fails if a system call or a group is not known.
    pub fn new(
        syscalls: &[String],
        sites: &[Site],
        filter: &Filter,
        wants_results: bool,
    ) -> Result<Self, Fault> {
        let hint = "`exoscope trace --help` lists the groups";
        let selection = Selection::new(syscalls).map_err(|unknown| {
            Fault::unknown("system call", &unknown.name, &unknown.nearest, hint)
        })?;
        let mut distinct = Vec::new();
        sites
            .iter()
            .for_each(|site| distinct.extend((!distinct.contains(site)).then(|| site.clone())));
        let (filter, outbox) = (filter.clone(), Arc::new(Outbox::new()));
        Ok(Self {
            selection,
            sites: distinct,
            filter,
            wants_results,
            outbox,
            functions: Arc::default(),
        })
    }

    /// Sets the breakpoints for one boot.
    pub fn attach(
        &self,
        subject: Subject,
        options: &BreakpointOptions,
    ) -> Result<Box<dyn Session>, Fault> {
        let (tracer, force) = (self.clone(), options.force);
        Ok(Box::new(Runner::start(subject, options, move |look, warnings| {
            tracer.prepare(look, force, warnings)
        })?))
    }

    fn prepare(
        self,
        look: &Look<'_>,
        force: bool,
        warnings: &mut Vec<String>,
    ) -> Result<(Vec<Place>, Tracing), Fault> {
        look.ensure_callers()?;
        let (mut places, mut roles, mut functions) = (Vec::new(), Vec::new(), Vec::new());
        let (entries, lacking) = self.selection.entries(|name| look.kernel.symbols.address(name));
        for entry in entries {
            places.push(Place::function(look, entry.address)?);
            roles.push(Role::Syscall(entry));
        }
        for site in &self.sites {
            let name = site.to_string();
            let is_start = matches!(site, Site::Function(_));
            places.push(Place::find(look, site, force)?);
            roles.push(Role::Function(functions.len(), is_start));
            let prototype = is_start.then(|| look.kernel.types().prototype(&name)).flatten();
            functions.push(Function::new(name, prototype));
        }
        let listed =
            if self.filter.pids.is_empty() { Vec::new() } else { look.tasks()?.list().items };
        let absent =
            self.filter.pids.iter().filter(|&&pid| listed.iter().all(|task| task.pid != pid));
        warnings.extend(absent.map(|pid| format!("there is no process {pid} yet")));
        if self.wants_results && self.sites.iter().any(|site| !matches!(site, Site::Function(_))) {
            warnings.push("an address has no result, since it need not start a function".into());
        }
        let lack = format!("its kernel lacks the system call {}", lacking.join(", "));
        match (places.is_empty(), lacking.is_empty()) {
            (true, true) => {
                return Err(Fault::refused(
                    "there is nothing to trace",
                    "name a system call, a function or an address",
                ));
            }
            (true, false) => return Err(Fault::refused(lack, "choose another")),
            (false, is_whole) => warnings.extend((!is_whole).then_some(lack)),
        }
        let functions: Arc<[Function]> = functions.into();
        *lock(&self.functions) = functions.clone();
        let Self { selection, filter, wants_results, outbox, .. } = self;
        let (returns, mid_exec) = Default::default();
        Ok((
            places,
            Tracing {
                roles,
                functions,
                selection,
                filter,
                wants_results,
                outbox,
                returns,
                mid_exec,
                ticks: 0,
            },
        ))
    }

    /// Gives `read` the oldest calls, up to a thousand, and each count of dropped ones in its place.
    /// Says whether there may be more.
    pub fn take(&self, mut read: impl FnMut(Result<Call, u64>)) -> bool {
        let functions = lock(&self.functions).clone();
        self.outbox.take(|item| read(item.map(|slot| slot.decode(&functions))))
    }
}
