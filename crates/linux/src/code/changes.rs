//! Whether the kernel is in the middle of changing its own code.

use exoscope_memory::VirtAddr;
use exoscope_types::Integer;

use crate::kernel::Layout;
use crate::{Kernel, Look, Missing};

/// The low bits of a mutex's owner are flags.
const OWNER_FLAGS: u64 = 7;
/// A machine with 8,192 CPUs has some 50,000.
const MAX_WORKERS: usize = 1 << 17;

struct Locks {
    owner: Integer,
    patching: Vec<VirtAddr>,
    allocating: Vec<VirtAddr>,
    hotplug: Vec<VirtAddr>,
}

impl Layout for Locks {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let find =
            |names: &[&str]| names.iter().filter_map(|name| kernel.symbols.address(name)).collect();
        Ok(Self {
            // A real-time kernel builds its mutexes on another kind.
            owner: kernel
                .integer("mutex.owner")
                .or_else(|_| kernel.integer("mutex.rtmutex.owner"))?,
            patching: find(&[
                "text_mutex",
                "ftrace_lock",
                "jump_label_mutex",
                "static_call_mutex",
                "direct_mutex",
            ]),
            allocating: find(&["module_mutex", "ftrace_lock", "kprobe_mutex", "pack_mutex"]),
            hotplug: find(&["cpu_add_remove_lock"]),
        })
    }
}

/// A module's start-up code stays mapped until a worker frees it, a grace period later.
struct InitFreeing {
    queue: VirtAddr,
    function: VirtAddr,
    pools: VirtAddr,
    workers: u64,
    link: u64,
    current: Integer,
}

impl Layout for InitFreeing {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        Ok(Self {
            queue: kernel.symbols.require("init_free_list")?,
            function: kernel.symbols.require("do_free_init")?,
            pools: kernel.symbols.require("worker_pool_idr")?,
            workers: kernel.offset("worker_pool.workers")?,
            link: kernel.offset("worker.node")?,
            current: kernel.integer("worker.current_func")?,
        })
    }
}

impl Look<'_> {
    /// Whether a patch site may be half-written, or lag behind its record.
    pub fn is_patching(&self) -> bool {
        self.holds(|locks| &locks.patching)
    }

    /// Whether a CPU may be half-way up or down.
    pub fn is_plugging_cpus(&self) -> bool {
        self.holds(|locks| &locks.hotplug)
    }

    /// Whether code may be mapped that its owner has not yet recorded, or has given up.
    pub fn is_moving_code(&self) -> bool {
        self.holds(|locks| &locks.allocating) || self.is_freeing_init_code().unwrap_or(false)
    }

    fn holds(&self, which: impl Fn(&Locks) -> &[VirtAddr]) -> bool {
        self.kernel.layout::<Locks>().is_ok_and(|locks| {
            let is_held =
                |&lock| self.integer(lock, locks.owner).is_ok_and(|owner| owner > OWNER_FLAGS);
            which(locks).iter().any(is_held)
        })
    }

    fn is_freeing_init_code(&self) -> Option<bool> {
        let layout = self.kernel.layout::<InitFreeing>().ok()?;
        let mut is_freeing = !self.follow(layout.queue).ok()?.is_null();
        let mut left = MAX_WORKERS;
        // A list that is torn proves nothing, and neither does it spoil the others.
        let _ = self.each_numbered(layout.pools, MAX_WORKERS, |pool| {
            self.each_listed(pool + layout.workers, layout.link, left, |worker| {
                left = left.saturating_sub(1);
                is_freeing |= self.pointer(worker, layout.current)? == layout.function;
                Ok(())
            })
        });
        Some(is_freeing)
    }
}
