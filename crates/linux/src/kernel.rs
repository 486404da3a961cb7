//! What is known of one boot of one kernel, and cannot change while it runs.

use std::any::{Any, TypeId};
use std::cell::OnceCell;
use std::ops::Range;

use elsa::FrozenMap;
use exoscope_memory::{
    AddressSpace, Architecture, PageTables, PhysAddr, PhysicalMemory, Pool, ReadPlan, Source, View,
    VirtAddr,
};
use exoscope_types::{Integer, Member, Structure, Types};
use foldhash::fast::FixedState;

use crate::knowledge::{Knowledge, Origin, TypesFrom, Version};
use crate::locate::IMAGE;
use crate::{FoundBy, Look, LookError, Missing, Profile, Symbols};

/// One boot of a guest's kernel.
pub struct Kernel {
    /// Its symbols.
    pub symbols: Symbols,
    /// Its own page tables, which outlive every process.
    pub page_tables: PageTables,
    /// How it was found.
    pub found_by: FoundBy,
    /// What was doubtful in finding it.
    pub warnings: Vec<String>,
    /// How many bytes of the guest's RAM the source has lost.
    pub missing_ram: u64,
    /// Whether it takes interrupts through its IDT. One that gets them by a callback leaves their
    /// gates empty.
    pub has_interrupt_gates: bool,
    /// Whether the source leaves out some RAM on purpose.
    pub(crate) is_filtered: bool,
    /// Which of the source's layouts it agrees with.
    pub(crate) ram_layout: usize,
    /// A word outside it that the next boot overwrites, even if this kernel is left intact.
    pub(crate) anchor: Option<(PhysAddr, u64)>,
    /// Each layout that has been wanted, by its type. They are resolved anew once there are later types.
    layouts: FrozenMap<(TypeId, bool), Box<dyn Any + Send>, FixedState>,
    /// Inferred types that have grown since the attach.
    pub(crate) later_types: OnceCell<Types>,
    pub(crate) top_table: VirtAddr,
    /// The addresses among which its image was found.
    pub(crate) area: Range<VirtAddr>,
    pub(crate) knowledge: Knowledge,
    pub(crate) profile: Option<Profile>,
    /// Where it keeps a random number that it drew at boot, and that number.
    nonce: Option<(VirtAddr, u64)>,
    /// Where it believes its page tables to lie. That holds even if the hypervisor moves them.
    own_root: u64,
}

/// The offsets that one job needs, resolved once from the kernel's types and symbols.
pub(crate) trait Layout: Sized {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing>;
}

impl Kernel {
    pub(crate) fn load(
        memory: &dyn PhysicalMemory,
        page_tables: PageTables,
        top_table: VirtAddr,
        area: Range<VirtAddr>,
        mut symbols: Symbols,
    ) -> Self {
        let mut kernel = Self {
            knowledge: Knowledge::gather(memory, page_tables, &mut symbols, None),
            symbols,
            page_tables,
            top_table,
            area,
            found_by: FoundBy::Registers,
            warnings: Vec::new(),
            missing_ram: 0,
            has_interrupt_gates: true,
            is_filtered: false,
            ram_layout: 0,
            anchor: None,
            layouts: FrozenMap::default(),
            later_types: OnceCell::new(),
            profile: None,
            nonce: None,
            own_root: 0,
        };
        kernel.identify(memory);
        kernel
    }

    /// Gathers its symbols and types again, and forgets all that came from those before.
    pub(crate) fn relearn(&mut self, memory: &dyn PhysicalMemory) {
        self.knowledge =
            Knowledge::gather(memory, self.page_tables, &mut self.symbols, self.profile.as_ref());
        (self.layouts, self.later_types) = Default::default();
        self.identify(memory);
    }

    fn identify(&mut self, memory: &dyn PhysicalMemory) {
        let mut plan = ReadPlan::default();
        let space = AddressSpace::new(View::new(memory, &mut plan), self.page_tables);
        self.nonce = self.canary().and_then(|at| Some((at, space.word(at).ok()?)));
        let base = self
            .symbols
            .address("phys_base")
            .filter(|_| self.architecture() == Architecture::X86_64);
        self.own_root =
            base.and_then(|at| space.word(at).ok()).map_or(self.page_tables.root.0, |base: u64| {
                base.wrapping_add(self.top_table - IMAGE.start)
            });
    }

    /// Keeps its symbols and types in the pool. They are the same in each boot of one build.
    pub fn share(&mut self, pool: Pool<'_>) {
        self.symbols.share(pool);
        self.knowledge.types.rehouse(pool);
    }

    /// With 32 bits, the word goes on into the idle task's parent, which is itself.
    fn canary(&self) -> Option<VirtAddr> {
        Some(self.symbols.address("init_task")? + self.offset("task_struct.stack_canary").ok()?)
    }

    /// The processors that it runs on.
    #[inline(always)]
    pub fn architecture(&self) -> Architecture {
        self.page_tables.paging.architecture()
    }

    /// The size of its pointers in bytes.
    #[inline(always)]
    pub fn word(&self) -> u64 {
        self.architecture().pointer_size()
    }

    /// The size of its pages in bytes.
    pub fn page_size(&self) -> u64 {
        self.page_tables.paging.page_size()
    }

    /// An address that was computed, as its own processor would have it.
    #[inline]
    pub fn wrap(&self, at: VirtAddr) -> VirtAddr {
        if self.word() == 4 { VirtAddr(at.0 & u64::from(u32::MAX)) } else { at }
    }

    /// Whether a word is high enough to point at anything of the kernel's.
    pub fn is_high(&self, at: VirtAddr) -> bool {
        at.0 >= if self.word() == 4 { self.top_table.0 & 0xc000_0000 } else { 0xff << 56 }
    }

    /// Whether it is older than this release. Distributions add what is newer, so only what they
    /// leave alone may be told by this.
    pub fn is_before(&self, version: Version) -> bool {
        self.knowledge.version < version
    }

    /// Its types, which may be only those that could be inferred.
    pub fn types(&self) -> &Types {
        self.later_types.get().unwrap_or(&self.knowledge.types)
    }

    /// Whether it had not yet run a program when its layouts were inferred, so that some are lacking.
    pub fn is_half_inferred(&self) -> bool {
        self.knowledge.is_unfinished
    }

    /// Whether it was built with BTF that is now of no use, which may be somebody's doing.
    pub fn has_lost_btf(&self) -> bool {
        self.knowledge.btf_fault.is_some()
    }

    /// Where its types came from.
    pub fn types_from(&self) -> TypesFrom {
        self.knowledge.types_from
    }

    /// Where its symbols came from, and each that was worked out, as well as each inferred member.
    pub fn origins(&self) -> &[Origin] {
        &self.knowledge.origins
    }

    /// Fails unless every type and symbol is known, so that what is not found does not exist.
    pub fn ensure_described(&self) -> Result<(), Missing> {
        match (self.types().is_sketch(), self.symbols.is_complete()) {
            (true, _) => Err(Missing::Btf),
            (false, false) => Err(Missing::DataSymbols),
            (false, true) => Ok(()),
        }
    }

    pub(crate) fn structure(&self, name: &str) -> Result<Structure<'_>, Missing> {
        Ok(self.types().structure(name)?)
    }

    /// A structure's member, given as in `module.mkobj.mod`.
    pub(crate) fn member(&self, path: &str) -> Result<Member<'_>, Missing> {
        let (structure, path) = path.split_once('.').unwrap_or((path, ""));
        Ok(self.structure(structure)?.require(path)?)
    }

    pub(crate) fn integer(&self, path: &str) -> Result<Integer, Missing> {
        Ok(self.member(path)?.integer()?)
    }

    pub(crate) fn offset(&self, path: &str) -> Result<u64, Missing> {
        Ok(self.member(path)?.offset())
    }

    /// The first of these members that it has. The error names the last, which is the newest.
    pub(crate) fn integer_among(&self, paths: &[&str]) -> Result<Integer, Missing> {
        let (newest, older) = paths.split_last().expect("there are paths");
        older
            .iter()
            .find_map(|path| self.integer(path).ok())
            .map_or_else(|| self.integer(newest), Ok)
    }

    /// The inode number of a kind of namespace, which Linux 3.19 moved.
    pub(crate) fn namespace_number(&self, structure: &str) -> Result<Integer, Missing> {
        self.integer_among(&[&format!("{structure}.proc_inum"), &format!("{structure}.ns.inum")])
    }

    /// A layout, which is resolved when it is first wanted.
    pub(crate) fn layout<L: Layout + Send + 'static>(&self) -> Result<&L, Missing> {
        let (all, key) = (&self.layouts, (TypeId::of::<L>(), self.later_types.get().is_some()));
        let known = all.get(&key).unwrap_or_else(|| all.insert(key, Box::new(L::resolve(self))));
        let known: &Result<L, Missing> = known.downcast_ref().expect("its key is its type");
        known.as_ref().map_err(Missing::clone)
    }

    /// Whether its page tables hold the machine's frames, and not its own numbers for them.
    pub(crate) fn has_foreign_frames(&self) -> bool {
        self.own_root != self.page_tables.root.0
    }

    /// What tells this boot from any other. It holds a secret of the guest's, so show only a hash.
    pub fn boot_identity(&self) -> [u64; 2] {
        [self.own_root, self.nonce.map_or(0, |(_, value)| value)]
    }

    /// Whether this is certainly the boot that `other` was, found again.
    pub fn continues(&self, other: &Self) -> bool {
        self.nonce.is_some() && self.boot_identity() == other.boot_identity()
    }

    /// The layout of the source's RAM that it agrees with.
    pub fn memory<'a>(&self, source: &'a Source) -> &'a dyn PhysicalMemory {
        &*source.layouts[self.ram_layout]
    }

    /// Takes one look at the kernel, after testing that it is still there.
    #[inline]
    pub fn look<T>(
        &self,
        source: &Source,
        plan: &mut ReadPlan,
        job: impl FnOnce(&Look<'_>) -> T,
    ) -> Result<T, LookError> {
        self.look_in(self.memory(source), plan, job)
    }

    #[inline]
    pub(crate) fn look_in<T>(
        &self,
        memory: &dyn PhysicalMemory,
        plan: &mut ReadPlan,
        job: impl FnOnce(&Look<'_>) -> T,
    ) -> Result<T, LookError> {
        let look = Look {
            kernel: self,
            space: AddressSpace::new(View::new(memory, plan), self.page_tables),
        };
        let is_there = look.space.translate(self.top_table) == Ok(self.page_tables.root)
            && self.nonce.is_none_or(|(at, value)| look.space.word(at) == Ok(value));
        let result = is_there.then(|| job(&look));
        memory.health()?;
        result.ok_or(LookError::Replaced)
    }
}
