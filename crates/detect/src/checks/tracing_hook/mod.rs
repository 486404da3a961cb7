//! A tracing hook whose owner is hidden or unknown, or that redirects a sensitive function.
//!
//! Every other hook is something that an administrator may have set, and is only an event.

mod namer;
mod sensitive;
mod writers;

use std::collections::BTreeSet;

use exoscope_linux::{Look, Unreadable};

use self::namer::{Namer, Standing, Traced};
use super::{Check, Observation, Pace, gaps, left_out};
use crate::{CheckName, Event, Finding, Hook, Severity};

#[derive(Default)]
pub(super) struct TracingHooks {
    namer: Namer,
    /// The hooks that have been reported or were there at the start, in a watch.
    known: Option<BTreeSet<Hook>>,
    /// Those of the last look. A torn read does not show twice.
    last: BTreeSet<Hook>,
    events: Vec<Event>,
}

/// Every hook, in order, with what could not be read.
pub fn hooks(look: &Look<'_>) -> (Vec<Hook>, Vec<String>, Vec<String>) {
    let mut check = TracingHooks::default();
    let observation = check.observe(look);
    (check.last.into_iter().collect(), observation.gaps, observation.limits)
}

impl Check for TracingHooks {
    fn take_baseline(&mut self, look: &Look<'_>) {
        self.observe(look);
        self.known = Some(self.last.clone());
    }

    fn run(&mut self, look: &Look<'_>) -> Result<Observation, Unreadable> {
        look.kernel.ensure_described()?;
        look.kernel.image()?;
        Ok(self.observe(look))
    }

    fn pace(&self) -> Pace {
        if self.known.as_ref().is_some_and(|known| *known != self.last) {
            Pace::EverySweep
        } else {
            Pace::Periodic
        }
    }

    fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }
}

impl TracingHooks {
    fn observe(&mut self, look: &Look<'_>) -> Observation {
        let mut attachments = look.attachments();
        let (traced, unknown_owners) = self.namer.trace(look, &attachments.all);
        let writers = &mut self.namer.writers;
        let gaps = [gaps(&attachments.damage), unknown_owners, Vec::from_iter(writers.gap.take())]
            .concat();
        attachments
            .missing
            .extend(writers.missing.take().map(|missing| ("what BPF programs write", missing)));
        let suspects = traced.iter().filter_map(|traced| suspect(look, traced)).collect();
        let mut now: BTreeSet<Hook> = traced.into_iter().map(|traced| traced.hook).collect();
        if let Some(known) = &mut self.known {
            if !gaps.is_empty() {
                // What was not read may still be there.
                now.extend(known.iter().cloned());
            }
            let gone: Vec<Hook> = known
                .iter()
                .filter(|hook| !now.contains(hook) && !self.last.contains(hook))
                .cloned()
                .collect();
            for hook in gone {
                known.remove(&hook);
                self.events.push(Event::HookDetach(hook));
            }
            let new = now.intersection(&self.last).filter(|&hook| known.insert(hook.clone()));
            self.events.extend(new.cloned().map(Event::HookAttach));
        }
        self.last = now;
        Observation { suspects, gaps, limits: left_out(&attachments.missing), is_delayed: false }
    }
}

fn suspect(look: &Look<'_>, traced: &Traced) -> Option<Finding> {
    let Traced { hook, standing, address, sensitive_site } = traced;
    let Hook { mechanism, owner, handler, identity, .. } = hook;
    let site = sensitive_site.as_ref().unwrap_or(&hook.site);
    let (summary, why) = match standing {
        Standing::Hidden => (
            format!("{site} is hooked by {owner}, which is hidden"),
            "its owner is missing from the kernel's own lists",
        ),
        Standing::Unknown => (
            format!("{site} is hooked by code that belongs to nobody"),
            "that is no code of the kernel, a module or BPF",
        ),
        Standing::Listed if sensitive_site.is_some() => (
            format!("{site} is redirected by {owner}"),
            "it can change what that lists or authorises",
        ),
        Standing::Listed => return None,
    };
    let evidence = format!("a hook through {mechanism} runs {handler} at {address}; {why}");
    let finding = Finding::new(
        look.kernel,
        CheckName::TracingHook,
        format!("{mechanism} {site} {address}"),
        summary,
        evidence,
    )
    .text("mechanism", mechanism.to_string().as_str())
    .text("site", site.clone())
    .text("owner", owner.clone())
    .text("handler", handler.clone())
    .address("target", *address);
    Some(if *standing == Standing::Listed {
        finding.severity(Severity::High).identity(identity)
    } else {
        finding
    })
}
