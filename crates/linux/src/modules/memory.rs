//! The parts of a module's memory, and what tells one module from another.

use std::ops::Range;

use exoscope_memory::{ReadError, VirtAddr};
use exoscope_types::Integer;

use super::{MAX_REGIONS, Module, Modules};
use crate::kernel::Layout;
use crate::{Kernel, Missing, Unreadable};

/// The largest modules, of graphics drivers, have some 60 MiB.
const MAX_REGION: u64 = 256 << 20;
/// No real module takes symbols from more than a few dozen.
const MAX_USED: usize = 256;
/// The head of an ELF note of type `NT_GNU_BUILD_ID` that holds 20 bytes.
pub(crate) const BUILD_ID_NOTE: &[u8] = b"\x04\0\0\0\x14\0\0\0\x03\0\0\0GNU\0";
pub(crate) const BUILD_ID_LEN: usize = 20;

/// What a part of a module holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RegionKind {
    /// Code.
    Text,
    /// Data that does not change once the module is live.
    ReadOnly,
    /// Other data.
    Data,
    /// Code and data that are freed once it has started.
    Init,
}

/// A module's memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModuleMemory {
    /// Its parts that are not empty.
    pub regions: Vec<(RegionKind, Range<VirtAddr>)>,
}

impl ModuleMemory {
    /// Its parts of one kind.
    pub fn of_kind(&self, kind: RegionKind) -> impl Iterator<Item = Range<VirtAddr>> {
        self.regions.iter().filter(move |region| region.0 == kind).map(|region| region.1.clone())
    }
}

struct Part {
    kind: RegionKind,
    base: Integer,
    /// Where it starts and ends, from that base.
    start: Option<Integer>,
    end: Integer,
}

pub(super) struct MemoryLayout {
    parts: Vec<Part>,
    /// The members in which a module points at itself.
    pub self_pointers: Vec<Integer>,
}

impl Layout for MemoryLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        use RegionKind::{Data, Init, ReadOnly, Text};
        let in_sysfs = kernel.integer("module.mkobj.mod")?;
        // Linux 6.4 split a module's memory into an array of regions.
        let Ok(regions) = kernel.member("module.mem") else {
            let core = |name: &str| kernel.integer(&format!("module.core_layout.{name}"));
            // Before Linux 4.5 the parts had no type of their own.
            let either = |old: &str, new: &str| {
                kernel.integer(&format!("module.{old}")).or_else(|_| core(new))
            };
            let (base, text) =
                (either("module_core", "base")?, either("core_text_size", "text_size")?);
            let read_only =
                core("ro_after_init_size").or_else(|_| either("core_ro_size", "ro_size"))?;
            let init = Part {
                kind: Init,
                base: kernel.integer_among(&["module.module_init", "module.init_layout.base"])?,
                start: None,
                end: kernel.integer_among(&["module.init_size", "module.init_layout.size"])?,
            };
            let parts = vec![
                Part { kind: Text, base, start: None, end: text },
                Part { kind: ReadOnly, base, start: Some(text), end: read_only },
                Part {
                    kind: Data,
                    base,
                    start: Some(read_only),
                    end: either("core_size", "size")?,
                },
                init,
            ];
            return Ok(Self {
                parts,
                self_pointers: [in_sysfs].into_iter().chain(core("mtn.mod")).collect(),
            });
        };
        let regions = regions.array()?;
        let index = |name| kernel.types().enumerator("mod_mem_type", name).map_err(Missing::from);
        let kinds = [
            (index("MOD_TEXT")?, Text),
            (index("MOD_DATA")?, Data),
            (index("MOD_RODATA")?, ReadOnly),
            (index("MOD_RO_AFTER_INIT")?, ReadOnly),
        ];
        let part = |index| -> Result<Part, Missing> {
            let region = regions.element(index)?;
            Ok(Part {
                kind: kinds.iter().find(|kind| kind.0 == index).map_or(Init, |kind| kind.1),
                base: region.require("base")?.integer()?,
                start: None,
                end: region.require("size")?.integer()?,
            })
        };
        Ok(Self {
            parts: (0..regions.len.min(MAX_REGIONS)).map(part).collect::<Result<_, _>>()?,
            self_pointers: vec![in_sysfs, regions.element(0)?.require("mtn.mod")?.integer()?],
        })
    }
}

struct IdentityLayout {
    directory: Integer,
    directory_id: Integer,
    is_live_patch: Option<Integer>,
    uses: u64,
    use_link: u64,
    used: Integer,
}

impl Layout for IdentityLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        Ok(Self {
            directory: kernel.integer("module.mkobj.kobj.sd")?,
            directory_id: kernel.integer_among(&[
                "sysfs_dirent.s_ino",
                "kernfs_node.ino",
                "kernfs_node.id",
            ])?,
            is_live_patch: kernel.integer("module.klp").ok(),
            uses: kernel.offset("module.target_list")?,
            use_link: kernel.offset("module_use.target_list")?,
            used: kernel.integer("module_use.target")?,
        })
    }
}

impl Modules<'_, '_> {
    /// Where a module's parts lie.
    pub fn memory(&self, module: &Module) -> Result<ModuleMemory, Unreadable> {
        let (look, address) = (self.look, VirtAddr(module.address));
        let mut regions = Vec::new();
        for part in &look.kernel.layout::<MemoryLayout>()?.parts {
            let base = look.pointer(address, part.base)?;
            let start = part.start.map_or(Ok(0), |start| look.integer(address, start))?;
            let end = look.integer(address, part.end)?.min(MAX_REGION);
            if !base.is_null() && start < end && base < base + end {
                regions.push((part.kind, base + start..base + end));
            }
        }
        Ok(ModuleMemory { regions })
    }

    /// A number that differs each time that a module is loaded, even at the same address.
    pub fn load_number(&self, module: &Module) -> Result<u64, Unreadable> {
        let layout = self.look.kernel.layout::<IdentityLayout>()?;
        let directory = self.look.pointer(VirtAddr(module.address), layout.directory)?;
        Ok(if directory.is_null() {
            0
        } else {
            self.look.integer(directory, layout.directory_id)?
        })
    }

    /// Whether it is a live patch, into whose code the kernel links each module that it patches.
    pub fn is_live_patch(&self, module: &Module) -> bool {
        let flag =
            self.look.kernel.layout::<IdentityLayout>().ok().and_then(|all| all.is_live_patch);
        flag.is_some_and(|flag| self.look.integer(VirtAddr(module.address), flag) == Ok(1))
    }

    /// The address of each module from which this one takes symbols.
    pub fn used_by(&self, module: &Module) -> Vec<u64> {
        let Ok(layout) = self.look.kernel.layout::<IdentityLayout>() else { return Vec::new() };
        let (head, mut used) = (VirtAddr(module.address) + layout.uses, Vec::new());
        let _ = self.look.each_listed(head, layout.use_link, MAX_USED, |link| {
            used.push(self.look.integer(link, layout.used)?);
            Ok(())
        });
        used
    }

    /// The id that the linker gave its file, in hexadecimal.
    pub fn build_id(&self, memory: &ModuleMemory) -> Option<String> {
        memory.of_kind(RegionKind::ReadOnly).find_map(|region| {
            let bytes = self.bytes(region).ok()?;
            let start = memchr::memmem::find(&bytes, BUILD_ID_NOTE)? + BUILD_ID_NOTE.len();
            bytes.get(start..start + BUILD_ID_LEN).map(hex::encode)
        })
    }

    fn bytes(&self, region: Range<VirtAddr>) -> Result<Vec<u8>, ReadError> {
        let mut bytes = vec![0; (region.end - region.start) as usize];
        self.look.space.read(region.start, &mut bytes).map(|()| bytes)
    }
}
