//! The interrupt descriptor table.

use exoscope_memory::{ReadError, VirtAddr};

use crate::{Kernel, Look, Missing};

const VECTORS: usize = 256;

/// Where the kernel keeps its IDT.
#[derive(Clone, Copy, Debug)]
pub struct Idt {
    /// The address of its first gate.
    pub address: VirtAddr,
}

/// One entry of the IDT.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gate {
    /// The code that it runs.
    pub handler: VirtAddr,
    /// The code segment that it runs in.
    pub selector: u16,
    /// Whether it can be used at all.
    pub present: bool,
    /// Whether user programs may raise it.
    pub open_to_users: bool,
}

impl Idt {
    /// The size of a gate in bytes.
    pub const GATE_SIZE: u64 = 16;

    /// Finds the table by its symbol.
    pub fn find(kernel: &Kernel) -> Result<Self, Missing> {
        Ok(Self { address: kernel.symbols.require("idt_table")? })
    }

    /// Its gates, by vector.
    pub fn gates(self, look: &Look<'_>) -> Result<Vec<Gate>, ReadError> {
        let mut bytes = [0; VECTORS * Self::GATE_SIZE as usize];
        look.space.read(self.address, &mut bytes)?;
        let gate = |&bytes: &[u8; 16]| {
            let [a, b, selector_low, selector_high, _stack, flags, c, d, e, f, g, h, ..] = bytes;
            Gate {
                handler: VirtAddr(u64::from_le_bytes([a, b, c, d, e, f, g, h])),
                selector: u16::from_le_bytes([selector_low, selector_high]),
                present: flags & 0x80 != 0,
                open_to_users: flags >> 5 & 3 == 3,
            }
        };
        Ok(bytes.as_chunks().0.iter().map(gate).collect())
    }
}
