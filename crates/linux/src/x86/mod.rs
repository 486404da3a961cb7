//! The tables through which x86-64 enters the kernel.

mod cpus;
mod idt;
mod syscalls;

pub use cpus::Cpu;
pub use idt::{Gate, Idt};
pub use syscalls::{SyscallTable, syscall_function, syscall_name};

/// The one-byte breakpoint, with which the kernel also fills the gaps in its code.
pub const INT3: u8 = 0xcc;
