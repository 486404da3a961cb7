//! The users of ftrace, live patches among them.

use exoscope_memory::VirtAddr;
use exoscope_types::Integer;

use super::{Fault, Gatherer, Handler, HookSite, MAX_HOOKS, Mechanism};
use crate::kernel::Layout;
use crate::{FtraceOps, Kernel, Missing};

/// The handlers through which other mechanisms use ftrace. Their own records say for whom.
const GO_BETWEENS: [&str; 3] =
    ["kprobe_ftrace_handler", "call_direct_funcs", "fprobe_ftrace_entry"];

struct PatchLayout {
    ops: u64,
    stack: u64,
    link: u64,
    old: Integer,
    new: Integer,
    is_removal: Integer,
}

impl Layout for PatchLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        Ok(Self {
            ops: kernel.offset("klp_ops.fops")?,
            stack: kernel.offset("klp_ops.func_stack")?,
            link: kernel.offset("klp_func.stack_node")?,
            old: kernel.integer("klp_func.old_func")?,
            new: kernel.integer("klp_func.new_func")?,
            is_removal: kernel.integer("klp_func.nop")?,
        })
    }
}

impl Gatherer<'_, '_> {
    pub(super) fn ftrace(&mut self) -> Result<(), Fault> {
        let (look, symbols) = (self.look, &self.look.kernel.symbols);
        let users = look.ftrace_ops()?;
        for ops in &users.items {
            let is = |name| symbols.is_at(name, ops.handler);
            if is("klp_ftrace_handler") {
                self.live_patch(ops)?;
            } else if is("fprobe_handler") || is("fprobe_kprobe_handler") {
                let fprobe = ops.address - look.kernel.offset("fprobe.ops")?;
                self.fprobe(fprobe, &self.filter(ops)?)?;
            } else if !GO_BETWEENS.into_iter().any(is) {
                let sites: Vec<HookSite> =
                    self.filter(ops)?.into_iter().map(HookSite::Code).collect();
                let everywhere = sites.is_empty().then_some(HookSite::Everywhere);
                for site in sites.into_iter().chain(everywhere) {
                    self.add(Mechanism::Ftrace, site, Handler::Code(ops.handler), ops.redirects)?;
                }
            }
        }
        let direct = look.ftrace_direct()?;
        for (site, trampoline) in direct.items {
            self.add_observer(Mechanism::Ftrace, HookSite::Code(site), trampoline)?;
        }
        Ok(users.damage.or(direct.damage).map_or(Ok(()), Err)?)
    }

    fn filter(&self, ops: &FtraceOps) -> Result<Vec<VirtAddr>, Fault> {
        let sites = self.look.ftrace_filter(ops)?;
        Ok(sites.damage.map_or(Ok(sites.items), Err)?)
    }

    fn live_patch(&mut self, ops: &FtraceOps) -> Result<(), Fault> {
        let (look, layout) = (self.look, self.look.kernel.layout::<PatchLayout>()?);
        Ok(look.each_listed(
            ops.address - layout.ops + layout.stack,
            layout.link,
            MAX_HOOKS,
            |patch| {
                if look.integer(patch, layout.is_removal)? != 0 {
                    return Ok(());
                }
                let (old, new) =
                    (look.pointer(patch, layout.old)?, look.pointer(patch, layout.new)?);
                self.add(Mechanism::LivePatch, HookSite::Code(old), Handler::Code(new), true)
            },
        )?)
    }
}
