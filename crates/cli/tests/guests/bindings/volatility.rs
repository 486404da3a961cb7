//! Volatility 3's own plugins, on a live guest.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use exoscope_lab::bindings::source;
use exoscope_lab::{Guest, Kernel, Machine, ModuleTable};
use serde_json::Value;

use super::python::BIN;
use crate::oracle::populate;
use crate::support::{Outcome, Result, on_each_kernel, perform, run};
use crate::user::start;

fn vol(guest: &Guest, program: &str, words: &str) -> Outcome {
    let mut command = Command::new(BIN.join(program));
    command
        .args(["--quiet", "--offline", "--renderer", "json", "--cache-path", "."])
        .args(words.split(' '));
    Outcome::of(command.current_dir(guest.folder()))
}

#[track_caller]
fn flat(outcome: &Outcome) -> Vec<Value> {
    assert!(outcome.status == Some(0) && !outcome.stderr.contains("Traceback"), "{outcome:?}");
    let mut rows: Vec<Value> = serde_json::from_str(&outcome.stdout).unwrap();
    let mut next = 0;
    while let Some(row) = rows.get(next) {
        rows.extend(row["__children"].as_array().unwrap().clone());
        next += 1;
    }
    rows
}

#[track_caller]
fn plugin(guest: &Guest, words: &str) -> Vec<Value> {
    flat(&vol(guest, "exoscope-vol", &format!("--guest {} linux.{words}", guest.name())))
}

fn pick(rows: &[Value], fields: &[&str]) -> BTreeSet<String> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
    rows.iter()
        .map(|row| Vec::from_iter(fields.iter().map(|&field| text(&row[field]))).join(" "))
        .collect()
}

#[track_caller]
fn assert_has(rows: &[Value], fields: &[&str], lines: &str) {
    let found = pick(rows, fields);
    assert!(
        !lines.is_empty() && lines.lines().all(|line| found.contains(line)),
        "{lines}\n{found:#?}"
    );
}

fn boot(machine: &Machine) -> Result<Guest> {
    let guest = machine.boot()?;
    populate(&guest)?;
    guest.run("ip link set lo up").map(|_| guest)
}

/// Volatility takes a zombie for damaged, and knows only 15 bytes of a kernel thread's name.
fn programs(guest: &Guest) -> Result<String> {
    let tasks = guest.tasks()?.into_iter().filter(|task| {
        task.pid == task.tid && task.ppid != 2 && task.name != "cat" && task.state != "Z"
    });
    Ok(tasks.map(|task| format!("{} {} {}\n", task.pid, task.ppid, task.name)).collect())
}

on_each_kernel!(the_eleven_plugins_agree_with_the_guest,
    quick: linux_6_12 V6_12;
    slow: linux_5_10 V5_10, linux_6_1 V6_1);

fn the_eleven_plugins_agree_with_the_guest(kernel: Kernel) -> Result {
    let guest = &boot(&Machine::new(kernel))?;
    let pid = guest.run("nc -l -p 7777 >/dev/null 2>&1 & echo $!; until grep -qi :1e61 /proc/net/tcp /proc/net/tcp6; do usleep 10000; done")?;
    let memory = guest.memory()?;
    memory.prepare_marks(&[])?;
    let expect = |words: &str, fields: &[&str], command: &str| {
        assert_has(&plugin(guest, words), fields, &guest.run(command)?);
        Ok(())
    };
    perform(&[
        ("pslist and pstree", &|| {
            ["pslist", "pstree"].iter().try_for_each(|name| {
                programs(guest)
                    .map(|lines| assert_has(&plugin(guest, name), &["PID", "PPID", "COMM"], &lines))
            })
        }),
        ("psaux", &|| {
            expect(
                &format!("psaux --pid {pid}"),
                &["ARGS"],
                &format!("xargs -0 </proc/{pid}/cmdline"),
            )
        }),
        ("lsmod", &|| {
            expect("lsmod", &["Module Name", "Code Size"], "cut -d ' ' -f 1,2 /proc/modules")
        }),
        ("lsof", &|| {
            expect(
                &format!("lsof --pid {pid}"),
                &["FD", "Path"],
                &format!("(cd /proc/{pid}/fd; for fd in *; do echo $fd $(readlink $fd); done)"),
            )
        }),
        ("sockstat", &|| {
            expect("sockstat", &["PID", "Source Port", "State"], &format!("echo {pid} 7777 LISTEN"))
        }),
        ("proc.Maps", &|| {
            let lines = format!(
                "grep -v vsyscall /proc/{pid}/maps | while IFS='- ' read -r a b _; do echo $((0x$a)) $((0x$b)); done"
            );
            expect(&format!("proc.Maps --pid {pid}"), &["Start", "End"], &lines)
        }),
        ("kmsg", &|| {
            // Volatility leaves out the newest record.
            guest.run("echo from-the-test >/dev/kmsg; echo last >/dev/kmsg")?;
            expect(
                "kmsg",
                &["line"],
                "dmesg | tail -n 2 | head -n 1 | cut -d ']' -f 2- | cut -c 2-",
            )
        }),
        ("malfind", &|| {
            let code = start(guest, "marks jit")?;
            assert_has(
                &plugin(guest, "malware.malfind"),
                &["PID", "Start"],
                &format!("{} {}", code.pid, code.address),
            );
            Ok(())
        }),
        ("check_syscall", &|| {
            let edit = memory.redirect_syscall(168, memory.symbol("__x64_sys_getpid")?)?;
            let rows = plugin(guest, "malware.check_syscall");
            assert_has(&rows, &["Index", "Handler Symbol"], "0 __x64_sys_read");
            let handler = |index| {
                rows.iter().find(|row| row["Index"] == index).map(|row| &row["Handler Address"])
            };
            assert_eq!(handler(168), handler(39));
            memory.undo(edit)
        }),
        ("check_modules", &|| {
            assert_eq!(plugin(guest, "malware.check_modules"), [Value::Null; 0]);
            let edit = memory.hide_module("dummy", &[ModuleTable::List])?;
            assert_eq!(
                pick(&plugin(guest, "malware.check_modules"), &["Module Name"]),
                ["dummy".into()].into()
            );
            memory.undo(edit)
        }),
        ("bad input", &|| {
            guest.run(r#"workload idle 1 "$(printf 'a\033[31m')""#)?;
            let table = vol(
                guest,
                "exoscope-vol",
                &format!("--renderer quick --guest {} linux.pslist", guest.name()),
            )
            .stdout;
            assert!(table.contains(r"a\x1b[31m") && !table.contains('\x1b'), "{table}");
            let outcome = vol(guest, "exoscope-vol", "--guest no-such-guest linux.pslist");
            assert!(
                outcome.status == Some(1) && outcome.stderr.contains("no such running guest"),
                "{outcome:?}"
            );
            Ok(())
        }),
    ])
}

#[test]
#[ignore = "slow"]
fn every_kind_of_page_table_and_the_stock_command_serve() -> Result {
    for machine in [
        Machine { five_levels: true, isolation: true, ..Machine::new(Kernel::V6_1) },
        Machine::new(Kernel::V7),
        Machine::new(Kernel::V6_12_RT),
    ] {
        let guest = boot(&machine)?;
        assert_has(&plugin(&guest, "pslist"), &["PID", "PPID", "COMM"], &programs(&guest)?);
    }
    let guest = boot(&Machine::new(Kernel::V6_1))?;
    let folder =
        Outcome::of(Command::new(BIN.join("python")).args(["-m", "exoscope.volatility"])).stdout;
    let live = vol(
        &guest,
        "vol",
        &format!("-p {} --guest {} --guest-pause linux.pslist", folder.trim(), guest.name()),
    );
    assert_has(&flat(&live), &["PID", "PPID", "COMM"], &programs(&guest)?);
    assert_eq!(guest.events()?, ["STOP", "RESUME"]);

    fs::create_dir_all(guest.folder().join("symbols/linux"))?;
    fs::write(guest.folder().join("symbols/linux/own.json"), run("profile", guest.name()).stdout)?;
    let dumped =
        vol(&guest, "vol", &format!("-s symbols -f {} linux.pslist", guest.dump_elf()?.display()));
    assert_has(&flat(&dumped), &["PID", "PPID", "COMM"], &programs(&guest)?);
    Ok(())
}

/// Each plugin that the manual says works must run to its end, and give rows unless it says that it gives none.
#[test]
#[ignore = "slow"]
fn the_manuals_table_of_plugins_holds() -> Result {
    let guest = boot(&Machine::new(Kernel::V6_1))?;
    guest.run("nc -l -p 7777 >/dev/null 2>&1 &")?;
    let (manual, mut count) = (fs::read_to_string(source("../docs/volatility.md"))?, 0);
    let module = plugin(&guest, "lsmod")[0]["Offset"].to_string();
    let mut wrong = Vec::new();
    for cells in manual.lines().map(|line| Vec::from_iter(line.split('|').map(str::trim))) {
        let has_rows = match cells.get(1) {
            Some(&"gives rows") => true,
            Some(&"runs, and has nothing to report") => false,
            _ => continue,
        };
        for words in cells[2].split('`').skip(1).step_by(2) {
            let words = words.replace("MODULE", &module);
            let outcome =
                vol(&guest, "exoscope-vol", &format!("--guest {} linux.{words}", guest.name()));
            let has_failed = outcome.status != Some(0) || outcome.stderr.contains("Traceback");
            if has_failed || flat(&outcome).is_empty() == has_rows {
                wrong.push(format!("{words}: {:.300} {}", outcome.stdout, outcome.stderr));
            }
            count += 1;
        }
    }
    assert!(count > 30 && wrong.is_empty(), "{}", wrong.join("\n"));
    Ok(())
}
