//! Says whose code an address is.

use std::cell::{Cell, OnceCell, RefCell};

use exoscope_linux::x86::INT3;
use exoscope_linux::{CodeMap, Look, MappedModule, Module, Owner, RegionKind, Symbol};
use exoscope_memory::{Architecture, VirtAddr};
use foldhash::HashMap;

use super::gaps;

/// What one look may copy of owners' symbols, constants and instructions. A large host has 50 MiB.
const MAX_COPIED: u64 = 256 << 20;

pub(super) struct Places<'l, 'a> {
    pub look: &'l Look<'a>,
    /// Read when first needed.
    map: OnceCell<CodeMap>,
    symbols: ByModule<Vec<(VirtAddr, VirtAddr)>>,
    identities: ByModule<String>,
    used: ByModule<Vec<u64>>,
    copied: Cell<u64>,
}

/// Of each module that has been asked after, by its address.
type ByModule<T> = RefCell<HashMap<u64, T>>;

impl<'l, 'a> Places<'l, 'a> {
    pub fn new(look: &'l Look<'a>) -> Self {
        Self {
            look,
            map: OnceCell::new(),
            symbols: RefCell::default(),
            identities: RefCell::default(),
            used: RefCell::default(),
            copied: Cell::new(0),
        }
    }

    /// Does a job whose size the guest chooses, unless this look has already copied too much.
    pub fn afford<T>(&self, job: impl FnOnce() -> Option<T>) -> Option<T> {
        if self.copied.get() > MAX_COPIED {
            return None;
        }
        self.look.space.metered(&self.copied, job)
    }

    pub fn name(&self, at: VirtAddr) -> String {
        let symbols = &self.look.kernel.symbols;
        // kallsyms puts the most telling alias first, except for a system call's entry point.
        let rank = |alias: &Symbol| {
            let prefix = if self.look.kernel.word() == 4 { "__ia32_" } else { "__x64_" };
            !alias.name.as_bytes().starts_with(prefix.as_bytes())
        };
        match symbols.containing(at).and_then(|symbol| symbols.at(symbol.address).min_by_key(rank))
        {
            Some(symbol) if symbol.address == at => symbol.name.to_string(),
            Some(symbol) => format!("{}+{:#x}", symbol.name, at - symbol.address),
            None => self.outside_kernel(at),
        }
    }

    /// The same, but a module's function goes by the name in that module's own symbols.
    pub fn function_name(&self, at: VirtAddr) -> String {
        let in_module = || {
            let (start, name) = self.module_symbol(at)?;
            let name = self.look.modules().ok()?.symbol_name(name);
            Some(if start == at { name.to_string() } else { format!("{name}+{:#x}", at - start) })
        };
        in_module().unwrap_or_else(|| self.name(at))
    }

    /// Whether a symbol of a module's starts here, or code that is no module's lies here.
    pub fn is_entry(&self, at: VirtAddr) -> bool {
        match self.module(at) {
            Some(_) => self.module_symbol(at).is_some_and(|(start, _)| start == at),
            None => {
                self.owner(at).is_none()
                    && self.look.mapping(at).is_some_and(|mapping| mapping.executable)
                    && self.look.space.word(at) != Ok(INT3)
            }
        }
    }

    /// Where the symbol of a module's that holds an address starts, and where its name is.
    fn module_symbol(&self, at: VirtAddr) -> Option<(VirtAddr, VirtAddr)> {
        let (module, modules) = (&self.module(at)?.module, self.look.modules().ok()?);
        let mut known = self.symbols.borrow_mut();
        let symbols = known
            .entry(module.address)
            .or_insert_with(|| self.afford(|| modules.symbols(module).ok()).unwrap_or_default());
        symbols[..symbols.partition_point(|symbol| symbol.0 <= at)]
            .last()
            .copied()
            .filter(|symbol| !symbol.1.is_null())
    }

    pub fn map(&self) -> &CodeMap {
        self.map.get_or_init(|| self.look.code_map().unwrap_or_default())
    }

    /// Most addresses are the kernel's own, which takes no map to tell.
    pub fn owner(&self, at: VirtAddr) -> Option<Owner> {
        match self.look.kernel.image() {
            Ok(image) if image.whole.contains(&at) => Some(Owner::Kernel(image.region(at))),
            Ok(image)
                if at < image.whole.start
                    && self.look.kernel.architecture() == Architecture::X86_64 =>
            {
                None
            }
            _ => self.map().owner(at),
        }
    }

    /// The module whose memory this is.
    pub fn module(&self, at: VirtAddr) -> Option<&MappedModule> {
        let Owner::Module(index, _) = self.owner(at)? else { return None };
        Some(&self.map().modules[index])
    }

    /// What tells a module's file from any other, in every boot.
    pub fn identity(&self, module: &MappedModule) -> String {
        let mut known = self.identities.borrow_mut();
        let identity = known.entry(module.module.address).or_insert_with(|| {
            let id = self.afford(|| self.look.modules().ok()?.build_id(&module.memory));
            format!(
                "module {} {}",
                module.module.name,
                id.as_deref().unwrap_or("without a build id")
            )
        });
        identity.clone()
    }

    /// Whether `user` may name what lies in `owner`.
    pub fn is_linked(&self, user: &Module, owner: &Module) -> bool {
        let mut used = self.used.borrow_mut();
        user.address == owner.address
            || self.look.modules().is_ok_and(|all| {
                let used = used.entry(user.address).or_insert_with(|| all.used_by(user));
                used.contains(&owner.address) || all.is_live_patch(user)
            })
    }

    /// The records of owners that could not be read, if any was needed.
    pub fn gaps(&self) -> Vec<String> {
        let mut gaps = self.map.get().map(|map| gaps(&map.damage)).unwrap_or_default();
        if self.copied.get() > MAX_COPIED {
            gaps.push(format!(
                "the records of modules and programs exceed the limit of {} MiB",
                MAX_COPIED >> 20
            ));
        }
        gaps
    }

    fn outside_kernel(&self, at: VirtAddr) -> String {
        match self.owner(at) {
            Some(Owner::Module(index, kind)) => {
                let module = &self.map().modules[index].module;
                match kind {
                    RegionKind::Text => {
                        format!("module {}+{:#x}", module.name, at - VirtAddr(module.base))
                    }
                    _ => format!("the data of module {}", module.name),
                }
            }
            Some(Owner::Bpf(name)) => self.look.bpf_name(name).to_string(),
            Some(Owner::Ftrace) => "a trampoline of ftrace's".into(),
            Some(Owner::Kprobes) => "a page of the kprobes'".into(),
            _ => "memory that neither the kernel nor a module owns".into(),
        }
    }
}
