//! Boots real Debian guests for exoscope's tests, demo and benchmarks.
//!
//! The lab is the oracle, so it shares no code with the product. It takes symbols from the guest's
//! `/proc/kallsyms`, layouts from `pahole` and translations from the hypervisor.

mod architecture;
pub mod bindings;
mod cache;
mod clamd;
mod container;
mod debian;
mod fixtures;
mod guest;
mod host;
pub mod imagers;
mod initramfs;
pub mod jetstream;
mod jobs;
mod kernel;
mod kernel_build;
mod launch;
mod libvirt;
mod lines;
mod memory;
pub mod ooh;
mod pahole;
mod procfs;
mod programs;
mod qemu;
mod qemu_build;
mod qemu_memory;
mod qmp;
mod scenes;
pub mod servers;
mod shell;
mod storage;
pub mod study;
pub mod system;
mod tamper;
pub mod volatility;
pub mod xen;

pub use architecture::Architecture;
pub use clamd::Clamd;
pub use container::Container;
pub use guest::Guest;
pub use host::has_kvm;
pub use jobs::jobs;
pub use kernel::{Kernel, KernelFiles, MODULES};
pub use libvirt::Libvirt;
pub use lines::Lines;
pub use memory::{Edit, KernelMemory, Words};
pub use pahole::Layout;
pub use procfs::{ProcModule, ProcTask};
pub use programs::real_programs;
pub use qemu::{Machine, Monitor, Ram};
pub use qemu_build::QemuBuild;
pub use qemu_memory::QemuWords;
pub use scenes::Scenes;
pub use shell::Shell;
pub use storage::{LOAD_DRIVERS, make_ext4};
pub use tamper::{ModuleTable, ProcessTable};

/// Set for a process that has a namespace of processes and mounts to itself.
pub const IN_NAMESPACE: &str = "EXOSCOPE_TEST_IN_NAMESPACE";
