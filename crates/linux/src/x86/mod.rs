//! The tables through which x86-64 enters the kernel.

mod cpus;
mod idt;
mod syscalls;

pub use cpus::Cpu;
pub use exoscope_memory::x86_64::INT3;
pub use idt::{Gate, Idt};
pub use syscalls::{SyscallTable, syscall_function, syscall_name};
