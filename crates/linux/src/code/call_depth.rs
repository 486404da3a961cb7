//! The thunk that counts the depth of calls. Against Retbleed, a kernel may write it into the
//! padding before each function, and have every branch enter there.

use std::ops::Range;

use exoscope_memory::VirtAddr;
use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, Register};

use crate::kernel::Layout;
use crate::{Kernel, Look, Missing};

/// `FUNCTION_PADDING_BYTES`.
pub(crate) const PADDING: usize = 16;

struct Template(Range<VirtAddr>);

impl Layout for Template {
    fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let start = kernel.symbols.require("skl_call_thunk_template")?;
        Ok(Self(start..kernel.symbols.require("skl_call_thunk_tail")?))
    }
}

impl Look<'_> {
    /// The function that a branch to this address means.
    pub fn entered_at(&self, target: VirtAddr) -> VirtAddr {
        let behind = || {
            // The retpolines start with the same instruction.
            let thunk = self.depth_thunk().filter(|_| !self.kernel.symbols.has_start(target))?;
            (self.instruction(target, thunk.len())? == thunk).then(|| target + thunk.len() as u64)
        };
        behind().unwrap_or(target)
    }

    /// Whether this code, which lies at `at`, is the thunk and filler.
    pub(crate) fn counts_depth(&self, at: VirtAddr, code: &[u8]) -> bool {
        let steps = Decoder::with_ip(64, code, at.0, DecoderOptions::NONE)
            .into_iter()
            .filter(|step| !matches!(step.mnemonic(), Mnemonic::Nop | Mnemonic::Int3));
        self.depth_thunk().is_some_and(|thunk| steps.eq([thunk]))
    }

    /// The kernel's template, unless that does more than shift a per-CPU counter.
    fn depth_thunk(&self) -> Option<Instruction> {
        let Template(place) = self.kernel.layout().ok()?;
        self.instruction(place.start, (place.end - place.start) as usize).filter(|only| {
            only.mnemonic() == Mnemonic::Sar && only.segment_prefix() == Register::GS
        })
    }

    fn instruction(&self, at: VirtAddr, len: usize) -> Option<Instruction> {
        let mut room = [0; PADDING];
        let code = room.get_mut(..len)?;
        self.space.read(at, code).ok()?;
        Some(Decoder::with_ip(64, code, at.0, DecoderOptions::NONE).decode())
    }
}
