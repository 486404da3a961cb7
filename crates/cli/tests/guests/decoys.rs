use std::fs;

use exoscope_lab::{Kernel, Machine};
use serde_json::Value;

use crate::support::{Outcome, Result, Watching, qmp, run};

const MIB: usize = 1 << 20;
const LOW_RAM: usize = 0xa_0000;

#[track_caller]
fn assert_live(outcome: &Outcome, warning: &str) {
    let has = |name: &str| outcome.rows().iter().any(|row: &Value| row["name"] == name);
    assert_eq!(
        (outcome.status, has("alive"), has("dead")),
        (Some(0), true, false),
        "{}",
        outcome.stderr
    );
    assert!(
        outcome.stderr.contains(warning) && outcome.stderr.is_empty() == warning.is_empty(),
        "{}",
        outcome.stderr
    );
}

/// All the RAM of an earlier boot is planted, at its own addresses, where the live guest never goes.
#[test]
fn the_live_kernel_is_found_beside_a_whole_dead_one_and_a_cached_one() -> Result {
    let dead = {
        let guest = Machine::new(Kernel::V6_12).boot()?;
        guest.start_idle("dead")?;
        fs::read(guest.dump_raw(384)?)?
    };
    let files = vec![Kernel::V6_12.files()?.vmlinux];
    let guest = Machine {
        mib: 1024,
        kernel_arguments: "memmap=383M$1M",
        files,
        ..Machine::new(Kernel::V6_12)
    }
    .boot()?;
    guest.start_idle("alive")?;
    guest.run(r"for i in $(seq 200); do printf 'OSRELEASE=6.12\nNUMBER(phys_base)=%d\nSYMBOL(init_top_pgt)=ffffffff82000000\n' $((i << 21)) >/tmp/$i; done")?;
    let memory = guest.memory()?;
    memory.write_physical(MIB as u64, &dead[MIB..])?;
    assert_live(&run("ps --json", qmp(&guest)), "");
    assert_live(&run("ps --json", guest.ram_file()), "");

    // An intruder in the kernel can forge the first MiB, but not the registers.
    memory.write_physical(0, &dead[..LOW_RAM])?;
    assert_live(&run("ps --json", qmp(&guest)), "names another kernel");

    // With neither, the search finds both, and says so.
    memory.write_physical(0, &vec![0; LOW_RAM])?;
    assert_live(&run("ps --json", guest.ram_file()), "memory holds 2 kernels");
    let image = guest.dump_raw(1024)?;
    assert_live(&run("ps --json", &image), "its clock shows the latest time");

    // The service searches again, though its first search has found nothing.
    let late = image.with_extension("late");
    fs::write(&late, vec![1; 16 * MIB])?;
    let mut watching = Watching::start(&["--budget", "none"], &late)?;
    watching.stderr.until(|line| line.contains("cannot read") && line.contains("kernel"))?;
    fs::rename(image, late)?;
    watching.next("attached")?;
    Ok(())
}
