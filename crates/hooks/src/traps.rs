//! The breakpoints of one boot: who wants which, and keeping each where its code is.

use exoscope_linux::{Look, LookError};
use exoscope_memory::x86_64::Context;
use exoscope_memory::{Refusal, Run};
use exoscope_sources::{Door, Lookout, Waker};
use foldhash::HashMap;

use crate::backend::{Backend, Key};
use crate::qemu::{self, Qemu};
use crate::sight::{Hit, Sight};
use crate::site::Place;
use crate::xen::{Plan, Xen};
use crate::{BreakpointOptions, Fault, Hiding, Method};

/// On Xen, a trap in memory would outlive its handler if the guest came to one of these.
const DEPARTURES: [&str; 2] = ["xen_suspend", "machine_kexec"];

/// How a handler tells its hooks apart.
pub(crate) type Tag = u64;
/// From this one up, they are for hooks that the user has not named.
pub(crate) const FIRST_HELPER: Tag = 1 << 63;
const DEPARTURE: Tag = Tag::MAX;

/// What is done at the hits of some hooks. It runs while a vCPU waits.
pub(crate) trait Handler: Send + 'static {
    fn hit(&mut self, traps: &mut Traps<'_>, hit: &Hit<'_>, tag: Tag) -> Result<(), Fault>;

    /// Does a little of what is due between hits, and says whether there is more.
    fn work(&mut self, _: &mut Traps<'_>) -> Result<bool, Fault> {
        Ok(false)
    }

    /// Runs twenty times a second.
    fn tick(&mut self, _: &mut Traps<'_>) -> Result<(), Fault> {
        Ok(())
    }

    /// Runs after the last hit.
    fn end(&mut self) {}
}

#[derive(Clone, Copy)]
struct Hook {
    tag: Tag,
    place: Place,
    method: Option<Method>,
    is_armed: bool,
}

pub(crate) struct Traps<'a> {
    pub sight: &'a Sight<'a>,
    pub options: BreakpointOptions,
    pub warnings: Vec<String>,
    /// The registers with which the vCPU that has stopped goes on, if not with its instruction.
    pub diversion: Option<Context>,
    pub backend: Box<dyn Backend>,
    /// Xen's, since QEMU has nothing to plan.
    plan: Option<Plan>,
    /// For a guest that has views.
    lookout: Option<Lookout>,
    hooks: HashMap<Key, Vec<Hook>>,
    /// Those whose page has gone, and may come back.
    waiting: Vec<Hook>,
}

/// How breakpoints have been set.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Setup {
    /// Each method in use, the cheapest first, with the number of sites that have it.
    pub methods: Vec<(Method, usize)>,
    /// How they are hidden. It is [`Hiding::Off`] if the guest can read any.
    pub hiding: Hiding,
}

fn vet(plan: Option<Plan>, place: &Place, wanted: Option<Method>) -> Result<Method, Refusal> {
    plan.map_or_else(|| qemu::vet(place, wanted), |plan| plan.vet(place, wanted))
}

/// Fails if the guest or its host cannot have breakpoints with these options. It changes nothing.
pub fn vet_host(door: &Door, options: &BreakpointOptions) -> Result<(), Refusal> {
    match door {
        Door::Xen(door) => Plan::new(&door.abilities()?, options).map(drop),
        Door::Qemu(_) if options.gdb.is_some() => qemu::vet_options(options),
        Door::Qemu(door) => qemu::vet_options(options).and_then(|()| door.ensure_reachable()),
    }
}

impl<'a> Traps<'a> {
    /// Sets the first hooks, tagged by their order. Nothing is changed unless each is allowed.
    pub fn start(
        sight: &'a Sight<'a>,
        door: &Door,
        options: &BreakpointOptions,
        places: &[Place],
    ) -> Result<(Self, Setup), Fault> {
        let vet_all = |plan| {
            places
                .iter()
                .map(|place| vet(plan, place, options.method))
                .collect::<Result<Vec<_>, _>>()
        };
        let mut lookout = None;
        let (plan, mut methods, backend): (_, _, Box<dyn Backend>) = match door {
            Door::Xen(door) => {
                let claimed = door.claim()?;
                let plan = Plan::new(&claimed.abilities, options)?;
                lookout = plan.has_views.then(|| door.lookout());
                ensure_staying(sight, &mut lookout)?;
                (Some(plan), vet_all(Some(plan))?, Box::new(Xen::start(claimed, plan)?))
            }
            Door::Qemu(door) => {
                qemu::vet_options(options)?;
                (None, vet_all(None)?, Box::new(Qemu::start(door, options)?))
            }
        };
        let (options, hooks) = (options.clone(), HashMap::default());
        let mut traps = Self {
            sight,
            options,
            warnings: Vec::new(),
            diversion: None,
            backend,
            plan,
            lookout,
            hooks,
            waiting: Vec::new(),
        };
        for start in DEPARTURES
            .iter()
            .filter(|_| plan.is_some())
            .filter_map(|name| sight.kernel.symbols.address(name))
        {
            let key = traps
                .add_helper(&sight.look_once(|look| Place::function(look, start))??, DEPARTURE)?;
            traps.arm(key, DEPARTURE, true)?;
        }
        for (tag, place) in (0..).zip(places) {
            traps.add(place, tag)?;
        }
        methods.sort();
        let methods = methods.chunk_by(|a, b| a == b).map(|same| (same[0], same.len())).collect();
        if plan.is_some_and(|plan| plan.has_views) {
            traps.warnings.push(
                "stop tracing before a live migration by any tool but `xl`: it would crash a guest that has altp2m views"
                    .into(),
            );
        }
        let setup = Setup { methods, hiding: traps.backend.hiding() };
        Ok((traps, setup))
    }

    pub fn waker(&self) -> Waker {
        self.backend.waker()
    }

    pub fn hiding(&self) -> Hiding {
        self.backend.hiding()
    }

    /// Sets a hook that the user has asked for.
    pub fn add(&mut self, place: &Place, tag: Tag) -> Result<Method, Fault> {
        let method = vet(self.plan, place, self.options.method)?;
        self.install(Hook { tag, place: *place, method: self.options.method, is_armed: true })?;
        Ok(method)
    }

    /// Makes one for the handler's own needs, which is not yet armed.
    pub fn add_helper(&mut self, place: &Place, tag: Tag) -> Result<Key, Fault> {
        vet(self.plan, place, None)?;
        Ok(self.install(Hook { tag, place: *place, method: None, is_armed: false })?)
    }

    fn install(&mut self, hook: Hook) -> Result<Key, Refusal> {
        let key = self.backend.key(&hook.place);
        if !self.backend.has(key) {
            // Any that were there have lost their code.
            self.waiting.extend(self.hooks.remove(&key).into_iter().flatten());
            self.backend.add(&hook.place, hook.method)?;
        }
        self.hooks.entry(key).or_default().push(hook);
        self.update(key).inspect_err(|_| _ = self.remove(hook.tag)).map(|()| key)
    }

    /// Whether a hook is still where it was set.
    pub fn has(&self, key: Key, tag: Tag) -> bool {
        self.backend.has(key)
            && self.hooks.get(&key).is_some_and(|hooks| hooks.iter().any(|hook| hook.tag == tag))
    }

    pub fn arm(&mut self, key: Key, tag: Tag, is_armed: bool) -> Result<(), Refusal> {
        let own = self.hooks.get_mut(&key).into_iter().flatten().filter(|hook| hook.tag == tag);
        own.for_each(|hook| hook.is_armed = is_armed);
        self.update(key)
    }

    fn update(&mut self, key: Key) -> Result<(), Refusal> {
        match self.hooks.get(&key).filter(|hooks| !hooks.is_empty()) {
            Some(hooks) => self.backend.arm(key, hooks.iter().any(|hook| hook.is_armed)),
            None => {
                self.hooks.remove(&key);
                self.backend.remove(key)
            }
        }
    }

    pub fn remove(&mut self, tag: Tag) -> Result<(), Refusal> {
        self.waiting.retain(|hook| hook.tag != tag);
        self.take_out(|_, hook| hook.tag == tag).map(drop)
    }

    fn take_out(&mut self, is_due: impl Fn(bool, &Hook) -> bool) -> Result<Vec<Hook>, Refusal> {
        let (mut taken, mut keys) = (Vec::new(), Vec::new());
        for (&key, hooks) in &mut self.hooks {
            let (before, has_trap) = (taken.len(), self.backend.has(key));
            taken.extend(hooks.extract_if(.., |hook| is_due(has_trap, hook)));
            keys.extend((taken.len() > before).then_some(key));
        }
        keys.into_iter().try_for_each(|key| self.update(key)).map(|()| taken)
    }

    /// Waits for one event, and deals with it.
    #[inline]
    pub fn serve(&mut self, handler: &mut impl Handler) -> Result<(), Fault> {
        let sight = self.sight;
        let Some(stop) = self.backend.wait(sight, &|key| judge(sight, &self.hooks, key))? else {
            return Ok(());
        };
        let hit = Hit { sight, vcpu: stop.vcpu, context: &stop.context };
        // A handler may add hooks meanwhile.
        for index in 0..self.hooks.get(&stop.key).map_or(0, Vec::len) {
            match self.hooks.get(&stop.key).and_then(|hooks| hooks.get(index)) {
                Some(hook) if !hook.is_armed || !hook.place.is_met_by(&stop.context) => {}
                Some(Hook { tag: DEPARTURE, .. }) => return Err(Fault::Leaving),
                Some(&Hook { tag, .. }) => handler.hit(self, &hit, tag)?,
                None => {}
            }
        }
        if let Some(context) = &self.diversion {
            let outcome = self.backend.divert(context);
            self.diversion = None;
            return Ok(outcome?);
        }
        Ok(self.backend.resume(sight, &stop)?)
    }

    /// Fails once the kernel is gone. Otherwise, it moves each hook after its code.
    pub fn tend(&mut self) -> Result<(), Fault> {
        let sight = self.sight;
        sight.source.check_presence().map_err(LookError::Lost)?;
        ensure_staying(sight, &mut self.lookout)?;
        self.backend.tend(&|key| judge(sight, &self.hooks, key))?;
        sight.look_once(|look| self.follow_code(look))?.map_err(Fault::from)
    }

    fn follow_code(&mut self, look: &Look<'_>) -> Result<(), Refusal> {
        let is_bound = self.backend.is_bound_to_pages();
        let has_moved = |place: &Place| match place.process {
            Some(_) => place.is_orphaned(look) || is_bound && place.has_moved(look),
            None => !place.is_fixed && !place.is_mapped(look),
        };
        let lost = self.take_out(|has_trap, hook| !has_trap || has_moved(&hook.place))?;
        let newly_lost = lost.len();
        for (index, hook) in lost.into_iter().chain(std::mem::take(&mut self.waiting)).enumerate() {
            let at = hook.place.at;
            if let Some(task) = hook.place.process.filter(|_| hook.place.is_orphaned(look)) {
                self.warnings.push(format!(
                    "{at} is no longer traced: process {} has exited, or runs another program",
                    task.pid
                ));
            } else if hook.place.process.is_none() {
                let warning = || {
                    format!("{at} is no longer traced: its code has been removed or overwritten")
                };
                self.warnings.extend((hook.tag < FIRST_HELPER).then(warning));
            } else if let Some(place) = hook.place.find_again(look) {
                self.install(Hook { place, ..hook })?;
            } else {
                self.warnings.extend(
                    (index < newly_lost)
                        .then(|| format!("{at} is not traced until its code is back in memory")),
                );
                self.waiting.push(hook);
            }
        }
        Ok(())
    }

    pub fn close(self) -> Result<(), Refusal> {
        self.backend.close()
    }
}

fn judge(sight: &Sight<'_>, hooks: &HashMap<Key, Vec<Hook>>, key: Key) -> bool {
    let is_sound = |hook: &Hook| sight.look_once(|look| hook.place.is_sound(look)) == Ok(true);
    hooks.get(&key).is_some_and(|hooks| hooks.iter().any(is_sound))
}

fn ensure_staying(sight: &Sight<'_>, lookout: &mut Option<Lookout>) -> Result<(), Fault> {
    let has_stopped = |run: Run| run == Run::Suspended || run.has_ended();
    if sight.source.run_of_only_boot().is_some_and(has_stopped)
        || lookout.as_mut().is_some_and(Lookout::sees_migration)
    {
        return Err(Fault::Leaving);
    }
    Ok(())
}
