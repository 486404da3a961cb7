use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::process::Command;

use exoscope_lab::{Guest, Kernel, Machine, Monitor, Ram};
use exoscope_linux::Search;

use crate::oracle::{assert_modules, assert_tasks, populate};
use crate::support::{Outcome, Result, on_each_kernel, qmp, run};

on_each_kernel!(equal_proc_with_four_levels,
    quick: linux_6_12 V6_12;
    slow: linux_5_10 V5_10, linux_6_1 V6_1, linux_6_12_rt V6_12_RT, linux_7 V7);
on_each_kernel!(equal_proc_with_four_levels_and_isolation);
on_each_kernel!(equal_proc_with_five_levels,
    quick: linux_6_1 V6_1;
    slow: linux_5_10 V5_10, linux_6_12 V6_12, linux_6_12_rt V6_12_RT, linux_7 V7);
on_each_kernel!(equal_proc_with_five_levels_and_isolation,
    quick: linux_6_12 V6_12;
    slow: linux_5_10 V5_10, linux_6_1 V6_1, linux_6_12_rt V6_12_RT, linux_7 V7);

fn equal_proc_with_four_levels(kernel: Kernel) -> Result {
    let guest = compare(&Machine::new(kernel))?;
    symbols_and_layouts_equal_the_kernels_own(&guest)
}

fn equal_proc_with_four_levels_and_isolation(kernel: Kernel) -> Result {
    let guest = compare(&Machine { isolation: true, ram: Ram::Private, ..Machine::new(kernel) })?;
    a_vcpu_in_user_mode_with_a_pcid_leads_to_the_kernel(&guest)
}

fn equal_proc_with_five_levels(kernel: Kernel) -> Result {
    compare(&Machine {
        five_levels: true,
        ram: Ram::Private,
        monitor: Monitor::None,
        cpus: 2,
        ..Machine::new(kernel)
    })
    .map(drop)
}

fn equal_proc_with_five_levels_and_isolation(kernel: Kernel) -> Result {
    compare(&Machine { five_levels: true, isolation: true, ..Machine::new(kernel) }).map(drop)
}

/// Debian builds its 5.10 without five-level paging, so that uses four on any processor.
fn levels(machine: &Machine) -> u8 {
    if machine.five_levels && machine.kernel != Some(Kernel::V5_10) { 5 } else { 4 }
}

fn compare(machine: &Machine) -> Result<Guest> {
    let guest = machine.boot()?;
    populate(&guest)?;
    let flags = guest.run("grep -m1 ^flags /proc/cpuinfo")?;
    let has = |flag| flags.split_whitespace().any(|word| word == flag);
    assert_eq!((has("la57"), has("pti")), (levels(machine) == 5, machine.isolation));

    let mut targets = vec![guest.name().to_owned()];
    targets.extend((machine.ram == Ram::File).then(|| guest.ram_file().display().to_string()));
    for (target, with_threads) in targets.iter().zip([true, false]) {
        let words = if with_threads { "ps --json --threads" } else { "--json ps" };
        assert_tasks(&guest, with_threads, || Ok(run(words, target).clean_rows()))?;
        assert_modules(&guest, &run("modules --json", target).clean_rows())?;
        assert_eq!(run("check --json", target).clean_rows().len(), 0);
    }
    command_lines_and_start_times_agree(&guest)?;
    info_agrees(&guest, machine)?;
    Ok(guest)
}

fn command_lines_and_start_times_agree(guest: &Guest) -> Result {
    let booted: f64 = guest.run("awk '/^btime/ {print $2}' /proc/stat")?.parse()?;
    let rows = run("ps --json", guest.name()).clean_rows();
    let programs: Vec<_> = rows.iter().filter(|row| row["kernel_thread"] == false).collect();
    assert_eq!(programs.len(), 8);
    for row in programs {
        assert_eq!(
            row["cmdline"],
            guest.run(&format!(r"tr '\0' ' ' </proc/{}/cmdline", row["pid"]))?
        );
        let started: jiff::Timestamp = row["start_time"].as_str().unwrap().parse()?;
        let error =
            started.as_millisecond() as f64 / 1e3 - row["start_seconds"].as_f64().unwrap() - booted;
        assert!((-0.01..1.01).contains(&error), "{row}");
    }
    Ok(())
}

fn info_agrees(guest: &Guest, machine: &Machine) -> Result {
    let uptime = || -> Result<f64> { Ok(guest.run("cut -d' ' -f1 /proc/uptime")?.parse()?) };
    let (before, info, after) =
        (uptime()?, run("info --json", guest.name()).clean_rows().remove(0), uptime()?);
    assert!(
        (before - 0.5..after + 0.1).contains(&info["uptime_seconds"].as_f64().unwrap()),
        "{before} {info} {after}"
    );
    assert_eq!(info["kernel"], guest.run("uname -r")?);
    assert_eq!(info["banner"], guest.run("cat /proc/version")?);
    assert_eq!(info["hostname"], guest.run("hostname")?);
    assert_eq!(info["paging_levels"], levels(machine));
    assert_eq!(
        info["found_by"],
        if machine.monitor == Monitor::Free { "registers" } else { "trampoline" }
    );
    let text =
        u64::from_str_radix(&guest.run("grep -m1 ' _stext$' /proc/kallsyms | cut -d' ' -f1")?, 16)?;
    // Debian links its kernels for this address.
    assert_eq!(info["kaslr_offset"], format!("{:#x}", text - 0xffff_ffff_8100_0000));
    Ok(())
}

fn symbols_and_layouts_equal_the_kernels_own(guest: &Guest) -> Result {
    let opened = exoscope_sources::open(guest.name().as_ref())?;
    let kernel = exoscope_linux::attach(&opened.source, Search::Quick)?;
    let mut listing = tempfile::NamedTempFile::new()?;
    let line = |symbol: exoscope_linux::Symbol| {
        format!("{:016x} {} {}\n", symbol.address.0, symbol.kind as char, symbol.name)
    };
    listing.write_all(kernel.symbols.iter().map(line).collect::<String>().as_bytes())?;
    let ours = Outcome::of(Command::new("md5sum").stdin(listing.reopen()?)).stdout;
    assert_eq!(ours.trim_end(), guest.run(r"grep -vF [ /proc/kallsyms | md5sum")?);

    for name in ["task_struct", "mm_struct", "module", "page", "inode", "sock"] {
        let structure = kernel.types().structure(name)?;
        for (member, expected) in guest.kernel()?.layout(name)?.members {
            let found = structure.require(&member)?;
            assert_eq!((found.offset(), found.size()?), expected, "{name}.{member}");
        }
    }
    Ok(())
}

/// Emulation has no PCID, so one is written into a dump's CR3, which then names the user's tables.
fn a_vcpu_in_user_mode_with_a_pcid_leads_to_the_kernel(guest: &Guest) -> Result {
    guest.hmp("stop")?;
    let (path, registers) = (guest.dump_elf()?, guest.hmp("info registers")?);
    guest.hmp("cont")?;
    let dump = File::options().read(true).write(true).open(&path)?;
    let mut head = [0; 4096];
    dump.read_exact_at(&mut head, 0)?;
    let cr3 = head.windows(5).position(|bytes| bytes == b"QEMU\0").unwrap() + 8 + 416;
    let tables = u64::from_le_bytes(head[cr3..][..8].try_into()?);
    assert!(registers.contains(&format!("CR3={tables:016x}")));
    dump.write_all_at(&(tables | 0x1806).to_le_bytes(), cr3 as u64)?;
    assert_eq!(run("info --json", &path).clean_rows()[0]["found_by"], "registers");
    assert_modules(guest, &run("modules --json", &path).clean_rows())
}

#[test]
fn tables_show_what_json_does() -> Result {
    let guest = Machine::new(Kernel::V6_12).boot()?;
    populate(&guest)?;
    let tree = run("ps --tree --threads --json", qmp(&guest)).clean_rows();
    let family: Vec<_> = tree
        .iter()
        .filter(|row| row["uid"] == 1000)
        .map(|row| (row["depth"].as_u64().unwrap(), row["tid"] == row["pid"]))
        .collect();
    assert_eq!(family, [(1, true), (2, false), (2, false), (2, true), (2, true)]);

    let table = run("ps --tree", qmp(&guest)).stdout;
    let lines: Vec<&str> = table.lines().collect();
    assert_eq!(
        lines[0].split_whitespace().collect::<Vec<_>>(),
        ["PID", "PPID", "UID", "S", "STARTED", "RSS", "NAME", "COMMAND"]
    );
    let (name, command) = (lines[0].find("NAME").unwrap(), lines[0].find("COMMAND").unwrap());
    assert_eq!(
        (lines[1][name..command].trim_end(), &lines[1][command..]),
        ("init", "/bin/busybox sh /init")
    );
    assert!(lines[3][name..].starts_with("  family "), "{table}");
    assert!(
        run("modules", qmp(&guest))
            .stdout
            .lines()
            .any(|line| line.starts_with("nls_utf8 ") && line.contains(" live "))
    );
    assert!(run("info", qmp(&guest)).stdout.contains(&guest.run("uname -r")?));
    assert!(run("check", qmp(&guest)).stdout.starts_with("No findings"));

    let names = exoscope::Guest::open(guest.name())?.process_names()?;
    for task in guest.tasks()?.iter().filter(|task| task.ppid == 1 && task.tid == task.pid) {
        assert!(
            names.rows.iter().any(|row| u64::from(row.pid) == task.pid && row.name() == *task.name),
            "{task:?}"
        );
    }
    Ok(())
}
