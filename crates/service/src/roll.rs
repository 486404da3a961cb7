//! Keeps one keeper on each guest of the host, or on each that the user has named.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsString;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use exoscope_sources::{Machine, OpenError, Scout};
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::guest::{End, Guest, Origin, State};
use crate::hub::Hub;
use crate::journal::{Change, OpenFindings};
use crate::protocol::Order;
use crate::record::Subject;
use crate::{Record, keeper, lock, tame};

pub(crate) struct Roll {
    hub: Arc<Hub>,
    named: Vec<OsString>,
    /// Those of them that the configuration has yet to be asked about.
    unadmitted: Vec<OsString>,
    scout: Scout,
    /// By machine and id, the findings that were open when the service last ended. Nothing once every
    /// guest has been listed, and has had its own.
    heritage: Option<HashMap<String, BTreeMap<String, Record>>>,
}

impl Roll {
    pub fn new(hub: Arc<Hub>, named: Vec<OsString>, open: OpenFindings) -> Self {
        let mut heritage = HashMap::<_, BTreeMap<_, _>>::new();
        for (machine, finding) in open {
            heritage.entry(machine).or_default().insert(finding.text("id").to_owned(), finding);
        }
        Self {
            hub,
            unadmitted: named.clone(),
            named,
            scout: Scout::default(),
            heritage: Some(heritage),
        }
    }

    /// Has each guest watched as a new configuration says.
    pub fn reconsider(&mut self, has_new_user: bool) {
        self.unadmitted = self.named.clone();
        let config = self.hub.config();
        for guest in self.hub.guests() {
            let settings = guest.state().settings(&config);
            let Some(settings) = settings else {
                guest.end(End::Excluded);
                continue;
            };
            guest.change(|state| match &state.worker {
                Some(worker) if worker.settings == settings && !has_new_user => {}
                Some(_) => state.dismiss_worker(),
                None => state.is_nudged = true,
            });
        }
    }

    pub fn call(&mut self) {
        lock(&self.hub.guests).retain(|guest| !guest.state().has_ended);
        let is_whole = if self.named.is_empty() { self.call_listed() } else { self.call_named() };
        if let Some(heritage) = self.heritage.take_if(|_| is_whole) {
            self.bury(heritage);
        }
    }

    fn call_named(&mut self) -> bool {
        for target in std::mem::take(&mut self.unadmitted) {
            let key =
                format!("target-{}", hex::encode(&Sha256::digest(target.as_encoded_bytes())[..16]));
            if !lock(&self.hub.guests).iter().any(|guest| guest.key == key) {
                let subject = Subject { name: target.to_string_lossy().into(), uuid: None };
                self.admit(key, Origin::Named, State { target, subject, ..State::default() });
            }
        }
        true
    }

    /// Says whether every guest could be listed.
    fn call_listed(&mut self) -> bool {
        let (machines, problem) = self.scout.scan();
        let mut machines: HashMap<&str, &Machine> =
            machines.iter().map(|machine| (&*machine.key, machine)).collect();
        for guest in self.hub.guests() {
            let mut state = guest.state();
            let is_served = state.worker.is_some();
            // On Xen, a worker follows its guest into the next domain, whatever UUID that has.
            let is_heir = |machine: &&Machine| {
                machine.vm.hypervisor == "xen"
                    && (*machine.vm.target == state.target || machine.vm.name == state.subject.name)
            };
            let heir = (guest.origin == Origin::Xen && is_served)
                .then(|| machines.values().copied().find(is_heir))
                .flatten();
            let heir = heir.and_then(|heir| machines.remove(&*heir.key));
            match machines.remove(&*guest.key).or(heir) {
                Some(machine) if !is_served && *machine.vm.target != state.target => {
                    (state.target, state.id) =
                        (machine.vm.target.clone().into(), machine.vm.id.clone());
                    drop(state);
                    guest.change(|state| state.is_nudged = true);
                }
                Some(_) => {}
                None if guest.origin == Origin::Xen && problem.is_some() => {}
                // It will say why.
                None if is_served => {
                    state.worker.iter().for_each(|worker| worker.order(Order::Sweep))
                }
                None => {
                    drop(state);
                    guest.end(End::Gone);
                }
            }
        }
        let mut left_out = 0;
        for Machine { key, vm } in machines.into_values() {
            let origin = if vm.hypervisor == "xen" { Origin::Xen } else { Origin::Qemu };
            let subject = Subject { name: vm.name.clone(), uuid: vm.uuid.clone() };
            let is_admitted = self.admit(
                key.clone(),
                origin,
                State {
                    target: vm.target.clone().into(),
                    subject,
                    id: vm.id.clone(),
                    ..State::default()
                },
            );
            left_out += usize::from(!is_admitted);
        }
        lock(&self.hub.status).left_out = left_out;
        self.note_problem(problem.as_ref());
        problem.is_none()
    }

    /// Says whether the configuration covers it.
    fn admit(&mut self, key: String, origin: Origin, mut state: State) -> bool {
        if state.settings(&self.hub.config()).is_none() {
            return false;
        }
        state.open =
            self.heritage.as_mut().and_then(|heritage| heritage.remove(&key)).unwrap_or_default();
        state.stretch = 1.0;
        let (hub, guest) = (self.hub.clone(), Arc::new(Guest::new(key, origin, state)));
        lock(&hub.guests).push(guest.clone());
        let kept = guest.clone();
        if let Err(error) = crate::spawn("keeper", move || keeper::keep(hub, kept)) {
            self.hub.warn(Some(&guest.subject()), &error.message);
            guest.state().has_ended = true;
        }
        true
    }

    fn note_problem(&self, problem: Option<&OpenError>) {
        let reason = problem.map(|problem| tame(&problem.cause));
        let was_known =
            std::mem::replace(&mut lock(&self.hub.status).problem, reason.clone()).is_some();
        if let Some((problem, reason)) = problem.zip(reason).filter(|_| !was_known) {
            self.hub.has_missed_a_guest.store(true, Ordering::Relaxed);
            let xen = Subject { name: "Xen".into(), uuid: None };
            self.hub.tell(
                "uncovered",
                Some(&xen),
                json!({"reason": reason, "hint": problem.hint}),
                &reason,
            );
        }
    }

    /// Clears up after the machines that have ended while the service did not run.
    fn bury(&self, heritage: HashMap<String, BTreeMap<String, Record>>) {
        for (machine, findings) in heritage {
            let subject = findings.values().next().map(|finding| Subject {
                name: finding.text("vm").into(),
                uuid: Some(finding.text("uuid").to_owned()).filter(|uuid| !uuid.is_empty()),
            });
            let reason = "it has ended or left the configuration while the service did not run";
            let record = self.hub.record(
                "detached",
                subject.as_ref(),
                json!({"reason": reason, "final": true}),
                reason,
            );
            self.hub.emit(record, Change::CloseAll(machine));
        }
        if let Some(state) = &self.hub.config().state {
            keeper::discard_others(
                state,
                &HashSet::from_iter(self.hub.guests().iter().map(|guest| guest.key.clone())),
            );
        }
    }
}
