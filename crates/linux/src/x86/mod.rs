//! The tables through which x86-64 enters the kernel.

mod idt;
mod syscalls;

pub use idt::{Gate, Idt};
pub use syscalls::{SyscallTable, syscall_function, syscall_name};
