//! Records that are forged to be as large as they can be.

use exoscope_lab::{Kernel, MODULES, Machine};

use super::boot;
use crate::support::{Result, run};

#[test]
fn huge_symbol_tables_and_a_flood_of_pointers_meet_a_limit() -> Result {
    let guest = boot(Machine::new(Kernel::V6_12))?;
    let fixtures = ["lab_cpu", "lab_hooks", "lab_stall"];
    guest.run(&fixtures.map(|name| format!("insmod /fixtures/{name}.ko")).join(" && "))?;
    let memory = guest.memory()?;
    memory.look_up(&["modules", "page_offset_base", "init_net", "__stop_BTF"])?;

    let any_ram = memory.read(memory.symbol("page_offset_base")?)? + (16 << 20);
    let [table, count] = ["symtab", "num_symtab"].map(|name| memory.offset("mod_kallsyms", name));
    let (table, count, mut words) = (table?, count?, Vec::new());
    for name in MODULES.iter().chain(&fixtures) {
        let symbols = memory.module(name)? + memory.offset("module", "core_kallsyms")?;
        words.extend([(symbols + table, any_ram), (symbols + count, u32::MAX.into())]);
    }
    // Text, taken for a set of hooks, gives a high count and wild pointers. The guest has no traffic.
    let sets = memory.symbol("init_net")?
        + memory.offset("net", "nf")?
        + memory.offset("netns_nf", "hooks_ipv4")?;
    let names = memory.symbol("__stop_BTF")? & !7;
    words.extend((0..10).map(|index| (sets + 8 * index, names - ((index + 1) << 15))));
    memory.write(&words)?;

    let outcome = run("check --json --only kernel-text,function-pointer", guest.dump_elf()?);
    assert_eq!(outcome.status, Some(1), "{outcome:?}");
    for limit in ["their tables that of 128 MiB", "the limit of 4096 redirected pointers"] {
        assert!(outcome.stderr.contains(limit), "{outcome:?}");
    }
    Ok(())
}
