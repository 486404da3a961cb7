//! The interrupt descriptor table.

use exoscope_memory::{Architecture, ReadError, VirtAddr};

use crate::{Kernel, Look, Missing};

const VECTORS: usize = 256;

/// Where the kernel keeps its IDT.
#[derive(Clone, Copy, Debug)]
pub struct Idt {
    /// The address of its first gate.
    pub address: VirtAddr,
    /// The size of a gate in bytes.
    pub gate_size: u64,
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
    /// Whether its selector names a task, so that it has no handler.
    pub switches_task: bool,
}

impl Idt {
    /// Finds the table by its symbol.
    pub fn find(kernel: &Kernel) -> Result<Self, Missing> {
        if kernel.architecture() == Architecture::Arm64 {
            return Err(Missing::Processor("x86"));
        }
        Ok(Self { address: kernel.symbols.require("idt_table")?, gate_size: 2 * kernel.word() })
    }

    /// Its gates, by vector.
    pub fn gates(self, look: &Look<'_>) -> Result<Vec<Gate>, ReadError> {
        let mut bytes = vec![0; VECTORS * self.gate_size as usize];
        look.space.read(self.address, &mut bytes)?;
        let gate = |stored: &[u8]| {
            // With 32 bits it is the first half of the same.
            let mut bytes = [0; 16];
            bytes[..stored.len()].copy_from_slice(stored);
            let [a, b, selector_low, selector_high, _stack, flags, c, d, e, f, g, h, ..] = bytes;
            Gate {
                handler: VirtAddr(u64::from_le_bytes([a, b, c, d, e, f, g, h])),
                selector: u16::from_le_bytes([selector_low, selector_high]),
                present: flags & 0x80 != 0,
                open_to_users: flags >> 5 & 3 == 3,
                switches_task: flags & 0xf == 5,
            }
        };
        Ok(bytes.chunks(self.gate_size as usize).map(gate).collect())
    }
}
