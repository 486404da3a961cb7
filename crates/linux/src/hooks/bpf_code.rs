//! What a BPF program can do, by its instructions and its maps.

use exoscope_memory::VirtAddr;
use exoscope_types::Integer;

use crate::kernel::Layout;
use crate::{Kernel, Look, Missing, Unreadable};

/// The verifier's own limits.
const MAX_INSTRUCTIONS: u64 = 1 << 20;
const MAX_MAPS: u64 = 64;
/// Real tables of tail calls have a few thousand entries at most.
const MAX_TAIL_CALLS: u64 = 1 << 20;
/// `BPF_JMP | BPF_CALL`, with no register: a call of a helper.
const CALL_HELPER: [u8; 4] = [0x85, 0, 0, 0];

struct CodeLayout {
    len: Integer,
    instructions: u64,
    /// What a call of `bpf_probe_write_user` holds once the verifier has linked it.
    write_user: Option<u32>,
}

struct TableLayout {
    details: Integer,
    id: Integer,
    maps: Integer,
    map_count: Integer,
    map_kind: Integer,
    of_programs: u64,
    entry_count: Integer,
    entries: u64,
}

impl Layout for CodeLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let symbol = |name| kernel.symbols.address(name);
        let helper = symbol("bpf_probe_write_user").zip(symbol("__bpf_call_base"));
        Ok(Self {
            len: kernel.integer("bpf_prog.len")?,
            instructions: kernel.offset("bpf_prog.insnsi")?,
            write_user: helper.map(|(helper, base)| (helper - base) as u32),
        })
    }
}

impl Layout for TableLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        Ok(Self {
            details: kernel.integer("bpf_prog.aux")?,
            id: kernel.integer("bpf_prog_aux.id")?,
            maps: kernel.integer("bpf_prog_aux.used_maps")?,
            map_count: kernel.integer("bpf_prog_aux.used_map_cnt")?,
            map_kind: kernel.integer("bpf_array.map.map_type")?,
            of_programs: kernel.types().enumerator("bpf_map_type", "BPF_MAP_TYPE_PROG_ARRAY")?,
            entry_count: kernel.integer("bpf_array.map.max_entries")?,
            entries: kernel.offset("bpf_array.ptrs")?,
        })
    }
}

impl Look<'_> {
    /// Whether the program at this address can write to the memory of the process that it runs in.
    pub fn writes_user_memory(&self, program: VirtAddr) -> Result<bool, Unreadable> {
        let layout = self.kernel.layout::<CodeLayout>()?;
        let Some(helper) = layout.write_user else { return Ok(false) };
        let len = self.integer(program, layout.len)?.min(MAX_INSTRUCTIONS);
        let mut code = vec![[[0; 4]; 2]; len as usize];
        self.space
            .read(program + layout.instructions, code.as_flattened_mut().as_flattened_mut())?;
        Ok(code.contains(&[CALL_HELPER, helper.to_le_bytes()]))
    }

    /// The tables of programs to which this one can hand over by a tail call.
    pub fn tail_tables(&self, program: VirtAddr) -> Result<Vec<VirtAddr>, Unreadable> {
        let layout = self.kernel.layout::<TableLayout>()?;
        let (details, mut tables) = (self.pointer(program, layout.details)?, Vec::new());
        let count = self.integer(details, layout.map_count)?.min(MAX_MAPS);
        for map in self.filled(self.pointer(details, layout.maps)?, count)? {
            if self.integer(map, layout.map_kind)? == layout.of_programs {
                tables.push(map);
            }
        }
        Ok(tables)
    }

    /// The address and id of each program in such a table.
    pub fn tail_callees(&self, table: VirtAddr) -> Result<Vec<(VirtAddr, u32)>, Unreadable> {
        let layout = self.kernel.layout::<TableLayout>()?;
        let count = self.integer(table, layout.entry_count)?.min(MAX_TAIL_CALLS);
        let mut callees = self.filled(table + layout.entries, count)?;
        callees.sort_unstable();
        callees.dedup();
        let id = |callee| self.integer(self.pointer(callee, layout.details)?, layout.id);
        callees.into_iter().map(|callee| Ok((callee, id(callee)? as u32))).collect()
    }

    /// Those of an array that are not null.
    fn filled(&self, array: VirtAddr, count: u64) -> Result<Vec<VirtAddr>, Unreadable> {
        Ok(self.pointers(array, count)?.into_iter().filter(|pointer| !pointer.is_null()).collect())
    }
}
