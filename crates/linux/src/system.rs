//! What the kernel says of itself.

use exoscope_memory::{PAGE_SIZE, VirtAddr};

use crate::kernel::Layout;
use crate::locate::vmcoreinfo;
use crate::{GuestText, Kernel, Look, Missing, Unreadable};

const MAX_BANNER: usize = 512;
/// `__NEW_UTS_LEN`.
const MAX_HOSTNAME: usize = 64;

/// How far the kernel is through its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// It has not yet started the first program.
    Booting,
    /// It has.
    Running,
    /// It has been told to halt, restart or suspend.
    Stopping,
}

struct StateLayout {
    address: VirtAddr,
    running: u64,
}

impl Layout for StateLayout {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let running = kernel.types().enumerator("system_states", "SYSTEM_RUNNING")?;
        Ok(Self { address: kernel.symbols.require("system_state")?, running })
    }
}

struct PanicCpu(VirtAddr);

impl Layout for PanicCpu {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        kernel.symbols.require("panic_cpu").map(Self)
    }
}

impl Look<'_> {
    /// Whether some CPU has entered `panic`.
    pub fn has_panicked(&self) -> Result<bool, Unreadable> {
        const NO_CPU: u32 = u32::MAX;
        Ok(self.space.word::<u32>(self.kernel.layout::<PanicCpu>()?.0)? != NO_CPU)
    }

    /// `system_state`.
    pub fn phase(&self) -> Result<Phase, Unreadable> {
        let layout = self.kernel.layout::<StateLayout>()?;
        Ok(match u64::from(self.space.word::<u32>(layout.address)?).cmp(&layout.running) {
            std::cmp::Ordering::Less => Phase::Booting,
            std::cmp::Ordering::Equal => Phase::Running,
            std::cmp::Ordering::Greater => Phase::Stopping,
        })
    }

    /// The line of `/proc/version`.
    pub fn banner(&self) -> Result<GuestText, Unreadable> {
        let banner = self.text(self.kernel.symbols.require("linux_banner")?, MAX_BANNER)?;
        Ok(banner.as_bytes().trim_ascii_end().into())
    }

    /// What `uname -r` prints.
    pub fn release(&self) -> Result<GuestText, Unreadable> {
        Ok(self.banner()?.as_bytes().split(|&byte| byte == b' ').nth(2).unwrap_or_default().into())
    }

    /// What `uname -n` prints outside any container.
    pub fn hostname(&self) -> Result<GuestText, Unreadable> {
        let address = || -> Result<VirtAddr, Missing> {
            Ok(self.kernel.symbols.require("init_uts_ns")?
                + self.kernel.structure("uts_namespace")?.offset("name.nodename")?)
        };
        Ok(self.text(address()?, MAX_HOSTNAME)?)
    }

    /// How far KASLR moved the kernel from the address that it was linked for.
    pub fn kaslr_offset(&self) -> Result<u64, Unreadable> {
        // Before Linux 4.13 it was no pointer.
        let place = self.kernel.symbols.require("vmcoreinfo_data")?;
        let is_text =
            self.text(place, vmcoreinfo::FIRST_KEY.len())?.as_bytes() == vmcoreinfo::FIRST_KEY;
        let note = if is_text { place } else { self.follow(place)? };
        let note = self.text(note, PAGE_SIZE as usize)?;
        Ok(vmcoreinfo::hex(&note.to_string_lossy(), "KERNELOFFSET")
            .ok_or(Missing::Symbol("KERNELOFFSET"))?)
    }
}
