//! `struct tracepoint`, and the trace events that are built on it.

use exoscope_memory::{ReadError, VirtAddr};
use exoscope_types::Integer;

use super::{Fault, Gatherer, HookSite, MAX_HOOKS, Mechanism};
use crate::kernel::Layout;
use crate::{Damage, Kernel, Missing};

/// A kernel with all its modules has some 10,000.
const MAX_TRACEPOINTS: u64 = 1 << 17;
const MAX_NAME: usize = 128;

struct TracepointLayout {
    table: VirtAddr,
    count: u64,
    /// Before Linux 4.19 the table holds pointers, and not offsets.
    has_pointers: bool,
    in_module: Option<(Integer, Integer)>,
    name: Integer,
    probes: Integer,
    function: Integer,
    probe_size: u64,
}

impl Layout for TracepointLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        kernel
            .symbols
            .address("tracepoint_probe_register")
            .ok_or(Missing::Mechanism("tracepoints"))?;
        let table = kernel.symbols.require("__start___tracepoints_ptrs")?;
        let in_module = |member| kernel.integer(&format!("module.{member}")).ok();
        let has_pointers =
            kernel.member("module.tracepoints_ptrs").is_ok_and(|table| table.points_at_pointer());
        Ok(Self {
            table,
            has_pointers,
            count: (kernel.symbols.require("__stop___tracepoints_ptrs")? - table)
                / if has_pointers { kernel.word() } else { 4 },
            in_module: in_module("tracepoints_ptrs").zip(in_module("num_tracepoints")),
            name: kernel.integer("tracepoint.name")?,
            probes: kernel.integer("tracepoint.funcs")?,
            function: kernel.integer("tracepoint_func.func")?,
            probe_size: kernel.structure("tracepoint_func")?.size(),
        })
    }
}

struct EventLayout {
    head: VirtAddr,
    link: u64,
    name: Integer,
    programs: Integer,
}

impl Layout for EventLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        Ok(Self {
            head: kernel.symbols.require("ftrace_events")?,
            link: kernel.offset("trace_event_call.list")?,
            name: kernel.integer("trace_event_call.name")?,
            programs: kernel.integer("trace_event_call.prog_array")?,
        })
    }
}

impl Gatherer<'_, '_> {
    pub(super) fn tracepoints(&mut self) -> Result<(), Fault> {
        let (look, layout) = (self.look, self.look.kernel.layout::<TracepointLayout>()?);
        let mut tables = vec![(layout.table, layout.count)];
        if let (Some((table, count)), Ok(modules)) = (layout.in_module, look.modules()) {
            let live = modules
                .list()
                .items
                .into_iter()
                .filter(|module| module.state == crate::ModuleState::Live);
            for module in live.map(|module| VirtAddr(module.address)) {
                tables.push((look.pointer(module, table)?, look.integer(module, count)?));
            }
        }
        let mut left = MAX_TRACEPOINTS;
        for (table, count) in tables {
            left = left.checked_sub(count).ok_or(Damage::TooLong(MAX_TRACEPOINTS as usize))?;
            if layout.has_pointers {
                look.pointers(table, count)?
                    .into_iter()
                    .try_for_each(|tracepoint| self.tracepoint(layout, tracepoint))?;
                continue;
            }
            let mut offsets = vec![[0; 4]; count as usize];
            look.space.read(table, offsets.as_flattened_mut())?;
            for (index, offset) in (0..).zip(offsets) {
                self.tracepoint(
                    layout,
                    table + 4 * index + i64::from(i32::from_le_bytes(offset)) as u64,
                )?;
            }
        }
        Ok(())
    }

    fn tracepoint(
        &mut self,
        layout: &TracepointLayout,
        tracepoint: VirtAddr,
    ) -> Result<(), Damage> {
        let (look, probes) = (self.look, self.look.pointer(tracepoint, layout.probes)?);
        if probes.is_null() {
            return Ok(());
        }
        let site = self.name_at(look.pointer(tracepoint, layout.name)?)?;
        for index in 0..MAX_HOOKS as u64 {
            let function = look.pointer(probes + index * layout.probe_size, layout.function)?;
            if function.is_null() {
                break;
            }
            self.add_observer(Mechanism::Tracepoint, site.clone(), function)?;
        }
        Ok(())
    }

    /// The BPF programs that are attached through perf, as those of system calls are.
    pub(super) fn trace_events(&mut self) -> Result<(), Fault> {
        if !self.programs.has_event_programs {
            return Ok(());
        }
        let (look, layout) = (self.look, self.look.kernel.layout::<EventLayout>()?);
        let mut events = Vec::new();
        let outcome = look.each_listed(layout.head, layout.link, MAX_HOOKS, |event| {
            let programs = look.pointer(event, layout.programs)?;
            events.extend((!programs.is_null()).then_some((event, programs)));
            Ok(())
        });
        for (event, programs) in events {
            // It holds a name, or a tracepoint, which starts with a pointer to one.
            let name = look.pointer(event, layout.name)?;
            let behind = look.follow(name).ok().filter(|&pointer| {
                look.kernel.is_high(pointer) && look.space.translate(pointer).is_ok()
            });
            let site = self.name_at(behind.unwrap_or(name))?;
            for program in self.program_array(programs)? {
                if self.programs.is_for_events(program) {
                    self.add_program(site.clone(), program)?;
                }
            }
        }
        Ok(outcome?)
    }

    pub(super) fn name_at(&self, name: VirtAddr) -> Result<HookSite, ReadError> {
        self.look.text(name, MAX_NAME).map(HookSite::Named)
    }
}
