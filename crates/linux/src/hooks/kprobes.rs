//! The handlers of kprobes and kretprobes.

use exoscope_memory::VirtAddr;
use exoscope_types::Integer;

use super::{Fault, Gatherer, HookSite, MAX_HOOKS, Mechanism};
use crate::kernel::Layout;
use crate::{Kernel, Missing};

/// `KPROBE_FLAG_GONE | KPROBE_FLAG_DISABLED`.
const INACTIVE: u64 = 3;

struct HandlerLayout {
    members: u64,
    flags: Integer,
    handlers: [Integer; 2],
    /// The handler that every kretprobe has, and that probe's own handlers.
    on_return: Option<(VirtAddr, [Integer; 2])>,
    /// The handlers of probes that are trace events.
    dispatchers: Vec<VirtAddr>,
    /// From such a probe to its event, and from that to its BPF programs.
    programs: Option<(u64, u64)>,
}

impl Layout for HandlerLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let symbol = |name| kernel.symbols.address(name);
        let (integer, offset) = (|path| kernel.integer(path).ok(), |path| kernel.offset(path).ok());
        let on_return = || {
            let handlers = [integer("kretprobe.handler")?, integer("kretprobe.entry_handler")?];
            Some((symbol("pre_handler_kretprobe")?, handlers))
        };
        let programs = || {
            let event =
                offset("trace_kprobe.tp.event")?.wrapping_sub(offset("trace_kprobe.rp.kp")?);
            Some((event, offset("trace_probe_event.call.prog_array")?))
        };
        Ok(Self {
            members: kernel.offset("kprobe.list")?,
            flags: kernel.integer("kprobe.flags")?,
            handlers: [
                kernel.integer("kprobe.pre_handler")?,
                kernel.integer("kprobe.post_handler")?,
            ],
            on_return: on_return(),
            dispatchers: ["kprobe_dispatcher", "kretprobe_dispatcher"]
                .into_iter()
                .filter_map(symbol)
                .collect(),
            programs: programs(),
        })
    }
}

impl Gatherer<'_, '_> {
    pub(super) fn kprobes(&mut self) -> Result<(), Fault> {
        let (look, places) = (self.look, self.look.kprobes()?);
        let layout = look.kernel.layout::<HandlerLayout>()?;
        let mut probes = Vec::new();
        for place in &places.items {
            if place.is_aggregate {
                let left = MAX_HOOKS.saturating_sub(probes.len());
                look.each_listed(place.address + layout.members, layout.members, left, |probe| {
                    probes.push((place.site, probe));
                    Ok(())
                })?;
            } else {
                probes.push((place.site, place.address));
            }
        }
        probes.into_iter().try_for_each(|(site, probe)| self.kprobe(layout, site, probe))?;
        Ok(places.damage.map_or(Ok(()), Err)?)
    }

    fn kprobe(
        &mut self,
        layout: &HandlerLayout,
        site: VirtAddr,
        probe: VirtAddr,
    ) -> Result<(), Fault> {
        let look = self.look;
        if look.integer(probe, layout.flags)? & INACTIVE != 0 {
            return Ok(());
        }
        let first = look.pointer(probe, layout.handlers[0])?;
        let on_return = layout.on_return.filter(|&(common, _)| common == first);
        for member in on_return.map_or(layout.handlers, |(_, handlers)| handlers) {
            let handler = look.pointer(probe, member)?;
            if let Some((event, programs)) =
                layout.programs.filter(|_| layout.dispatchers.contains(&handler))
            {
                let programs =
                    self.program_array(look.follow(look.follow(probe + event)? + programs)?)?;
                if !programs.is_empty() {
                    return programs
                        .into_iter()
                        .try_for_each(|program| self.add_program(HookSite::Code(site), program));
                }
            }
            self.add_observer(Mechanism::Kprobe, HookSite::Code(site), handler)?;
        }
        Ok(())
    }
}
