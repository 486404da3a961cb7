//! `exoscope profile`.

use std::collections::BTreeSet;
use std::fs;

use exoscope_lab::volatility::Volatility;
use exoscope_lab::{Kernel, Machine};
use serde_json::Value;

use crate::inference::withhold_btf;
use crate::support::{Result, run};

/// Where `_text` lies without KASLR.
const TEXT: u64 = 0xffff_ffff_8100_0000;

#[test]
fn libvmi_gets_an_entry_and_a_map() -> Result {
    let guest = Machine::new(Kernel::V6_12).boot()?;
    let memory = guest.memory()?;
    let mut expected =
        format!("{} {{\n    ostype = \"Linux\";\n    sysmap = \"/srv/a.map\";\n", guest.name());
    for (key, structure, member) in [
        ("tasks", "task_struct", "tasks"),
        ("mm", "task_struct", "mm"),
        ("pid", "task_struct", "pid"),
        ("name", "task_struct", "comm"),
        ("pgd", "mm_struct", "pgd"),
    ] {
        expected += &format!("    linux_{key} = {:#x};\n", memory.offset(structure, member)?);
    }
    let entry = || run("profile --format libvmi --sysmap /srv/a.map", guest.name()).stdout;
    assert_eq!(entry(), format!("{expected}}}\n"));
    assert_eq!(
        run("profile --format LibVMI --json", guest.name()).clean_rows()[0]["linux_mm"],
        memory.offset("task_struct", "mm")?
    );
    run("profile --format libvmi --sysmap /a\";b", guest.name())
        .assert_error("libvmi.conf cannot hold");
    run("profile --sysmap /a", guest.name()).assert_error("only for --format libvmi");

    let (map, slide) =
        (run("profile --format system-map", guest.name()).stdout, memory.symbol("_text")? - TEXT);
    let lines = BTreeSet::from_iter(map.lines());
    assert_eq!(
        map.lines().count() - 1,
        guest.run("grep -vc ']$' /proc/kallsyms")?.parse::<usize>()?
    );
    for line in guest.run("grep -v ']$' /proc/kallsyms | awk 'NR % 500 == 1'")?.lines() {
        let address = u64::from_str_radix(&line[..16], 16)?;
        let linked = format!(
            "{:016x}{}",
            if address < TEXT { address } else { address - slide },
            &line[16..]
        );
        assert!(lines.contains(&*linked), "{linked}");
    }

    // The table of one boot is a profile for the next.
    let table = guest.folder().join("table.json");
    fs::write(&table, run("profile", guest.name()).stdout)?;
    guest.reboot()?;
    assert!(run("profile --format isf", guest.name()).stdout == fs::read_to_string(&table)?);
    withhold_btf(&guest)?;
    run("profile", guest.name()).assert_error("no BTF");
    assert_eq!(entry(), format!("{expected}}}\n"));
    assert_eq!(
        run(&format!("check --json --profile {}", table.display()), guest.name())
            .clean_rows()
            .len(),
        0
    );
    Ok(())
}

/// The lab's own table comes from `bpftool` and `/proc/kallsyms`.
#[test]
#[ignore = "slow"]
fn each_member_and_symbol_of_a_table_is_where_bpftool_and_the_guest_have_it() -> Result {
    let guest = Machine::new(Kernel::V6_1).boot()?;
    let theirs: Value = serde_json::from_slice(&fs::read(
        Volatility::for_guest(&guest, guest.kernel()?)?.table(),
    )?)?;
    let ours = run("profile", guest.name()).clean_rows().remove(0);
    let is_named = |name: &str| !name.starts_with("unnamed_");
    let entries = |section: &str| {
        theirs[section].as_object().unwrap().iter().filter(|entry| is_named(entry.0))
    };
    let first_bit = |field: &Value| {
        8 * field["offset"].as_u64().unwrap() + field["type"]["bit_position"].as_u64().unwrap_or(0)
    };
    let mut compared = 0;
    for (name, layout) in entries("user_types")
        .filter(|(name, layout)| ours["user_types"][name]["size"] == layout["size"])
    {
        for (member, field) in layout["fields"].as_object().unwrap() {
            let own = &ours["user_types"][name]["fields"][member];
            assert_eq!(
                (first_bit(own), &own["type"]["kind"]),
                (first_bit(field), &field["type"]["kind"]),
                "{name}.{member}"
            );
        }
        compared += 1;
    }
    // Where a structure and a typedef share a name, each table takes another.
    assert!(compared + 10 > entries("user_types").count() && compared > 5000);
    for (name, symbol) in entries("symbols") {
        assert_eq!(ours["symbols"][name]["address"], symbol["address"], "{name}");
    }
    Ok(())
}
