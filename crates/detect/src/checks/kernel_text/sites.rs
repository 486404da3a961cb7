//! What each mechanism can write at its sites, and with which target.

use std::cell::OnceCell;

use exoscope_linux::{FtraceState, Look, Owner, RegionKind, Site, SiteKind};
use exoscope_memory::VirtAddr;

use super::forms::{Form, form};
use super::{Flaw, arm64};
use crate::checks::patrol::Verdict;
use crate::checks::places::Places;

#[derive(Default)]
pub(super) struct SiteJudge {
    /// With whether the kernel was patching while it was read.
    ftrace: OnceCell<(FtraceState, bool)>,
    fentry: OnceCell<Option<VirtAddr>>,
}

/// How well a form fits a site.
#[derive(PartialEq, Eq)]
enum Fit {
    Exact,
    /// The mechanism can write it, but its record says otherwise now.
    Stale,
    None,
}

impl Fit {
    fn new(is_possible: bool, is_current: bool) -> Self {
        match (is_possible, is_current) {
            (true, true) => Self::Exact,
            (true, false) => Self::Stale,
            _ => Self::None,
        }
    }
}

impl SiteJudge {
    pub fn flaw(
        &self,
        places: &Places<'_, '_>,
        site: &Site,
        code: &[u8],
        is_patching: bool,
        verdict: &mut Verdict,
    ) -> Option<Flaw> {
        let (look, form) =
            (places.look, form(places.look.kernel, site.address, code).map(|(form, _)| form));
        let fit = match (site.kind, form) {
            (_, None) => Fit::None,
            (_, Some(Form::Trap)) => Fit::Stale,
            (SiteKind::Ftrace, Some(form)) => {
                verdict.rests_on_records |= form != Form::Nop;
                self.at_entry(places, site.address, arm64::past_veneer(look, form))
            }
            (SiteKind::FtraceDispatch, Some(form)) => self.in_dispatch(look, form),
            (SiteKind::JumpLabel { target, key, is_inverted }, Some(form)) => {
                let should_jump = look.is_key_on(key).map(|is_on| is_on != is_inverted);
                Fit::new(
                    form == Form::Nop || form == Form::Jump(target),
                    should_jump.map_or_else(
                        |error| look.is_cut_off(error),
                        |it| it == (form != Form::Nop),
                    ),
                )
            }
            (SiteKind::StaticCall(key), Some(form)) => static_call(places, key, form),
        };
        if fit == Fit::Exact {
            return None;
        }
        if fit == Fit::Stale
            && (is_patching || self.ftrace.get().is_some_and(|state| state.1) || look.is_patching())
        {
            verdict.is_provisional = true;
            return None;
        }
        let (reason, what) = match site.kind {
            SiteKind::Ftrace | SiteKind::FtraceDispatch => ("ftrace", "ftrace site"),
            SiteKind::JumpLabel { .. } => ("jump-label", "jump label"),
            SiteKind::StaticCall(_) => ("static-call", "static call"),
        };
        let target = if let Some(Form::Call(target) | Form::Jump(target)) = form {
            Some(target)
        } else {
            None
        };
        let leads = target
            .map(|target| format!(", which leads to {}", places.name(target)))
            .unwrap_or_default();
        Some(Flaw { at: site.address, reason, words: format!("is a forged {what}{leads}"), target })
    }

    /// Whether this is a user of ftrace, or what stands for all of them or none.
    pub fn is_user(&self, look: &Look<'_>, ops: VirtAddr) -> bool {
        ["ftrace_nop_ops", "ftrace_list_ops"]
            .iter()
            .any(|name| look.kernel.symbols.is_at(name, ops))
            || self.ftrace(look).ops.iter().any(|user| user.address == ops)
    }

    /// Whether the kernel's file has this site too. Only the list of ftrace's is the guest's word.
    pub fn is_shipped(&self, look: &Look<'_>, site: &Site, shipped: &[u8]) -> bool {
        let fentry = self.fentry.get_or_init(|| look.kernel.symbols.address("__fentry__"));
        site.kind != SiteKind::Ftrace
            || form(look.kernel, site.address, shipped)
                .is_some_and(|(form, _)| form == Form::Nop || Some(form) == fentry.map(Form::Call))
    }

    fn ftrace(&self, look: &Look<'_>) -> &FtraceState {
        let read = || {
            let was_patching = look.is_patching();
            (look.ftrace_state(), was_patching || look.is_patching())
        };
        &self.ftrace.get_or_init(read).0
    }

    fn at_entry(&self, places: &Places<'_, '_>, site: VirtAddr, form: Form) -> Fit {
        let (symbols, state) = (&places.look.kernel.symbols, self.ftrace(places.look));
        let is_enabled = state.enabled.binary_search(&site).is_ok();
        match form {
            Form::Nop => Fit::new(true, !is_enabled),
            Form::Call(target) | Form::Jump(target) if state.direct.get(&site) == Some(&target) => {
                Fit::new(true, is_enabled)
            }
            Form::Call(target)
                if state.ops.iter().any(|ops| ops.trampoline.0 == target)
                    || ["ftrace_caller", "ftrace_regs_caller"]
                        .iter()
                        .any(|name| symbols.is_at(name, target)) =>
            {
                Fit::new(true, is_enabled)
            }
            // A user is taken off the list before its sites are put back.
            Form::Call(target) | Form::Jump(target) => {
                let is_made = matches!(places.owner(target), Some(Owner::Ftrace | Owner::Bpf(_)));
                // In Linux 5.10 the graph tracer's trampoline is built in.
                Fit::new(is_made || symbols.is_at("ftrace_graph_caller", target), false)
            }
            _ => Fit::None,
        }
    }

    fn in_dispatch(&self, look: &Look<'_>, form: Form) -> Fit {
        let (Form::Call(target) | Form::Jump(target)) = form else {
            return Fit::new(form == Form::Nop, true);
        };
        let target = look.entered_at(target);
        let is_own = look
            .kernel
            .symbols
            .at(target)
            .any(|symbol| symbol.name.to_string_lossy().contains("ftrace_"));
        Fit::new(true, is_own || self.ftrace(look).ops.iter().any(|ops| ops.handler == target))
    }
}

fn static_call(places: &Places<'_, '_>, key: Option<VirtAddr>, form: Form) -> Fit {
    let (look, symbols) = (places.look, &places.look.kernel.symbols);
    // A trampoline whose key has no symbol, or was cut off, may lead to any function.
    let function = key.and_then(|key| match look.follow(key) {
        Err(error) if look.is_cut_off(error) => None,
        function => Some(function.unwrap_or(VirtAddr(1))),
    });
    let is_unset = function.is_none_or(VirtAddr::is_null);
    match form {
        Form::Nop | Form::Return => Fit::new(true, is_unset),
        Form::Inlined(names) => Fit::new(
            true,
            function.is_none_or(|function| names.iter().any(|name| symbols.is_at(name, function))),
        ),
        Form::Call(target) | Form::Jump(target) => {
            let is_code = matches!(
                places.owner(target),
                Some(
                    Owner::Kernel(RegionKind::Text)
                        | Owner::Module(_, RegionKind::Text)
                        | Owner::Bpf(_)
                )
            );
            let only_returns = || {
                symbols.at(target).any(|symbol| {
                    symbol.name == "__static_call_return"
                        || symbol.name.as_bytes().ends_with(b"_return_thunk")
                })
            };
            let is_current = function
                .is_none_or(|function| function == target || function == look.entered_at(target))
                || is_unset && only_returns();
            // A key that is no longer used may be left with a function that was freed.
            Fit::new(is_code || is_current && look.space.translate(target).is_err(), is_current)
        }
        Form::Trap => Fit::Stale,
    }
}
