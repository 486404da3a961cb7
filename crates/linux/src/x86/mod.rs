//! How x86 enters the kernel, and leaves it.

mod detour;
mod idt;

pub use detour::{Detour, Errand};
pub use exoscope_memory::x86_64::INT3;
pub use idt::{Gate, Idt};
