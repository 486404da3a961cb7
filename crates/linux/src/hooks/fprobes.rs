//! `struct fprobe`, which hooks the entry and the exit of many functions through ftrace.

use exoscope_memory::VirtAddr;
use exoscope_types::Integer;

use super::{Fault, Gatherer, HookSite, MAX_HOOKS, Mechanism};
use crate::kernel::Layout;
use crate::{Damage, Kernel, Missing};

/// `FPROBE_TABLE_SIZE`.
const BUCKETS: u64 = 64;

struct FprobeLayout {
    handlers: [Integer; 2],
    /// The handler that runs a BPF program, and the pointer to that program from the `fprobe`.
    bpf: Option<(VirtAddr, u64)>,
}

impl Layout for FprobeLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let offset = |member| kernel.offset(&format!("bpf_kprobe_multi_link.{member}")).ok();
        let program = offset("link.prog").zip(offset("fp")).map(|(to, from)| to.wrapping_sub(from));
        Ok(Self {
            handlers: [
                kernel.integer("fprobe.entry_handler")?,
                kernel.integer("fprobe.exit_handler")?,
            ],
            bpf: kernel.symbols.address("kprobe_multi_link_handler").zip(program),
        })
    }
}

/// From Linux 6.14 they share one user of ftrace, and have a table of their own.
struct TableLayout {
    table: VirtAddr,
    link: u64,
    fprobe: Integer,
    count: Integer,
    first_site: Integer,
    stride: u64,
}

impl Layout for TableLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let table = kernel.symbols.require("fprobe_table")?;
        let sites = kernel.member("fprobe_hlist.array")?.array()?;
        Ok(Self {
            table,
            link: kernel.offset("fprobe_hlist.hlist")?,
            fprobe: kernel.integer("fprobe_hlist.fp")?,
            count: kernel.integer("fprobe_hlist.size")?,
            first_site: sites.element(0)?.require("addr")?.integer()?,
            stride: sites.stride,
        })
    }
}

impl Gatherer<'_, '_> {
    pub(super) fn fprobes(&mut self) -> Result<(), Fault> {
        let (look, layout) = (self.look, self.look.kernel.layout::<TableLayout>()?);
        let (mut entries, mut left) = (Vec::new(), MAX_HOOKS as u64);
        for bucket in 0..BUCKETS {
            look.each_hashed(look.slot(layout.table, bucket), layout.link, MAX_HOOKS, |entry| {
                let count = look.integer(entry, layout.count)?;
                left = left.checked_sub(count.max(1)).ok_or(Damage::TooLong(MAX_HOOKS))?;
                entries.push((entry, count));
                Ok(())
            })?;
        }
        for (entry, count) in entries {
            let sites = (0..count)
                .map(|index| look.pointer(entry + index * layout.stride, layout.first_site));
            self.fprobe(
                look.pointer(entry, layout.fprobe)?,
                &sites.collect::<Result<Vec<_>, _>>()?,
            )?;
        }
        Ok(())
    }

    pub(super) fn fprobe(&mut self, fprobe: VirtAddr, sites: &[VirtAddr]) -> Result<(), Fault> {
        let (look, layout) = (self.look, self.look.kernel.layout::<FprobeLayout>()?);
        for member in layout.handlers {
            let handler = look.pointer(fprobe, member)?;
            let program =
                layout.bpf.filter(|bpf| bpf.0 == handler).map(|bpf| look.follow(fprobe + bpf.1));
            for site in sites.iter().copied().map(HookSite::Code) {
                match program.transpose()? {
                    Some(program) => self.add_program(site, program)?,
                    None => self.add_observer(Mechanism::Ftrace, site, handler)?,
                }
            }
        }
        Ok(())
    }
}
