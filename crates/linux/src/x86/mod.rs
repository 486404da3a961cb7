//! How x86-64 enters the kernel, and leaves it.

mod cpus;
mod detour;
mod idt;
mod syscalls;

pub use cpus::Cpu;
pub use detour::{Detour, Errand};
pub use exoscope_memory::x86_64::INT3;
pub use idt::{Gate, Idt};
pub use syscalls::{SyscallTable, syscall_function, syscall_name};
