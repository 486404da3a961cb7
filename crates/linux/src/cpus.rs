//! What the kernel has recorded of its CPUs.

use exoscope_memory::{ReadError, VirtAddr};
use exoscope_types::Integer;

use crate::kernel::Layout;
use crate::{Kernel, Look, Missing, Unreadable};

/// `NR_CPUS` is no higher on any processor.
const MAX_CPUS: u32 = 8192;
/// `X86_FEATURE_SMEP` and `X86_FEATURE_SMAP` lie in the word of CPUID's seventh leaf.
const FEATURE_WORD: u64 = 9;
/// Each feature's bit there, and its bit in CR4.
const PROTECTIONS: [(u32, u32); 2] = [(7, 20), (20, 21)];

struct CpuLayout {
    count: VirtAddr,
    online: VirtAddr,
    offsets: VirtAddr,
}

impl Layout for CpuLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        Ok(Self {
            count: kernel.symbols.require("nr_cpu_ids")?,
            online: kernel
                .symbols
                .require("cpu_online_bits")
                .or(kernel.symbols.require("__cpu_online_mask"))?,
            offsets: kernel.symbols.require("__per_cpu_offset")?,
        })
    }
}

struct ProtectionLayout {
    features: VirtAddr,
    /// Linux 4.0 began to keep it.
    shadow: Option<VirtAddr>,
}

impl Layout for ProtectionLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let features =
            kernel.member("cpuinfo_x86.x86_capability")?.array()?.element(FEATURE_WORD)?;
        Ok(Self {
            features: kernel.symbols.require("boot_cpu_data")? + features.offset(),
            shadow: match kernel.offset("tlb_state.cr4") {
                Err(_) if kernel.is_before((4, 0)) => None,
                offset => Some(kernel.symbols.require("cpu_tlbstate")? + offset?),
            },
        })
    }
}

struct QueueLayout {
    queues: VirtAddr,
    runnable: Integer,
}

impl Layout for QueueLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        Ok(Self {
            queues: kernel.symbols.require("runqueues")?,
            runnable: kernel.integer("rq.nr_running")?,
        })
    }
}

/// A CPU that is online.
#[derive(Clone, Copy, Debug)]
pub struct Cpu {
    /// The kernel's number for it.
    pub number: u32,
    /// How far its own variables lie from their symbols.
    offset: u64,
}

impl Look<'_> {
    /// Where a CPU has its own copy of a variable.
    pub fn per_cpu(&self, variable: VirtAddr, cpu: Cpu) -> VirtAddr {
        self.kernel.wrap(variable + cpu.offset)
    }

    /// The CPUs that are online.
    pub fn cpus(&self) -> Result<Vec<Cpu>, Unreadable> {
        let layout = self.kernel.layout::<CpuLayout>()?;
        let mut cpus = Vec::new();
        for number in 0..self.space.word::<u32>(layout.count)?.min(MAX_CPUS) {
            let index = u64::from(number);
            if self.space.word::<u8>(layout.online + index / 8)? >> (index % 8) & 1 != 0 {
                cpus.push(Cpu { number, offset: self.long(self.slot(layout.offsets, index))? });
            }
        }
        Ok(cpus)
    }

    /// The bits of CR4 for those of SMEP and SMAP that the kernel found and did not switch off at boot.
    pub fn supervisor_protections(&self) -> Result<u64, Unreadable> {
        let features: u32 = self.space.word(self.kernel.layout::<ProtectionLayout>()?.features)?;
        Ok(PROTECTIONS
            .iter()
            .map(|&(feature, bit)| u64::from(features >> feature & 1) << bit)
            .sum())
    }

    /// The copy of a CPU's CR4 from which the kernel writes that register, and its address.
    pub fn cr4_shadow(&self, cpu: Cpu) -> Result<Option<(u64, VirtAddr)>, Unreadable> {
        let Some(shadow) = self.kernel.layout::<ProtectionLayout>()?.shadow else {
            return Ok(None);
        };
        let address = self.per_cpu(shadow, cpu);
        Ok(Some((self.long(address)?, address)))
    }

    /// The CPUs that have a task to run. Each of them wants its timer to tick.
    pub fn busy_cpus(&self) -> Result<Vec<u32>, Unreadable> {
        let layout = self.kernel.layout::<QueueLayout>()?;
        let is_busy = |cpu: &Cpu| -> Result<bool, ReadError> {
            Ok(self.integer(self.per_cpu(layout.queues, *cpu), layout.runnable)? != 0)
        };
        let cpus = self.cpus()?.into_iter();
        Ok(cpus.filter(|cpu| is_busy(cpu) == Ok(true)).map(|cpu| cpu.number).collect())
    }
}
