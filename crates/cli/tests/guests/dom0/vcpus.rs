//! What Xen says of each vCPU, against what the guest's kernel says of itself.

use std::time::Duration;

use exoscope_lab::xen::GuestType;
use exoscope_memory::Run;
use serde_json::{Value, json};

use super::Stage;
use crate::support::Result;

const DESCRIBE: &str = "EXOSCOPE_TEST_VCPUS";

/// In dom0, this program prints a line for each vCPU of a guest that is paused.
pub fn describe_if_in_dom0() {
    let Some(target) = std::env::var_os(DESCRIBE) else { return };
    let source = exoscope_sources::open(&target).unwrap().source;
    assert_eq!(source.run(), Some(Run::Paused));
    let vcpus = source.registers.as_ref().unwrap().vcpus().unwrap();
    for (vcpu, time) in vcpus.iter().zip(source.cpu_times().unwrap()) {
        let row = json!({
            "indices": [vcpu.index, time.vcpu],
            "idt": vcpu.idt_base.map(|at| at.0),
            "syscall": vcpu.syscall_entry.map(|at| at.0),
            "ip": vcpu.instruction_pointer.map(|at| at.0),
            "halted": vcpu.is_halted,
            "interrupts": vcpu.interrupts_enabled,
            "seconds": time.used.as_secs_f64(),
        });
        println!("\n{row}");
    }
    std::process::exit(0);
}

pub fn registers_and_times_are_xens(stage: &mut Stage<'_>) -> Result {
    let Stage { dom0, domain, target, config } = stage;
    let is_pv = config.guest_type == GuestType::Pv;
    let entry = if is_pv { "xen_entry_SYSCALL_64" } else { "entry_SYSCALL_64" };
    let memory = domain.memory()?;
    memory.look_up(&[entry, "_stext", "_etext"])?;
    let text = memory.symbol("_stext")?..memory.symbol("_etext")?;

    domain.xl("pause")?;
    let ours = dom0.run(&format!("{DESCRIBE}={target} tests --nocapture pv_and_pvh"));
    let theirs = domain.xl("vcpu-list");
    domain.xl("unpause")?;
    let rows: Vec<Value> = ours?.lines().flat_map(serde_json::from_str).collect();
    let theirs = theirs?;
    let theirs: Vec<Vec<&str>> =
        theirs.lines().skip(1).map(|line| line.split_whitespace().collect()).collect();
    assert_eq!((rows.len(), theirs.len()), if is_pv { (2, 2) } else { (1, 1) }, "{rows:?}");
    for (index, (row, listed)) in rows.iter().zip(theirs).enumerate() {
        assert_eq!(row["indices"], json!([index, index]));
        assert_eq!(row["syscall"], memory.symbol(entry)?);
        assert_eq!(row["idt"], json!((!is_pv).then_some(crate::dump::IDT)));
        assert_eq!(row["interrupts"].is_null(), is_pv);
        // A timer wakes even a vCPU that is paused, so Xen's later answer may be that it can run.
        assert!(row["halted"] == true || !listed[4].contains('b'), "{row} {listed:?}");
        assert!(row["halted"] == false || text.contains(&row["ip"].as_u64().unwrap()), "{row}");
        let [ours, theirs] =
            [row["seconds"].as_f64().unwrap(), listed[5].parse()?].map(Duration::from_secs_f64);
        assert!(ours.abs_diff(theirs) <= Duration::from_millis(100), "{row} {listed:?}");
    }
    Ok(())
}
