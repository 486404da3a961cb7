//! What is saved of a guest: its vCPUs' state, and its memory.

use std::ffi::OsStr;
use std::time::{Duration, Instant};

use exoscope_lab::{Kernel, Machine};
use exoscope_memory::x86_64::Vcpu;
use exoscope_memory::{Source, VirtAddr};
use serde_json::json;

use crate::support::{Result, qmp};

/// Linux shows every CPU its IDT at the start of the entry area.
pub const IDT: u64 = 0xffff_fe00_0000_0000;

fn vcpus(target: impl AsRef<OsStr>) -> Result<Vec<Vcpu>> {
    Ok(exoscope_sources::open(target.as_ref())?.source.vcpus_without_pause().unwrap())
}

fn eventually<T>(mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let deadline = Instant::now() + Duration::from_secs(90);
    loop {
        if let Some(found) = attempt()? {
            return Ok(found);
        }
        anyhow::ensure!(Instant::now() < deadline, "it never happened");
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn time_used(source: &Source) -> Duration {
    source.cpu_times().unwrap().iter().map(|time| time.used).sum()
}

#[test]
fn registers_are_the_kernels_and_times_move_only_while_it_runs() -> Result {
    let guest = Machine { cpus: 2, ..Machine::new(Kernel::V6_1) }.boot()?;
    let memory = guest.memory()?;
    memory.look_up(&["_stext", "_etext"])?;
    let text = memory.symbol("_stext")?..memory.symbol("_etext")?;
    let idle = eventually(|| {
        guest.qmp("cont", json!({}))?;
        guest.qmp("stop", json!({}))?;
        let all = vcpus(qmp(&guest))?;
        Ok(all.iter().all(|vcpu| vcpu.is_halted == Some(true)).then_some(all))
    })?;
    assert_eq!(Vec::from_iter(idle.iter().map(|vcpu| vcpu.index)), [0, 1]);
    for vcpu in &idle {
        assert_eq!(vcpu.idt_base, Some(VirtAddr(IDT)));
        assert_eq!((vcpu.interrupts_enabled, vcpu.in_smm), (Some(true), Some(false)));
        assert!(text.contains(&vcpu.instruction_pointer.unwrap().0), "{vcpu:?}");
    }
    let in_notes = idle.iter().map(|&vcpu| Vcpu { is_halted: None, in_smm: None, ..vcpu });
    assert_eq!(vcpus(guest.dump_elf()?)?, Vec::from_iter(in_notes));

    // The main thread writes QEMU's dump, and its time is not a vCPU's.
    let source = exoscope_sources::open(guest.name().as_ref())?.source;
    let before = time_used(&source);
    guest.dump_elf()?;
    assert_eq!(time_used(&source), before);
    guest.qmp("cont", json!({}))?;
    guest.run("workload storm &")?;
    eventually(|| Ok((time_used(&source) > before + Duration::from_millis(200)).then_some(())))
}
