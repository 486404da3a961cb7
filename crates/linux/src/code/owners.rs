//! Whose each part of the kernel's code and static data is.

use std::ops::Range;

use exoscope_memory::{PAGE_SIZE, VirtAddr};

use super::whole_pages;
use crate::{Damage, GuestText, Look, Missing, Module, ModuleMemory, RegionKind, Walk};

const MAX_BPF_NAME: usize = 128;
const MAX_TRAMPOLINE: u64 = 4 * PAGE_SIZE;

/// Who has recorded some memory as its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// The kernel's image, as code or as data.
    Kernel(RegionKind),
    /// The module at this index of [`CodeMap::modules`].
    Module(usize, RegionKind),
    /// A BPF program or trampoline, whose name is at this address.
    Bpf(VirtAddr),
    /// A trampoline of ftrace's.
    Ftrace,
    /// A page of the instructions that kprobes have displaced.
    Kprobes,
    /// The code that starts CPUs, calls Hyper-V, or hands over to another kernel.
    Fixture,
}

/// A module, with its memory.
pub struct MappedModule {
    /// The module.
    pub module: Module,
    /// Its memory.
    pub memory: ModuleMemory,
    /// Whether a table that should have it does not.
    pub is_hidden: bool,
}

/// The owners that one look shows.
#[derive(Default)]
pub struct CodeMap {
    /// Every module, hidden or not.
    pub modules: Vec<MappedModule>,
    /// The records that could not be read to their end, so that some owners may be missing.
    pub damage: Vec<(&'static str, Damage)>,
    /// What the kernel lacks to describe owners that it does have.
    pub missing: Option<Missing>,
    spans: Vec<(Range<VirtAddr>, Owner)>,
}

impl CodeMap {
    /// The owner of an address.
    pub fn owner(&self, at: VirtAddr) -> Option<Owner> {
        let after = self.spans.partition_point(|(span, _)| span.start <= at);
        self.spans[..after].last().filter(|(span, _)| span.contains(&at)).map(|&(_, owner)| owner)
    }

    /// Whether anybody owns any of the page that starts here.
    pub fn owns_page(&self, page: VirtAddr) -> bool {
        let after = self.spans.partition_point(|(span, _)| span.start < page + PAGE_SIZE);
        self.spans[..after].last().is_some_and(|(span, _)| span.end > page)
    }

    /// A mechanism that is not built in has no symbol, and owns nothing.
    fn add<T>(
        &mut self,
        record: &'static str,
        walk: Result<Walk<T>, Missing>,
        span: impl Fn(T) -> (Range<VirtAddr>, Owner),
    ) {
        match walk {
            Ok(walk) => {
                self.spans.extend(walk.items.into_iter().map(span));
                self.damage.extend(walk.damage.map(|damage| (record, damage)));
            }
            Err(Missing::Symbol(_)) => {}
            Err(missing) => self.missing = Some(missing),
        }
    }
}

impl Look<'_> {
    /// Reads every record of who owns code.
    pub fn code_map(&self) -> Result<CodeMap, Missing> {
        let image = self.kernel.image()?;
        let mut map = CodeMap::default();
        map.spans.extend([
            (image.text.clone(), Owner::Kernel(RegionKind::Text)),
            (image.rodata.clone(), Owner::Kernel(RegionKind::ReadOnly)),
            (image.rodata.end..image.whole.end, Owner::Kernel(RegionKind::Data)),
        ]);
        let modules = self.mapped_modules(&mut map.modules);
        map.add("the module list", modules, |span| span);
        map.add("BPF's symbols", self.bpf_symbols(), |(code, name)| (code, Owner::Bpf(name)));
        map.add("ftrace's trampolines", self.ftrace_trampolines(), |ops| {
            let (start, size) = ops.trampoline;
            (start..start + size.min(MAX_TRAMPOLINE), Owner::Ftrace)
        });
        map.add("the kprobes' pages", self.kprobe_pages(), |page| {
            (page..page + self.kernel.page_size(), Owner::Kprobes)
        });
        map.spans.extend(self.fixtures().iter().map(|code| (whole_pages(code), Owner::Fixture)));
        // A record that claims part of the kernel must not take it from its real owner.
        map.spans.retain(|(span, owner)| {
            let is_apart = span.end <= image.whole.start || span.start >= image.whole.end;
            !span.is_empty() && (is_apart || matches!(owner, Owner::Kernel(_)))
        });
        map.spans.sort_unstable_by_key(|(span, _)| span.start);
        Ok(map)
    }

    /// The name of an [`Owner::Bpf`].
    pub fn bpf_name(&self, name: VirtAddr) -> GuestText {
        self.text(name, MAX_BPF_NAME).unwrap_or_default()
    }

    fn mapped_modules(
        &self,
        mapped: &mut Vec<MappedModule>,
    ) -> Result<Walk<(Range<VirtAddr>, Owner)>, Missing> {
        let modules = self.modules()?;
        let census = modules.census();
        let mut spans = Vec::new();
        for sighting in &census.modules {
            let memory = match modules.memory(&sighting.module) {
                Ok(memory) => memory,
                Err(crate::Unreadable::Missing(missing)) => return Err(missing),
                // It has just been freed.
                Err(_) => continue,
            };
            let owned = |(kind, region): &(_, Range<VirtAddr>)| {
                (region.clone(), Owner::Module(mapped.len(), *kind))
            };
            spans.extend(memory.regions.iter().map(owned));
            let is_hidden = !census.missing_from(sighting).is_empty();
            mapped.push(MappedModule { module: sighting.module.clone(), memory, is_hidden });
        }
        // Any one table that is whole has every module.
        let is_blind = census.damage.len() + census.absent.len() == 3;
        Ok(Walk {
            items: spans,
            damage: census.damage.first().map(|damage| damage.1).filter(|_| is_blind),
        })
    }
}
