//! What is known of one boot of one kernel, and cannot change while it runs.

use std::any::{Any, TypeId};

use elsa::FrozenMap;
use exoscope_memory::x86_64::PageTables;
use exoscope_memory::{
    AddressSpace, Buffer, PhysAddr, PhysicalMemory, Pool, ReadPlan, Source, View, VirtAddr,
};
use exoscope_types::{BtfError, Integer, MAX_BTF_BYTES, Member, Structure, Types};
use foldhash::fast::FixedState;

use crate::locate::IMAGE;
use crate::{FoundBy, Look, LookError, Missing, Symbols};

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
    /// How many bytes of the RAM that the firmware gave it are not in the source.
    pub missing_ram: u64,
    /// Whether it takes interrupts through its IDT. One that gets them by a callback leaves their
    /// gates empty.
    pub has_interrupt_gates: bool,
    /// Which of the source's layouts it agrees with.
    pub(crate) ram_layout: usize,
    /// A word outside it that the next boot overwrites, even if this kernel is left intact.
    pub(crate) anchor: Option<(PhysAddr, u64)>,
    /// Each layout that has been wanted, by its type.
    layouts: FrozenMap<TypeId, Box<dyn Any + Send>, FixedState>,
    pub(crate) top_table: VirtAddr,
    types: Result<Types, Missing>,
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
        symbols: Symbols,
    ) -> Self {
        let mut kernel = Self {
            symbols,
            page_tables,
            top_table,
            found_by: FoundBy::Registers,
            warnings: Vec::new(),
            missing_ram: 0,
            has_interrupt_gates: true,
            ram_layout: 0,
            anchor: None,
            layouts: FrozenMap::default(),
            types: Err(Missing::Btf),
            nonce: None,
            own_root: 0,
        };
        kernel.load_types(memory);
        kernel
    }

    /// Reads its types, and forgets all that came from any that were read before.
    pub(crate) fn load_types(&mut self, memory: &dyn PhysicalMemory) {
        let mut plan = ReadPlan::default();
        let space = AddressSpace::new(View::new(memory, &mut plan), self.page_tables);
        self.types = read_types(&space, &self.symbols);
        self.layouts = FrozenMap::default();
        self.nonce = self.canary().and_then(|at| Some((at, space.word(at).ok()?)));
        let base = self.symbols.address("phys_base").and_then(|at| space.word(at).ok());
        self.own_root = base.map_or(self.page_tables.root.0, |base: u64| {
            base.wrapping_add(self.top_table - IMAGE.start)
        });
    }

    /// Keeps its symbols and types in the pool. They are the same in each boot of one build.
    pub fn share(&mut self, pool: Pool<'_>) {
        self.symbols.share(pool);
        self.types.iter_mut().for_each(|types| types.rehouse(pool));
    }

    fn canary(&self) -> Option<VirtAddr> {
        Some(
            self.symbols.address("init_task")?
                + self.structure("task_struct").ok()?.offset("stack_canary").ok()?,
        )
    }

    /// Its types, from its BTF.
    pub fn types(&self) -> Result<&Types, Missing> {
        self.types.as_ref().map_err(Missing::clone)
    }

    pub(crate) fn structure(&self, name: &str) -> Result<Structure<'_>, Missing> {
        Ok(self.types()?.structure(name)?)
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

    /// A layout, which is resolved when it is first wanted.
    pub(crate) fn layout<L: Layout + Send + 'static>(&self) -> Result<&L, Missing> {
        let (all, key) = (&self.layouts, TypeId::of::<L>());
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

fn read_types(space: &AddressSpace<'_>, symbols: &Symbols) -> Result<Types, Missing> {
    let (start, end) =
        symbols.address("__start_BTF").zip(symbols.address("__stop_BTF")).ok_or(Missing::Btf)?;
    if end - start > MAX_BTF_BYTES as u64 {
        return Err(BtfError::TooLarge(end - start).into());
    }
    let mut bytes = Buffer::new((end - start) as usize);
    space.read(start, &mut bytes).map_err(Missing::ReadableBtf)?;
    Ok(Types::from_btf(bytes)?)
}
