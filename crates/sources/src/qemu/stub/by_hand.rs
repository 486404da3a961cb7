//! Orders for a client that decides by itself when the guest runs.

use exoscope_memory::x86_64::{Context, RegisterSet};
use exoscope_memory::{PhysAddr, Refusal};

use super::wire::Hex;
use super::{State, Stub, failed, registers};

/// QEMU takes packets of 4,096 characters.
const BYTES_IN_A_PACKET: usize = 1024;

impl Stub {
    /// Lets the guest run, or only this vCPU make one step, unless somebody else has stopped it.
    pub fn proceed(&mut self, step: Option<u32>) -> Result<(), Refusal> {
        if !matches!(self.state, State::Halted | State::AtTrap(_)) {
            return Ok(());
        }
        match step {
            Some(vcpu) => {
                self.state = State::Stepping;
                self.wire.queue(format_args!("vCont;s:{:x}", vcpu + 1));
                // Until a client says otherwise, the other vCPUs stay where they are.
                self.claim.note_paused(true)?;
                self.wire.flush().map_err(failed)
            }
            None => self.resume(None).and_then(|()| self.claim.note_paused(false)),
        }
    }

    /// Whether a step has been ordered and not yet heard of.
    pub fn is_stepping(&self) -> bool {
        self.state == State::Stepping
    }

    /// Whether QEMU has said something that no wait has heard.
    pub fn has_news(&mut self) -> Result<bool, Refusal> {
        self.wire.has_packet().map_err(failed)
    }

    /// Has one vCPU of a guest that has stopped run one instruction.
    pub fn step_vcpu(&mut self, vcpu: u32) -> Result<(), Refusal> {
        self.wire.queue(format_args!("vCont;s:{:x}", vcpu + 1));
        self.wire.flush().map_err(failed)?;
        self.wire.receive().map(drop).map_err(failed)
    }

    /// The registers of an x86-64 vCPU, in both their forms.
    pub fn registers(&mut self, vcpu: u32) -> Result<(Context, RegisterSet), Refusal> {
        self.choose(vcpu)?;
        let packet = self.wire.ask(format_args!("g")).map_err(failed)?;
        let both = registers::parse(packet).zip(registers::parse_all(vcpu, packet));
        both.ok_or_else(|| {
            Refusal::new("QEMU's GDB stub gives no registers of x86-64", "read them without it")
        })
    }

    /// Changes those that can be.
    pub fn set_registers(&mut self, vcpu: u32, context: &Context) -> Result<(), Refusal> {
        self.choose(vcpu)?;
        self.order(format_args!("G{}", Hex(&registers::changeable(context)))).map(drop)
    }

    /// Writes to RAM, and has QEMU forget the code that it has translated from there.
    pub fn store_physical(&mut self, at: PhysAddr, bytes: &[u8]) -> Result<(), Refusal> {
        let mut is_done = self.order(format_args!("Qqemu.PhyMemMode:1"))?;
        for (start, part) in
            (at.0..).step_by(BYTES_IN_A_PACKET).zip(bytes.chunks(BYTES_IN_A_PACKET))
        {
            is_done =
                is_done && self.order(format_args!("M{start:x},{:x}:{}", part.len(), Hex(part)))?;
        }
        self.order(format_args!("Qqemu.PhyMemMode:0"))?;
        let refusal =
            || Refusal::new(format!("QEMU does not write at {at}"), "that takes QEMU 4.1 or later");
        is_done.then_some(()).ok_or_else(refusal)
    }

    fn choose(&mut self, vcpu: u32) -> Result<(), Refusal> {
        let is_there = self.order(format_args!("Hg{:x}", u64::from(vcpu) + 1))?;
        is_there
            .then_some(())
            .ok_or_else(|| Refusal::new(format!("it has no vCPU {vcpu}"), "count from 0"))
    }
}
