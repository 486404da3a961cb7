//! `struct bpf_prog`, and the links that attach one.

use exoscope_memory::VirtAddr;
use exoscope_types::{Flag, Integer};
use foldhash::HashMap;

use super::{Fault, Gatherer, Handler, HookSite, MAX_HOOKS, Mechanism};
use crate::kernel::Layout;
use crate::{GuestText, Kernel, Missing};

/// `BPF_OBJ_NAME_LEN`.
const MAX_NAME: usize = 16;
/// `BPF_TRACE_MAX_PROGS`.
const MAX_IN_ARRAY: u64 = 64;

/// A BPF program.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BpfProgram {
    /// Its `struct bpf_prog`.
    pub address: VirtAddr,
    /// The id that `bpftool` shows.
    pub id: u32,
    /// Its name, which may be empty.
    pub name: GuestText,
    /// The kernel's digest of its instructions.
    pub tag: [u8; 8],
    /// The user who loaded it.
    pub uid: Option<u32>,
    /// Whether the table from which `bpftool` lists programs lacks it.
    pub is_hidden: bool,
}

/// The programs in the kernel's table, each with its type and whether a hook of it is known.
#[derive(Default)]
pub(super) struct Programs {
    listed: HashMap<VirtAddr, (u64, bool)>,
    is_whole: bool,
    event_type: u64,
    pub has_event_programs: bool,
}

impl Programs {
    /// Whether it is no program of a kprobe's, which that kprobe's own record shows.
    pub fn is_for_events(&self, program: VirtAddr) -> bool {
        self.listed.get(&program).is_none_or(|&(kind, _)| kind == self.event_type)
    }
}

struct ProgramLayout {
    table: VirtAddr,
    kind: Integer,
    attach_type: Integer,
    overrides: Flag,
    tag: u64,
    details: Integer,
    id: Integer,
    name: u64,
    user: Integer,
    uid: Integer,
    attached_to: Integer,
    first_in_array: Integer,
    array_stride: u64,
    event_type: u64,
    modifies_return: u64,
}

impl Layout for ProgramLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let (table, types) = (kernel.symbols.require("prog_idr")?, kernel.types());
        let items = kernel.member("bpf_prog_array.items")?.array()?;
        Ok(Self {
            table,
            kind: kernel.integer("bpf_prog.type")?,
            attach_type: kernel.integer("bpf_prog.expected_attach_type")?,
            overrides: kernel.member("bpf_prog.kprobe_override")?.flag()?,
            tag: kernel.offset("bpf_prog.tag")?,
            details: kernel.integer("bpf_prog.aux")?,
            id: kernel.integer("bpf_prog_aux.id")?,
            name: kernel.offset("bpf_prog_aux.name")?,
            user: kernel.integer("bpf_prog_aux.user")?,
            uid: kernel.integer("user_struct.uid")?,
            attached_to: kernel.integer("bpf_prog_aux.attach_func_name")?,
            first_in_array: items.element(0)?.require("prog")?.integer()?,
            array_stride: items.stride,
            event_type: types.enumerator("bpf_prog_type", "BPF_PROG_TYPE_TRACEPOINT")?,
            modifies_return: types.enumerator("bpf_attach_type", "BPF_MODIFY_RETURN")?,
        })
    }
}

struct LinkLayout {
    table: VirtAddr,
    kind: Integer,
    program: Integer,
    to_function: u64,
    to_tracepoint: u64,
    /// The pointers from a link to the name of its tracepoint.
    name: [Integer; 3],
}

impl Layout for LinkLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let (table, types) = (kernel.symbols.require("link_idr")?, kernel.types());
        Ok(Self {
            table,
            kind: kernel.integer("bpf_link.type")?,
            program: kernel.integer("bpf_link.prog")?,
            to_function: types.enumerator("bpf_link_type", "BPF_LINK_TYPE_TRACING")?,
            to_tracepoint: types.enumerator("bpf_link_type", "BPF_LINK_TYPE_RAW_TRACEPOINT")?,
            name: [
                kernel.integer("bpf_raw_tp_link.btp")?,
                kernel.integer("bpf_raw_event_map.tp")?,
                kernel.integer("tracepoint.name")?,
            ],
        })
    }
}

impl Gatherer<'_, '_> {
    pub(super) fn list_programs(&mut self) -> Result<(), Fault> {
        let (look, layout) = (self.look, self.look.kernel.layout::<ProgramLayout>()?);
        let programs = &mut self.programs;
        programs.event_type = layout.event_type;
        look.each_numbered(layout.table, MAX_HOOKS, |program| {
            let kind = look.integer(program, layout.kind)?;
            programs.has_event_programs |= kind == layout.event_type;
            programs.listed.insert(program, (kind, false));
            Ok(())
        })?;
        programs.is_whole = true;
        Ok(())
    }

    pub(super) fn links(&mut self) -> Result<(), Fault> {
        let (look, layout) = (self.look, self.look.kernel.layout::<LinkLayout>()?);
        let programs = look.kernel.layout::<ProgramLayout>()?;
        let mut hooks = Vec::new();
        let outcome = look.each_numbered(layout.table, MAX_HOOKS, |link| {
            let (kind, program) =
                (look.integer(link, layout.kind)?, look.pointer(link, layout.program)?);
            let name = if program.is_null() {
                return Ok(());
            } else if kind == layout.to_tracepoint {
                layout.name.iter().try_fold(link, |at, &member| look.pointer(at, member))?
            } else if kind == layout.to_function {
                look.pointer(look.pointer(program, programs.details)?, programs.attached_to)?
            } else {
                return Ok(());
            };
            hooks.extend((!name.is_null()).then_some((name, program)));
            Ok(())
        });
        for (name, program) in hooks {
            self.add_program(self.name_at(name)?, program)?;
        }
        Ok(outcome?)
    }

    /// Those that no tracing mechanism holds, such as filters of packets, are shown by their type.
    pub(super) fn other_programs(&mut self) -> Result<(), Fault> {
        let unplaced = self.programs.listed.iter().filter(|(_, (_, is_placed))| !is_placed);
        for (program, kind) in
            unplaced.map(|(&program, &(kind, _))| (program, kind)).collect::<Vec<_>>()
        {
            let name =
                self.look.kernel.types().enumerator_name("bpf_prog_type", kind).unwrap_or_default();
            let name = name.strip_prefix(b"BPF_PROG_TYPE_").unwrap_or(name).to_ascii_lowercase();
            self.add_program(HookSite::Named([b"type:", &name[..]].concat()[..].into()), program)?;
        }
        Ok(())
    }

    /// The programs of a `bpf_prog_array`, which may be null.
    pub(super) fn program_array(&self, array: VirtAddr) -> Result<Vec<VirtAddr>, Fault> {
        let (look, mut programs) = (self.look, Vec::new());
        for index in 0..if array.is_null() { 0 } else { MAX_IN_ARRAY } {
            let layout = look.kernel.layout::<ProgramLayout>()?;
            match look.pointer(array + index * layout.array_stride, layout.first_in_array)? {
                VirtAddr(0) => break,
                // What stands in for one that was detached has no details.
                program if look.pointer(program, layout.details)?.is_null() => {}
                program => programs.push(program),
            }
        }
        Ok(programs)
    }

    pub(super) fn add_program(&mut self, site: HookSite, address: VirtAddr) -> Result<(), Fault> {
        let (look, layout) = (self.look, self.look.kernel.layout::<ProgramLayout>()?);
        let is_listed =
            self.programs.listed.get_mut(&address).map(|entry| entry.1 = true).is_some();
        let details = look.pointer(address, layout.details)?;
        let uid =
            look.pointer(details, layout.user).and_then(|user| look.integer(user, layout.uid));
        let program = BpfProgram {
            address,
            id: look.integer(details, layout.id)? as u32,
            name: look.text(details + layout.name, MAX_NAME)?,
            tag: look.space.word::<u64>(address + layout.tag)?.to_le_bytes(),
            uid: uid.ok().map(|uid| uid as u32),
            is_hidden: self.programs.is_whole && !is_listed,
        };
        let redirects =
            look.space.word::<u8>(address + layout.overrides.offset)? & layout.overrides.mask != 0
                || look.integer(address, layout.attach_type)? == layout.modifies_return;
        Ok(self.add(Mechanism::Bpf, site, Handler::Program(program), redirects)?)
    }
}
