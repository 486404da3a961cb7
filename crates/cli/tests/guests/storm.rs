use exoscope::CheckName::{HiddenModule, HiddenProcess, Idt, SyscallTable};
use exoscope::{Event, Process, Watch, WatchOptions};
use exoscope_lab::{Kernel, MODULES, Machine, Ram};

use crate::support::{Result, on_each_kernel, run};

const NAMES: [&str; 6] = ["init", "workload", "storm", "true", "insmod", "rmmod"];
const COMMANDS: [&str; 5] =
    ["/bin/busybox sh /init", "workload storm", "true", "insmod /modules/", "rmmod nls_"];

/// Every sweep runs every check that compares lists.
fn weather(kernel: Kernel, ram: Ram, sweeps: u32) -> Result {
    let guest = Machine { cpus: 2, ram, ..Machine::new(kernel) }.boot()?;
    let mut options = WatchOptions::default();
    options.interval = std::time::Duration::ZERO;
    options.checks.only = vec![HiddenProcess, HiddenModule, SyscallTable, Idt];
    let mut watch = Watch::open(guest.name(), &options)?;
    while !watch.sweep()?.iter().any(|event| matches!(event, Event::Attached { .. })) {}
    guest.run("echo 4000000 >/proc/sys/kernel/pid_max; workload storm & workload storm & true")?;
    for module in &MODULES[1..3] {
        guest.run(&format!(
            "while :; do insmod /modules/{module}.ko; rmmod {module}; done & true"
        ))?;
    }

    let (mut started, mut loads, mut done) = (Vec::<Process>::new(), 0, 0);
    // However fast the sweeps are, they must meet a real storm.
    while done < sweeps || started.len() < 1000 || loads < 20 {
        assert!(
            done < 100 * sweeps,
            "the storm died: {} processes and {loads} modules",
            started.len()
        );
        for event in watch.sweep()? {
            match event {
                Event::ProcessStart { process, .. } => started.push(process),
                Event::ModuleLoad(module) => {
                    assert!(MODULES.iter().any(|name| module.name == *name), "{module:?}");
                    loads += 1;
                }
                Event::ProcessExit(_) | Event::ModuleUnload(_) => {}
                other => panic!("after {done} sweeps: {other:?}"),
            }
        }
        done += 1;
        if done % 2000 == 0 {
            let check = if done % 20_000 == 0 { "check" } else { "check --skip kernel-text" };
            for words in ["ps --threads", "modules", check] {
                run(&format!("{words} --json"), guest.name()).clean_rows();
            }
        }
    }

    // The guest cannot list what has exited, but it knows its pids, and what it may have run.
    let last_pid: u32 = guest.run("cat /proc/sys/kernel/ns_last_pid")?.parse()?;
    for process in &started {
        assert!(process.pid <= last_pid && process.tid <= last_pid, "{process:?}");
        assert!(process.ppid.is_some_and(|ppid| (1..process.pid).contains(&ppid)), "{process:?}");
        let command = process.command_line.clone().unwrap_or_default().to_string();
        let is_known = NAMES.iter().any(|name| process.name == *name)
            && (command.is_empty() || COMMANDS.iter().any(|start| command.starts_with(start)));
        assert!(is_known || process.kernel_thread && process.ppid == Some(2), "{process:?}");
    }
    println!(
        "{done} sweeps saw {} starts among {last_pid} pids, and {loads} modules",
        started.len()
    );
    Ok(())
}

#[test]
fn a_hundred_thousand_sweeps_of_shared_ram_find_nothing() -> Result {
    weather(Kernel::V6_1, Ram::File, 100_000)
}

#[test]
#[ignore = "slow"]
fn a_hundred_thousand_sweeps_of_private_ram_find_nothing() -> Result {
    weather(Kernel::V6_12_RT, Ram::Private, 100_000)
}

fn half_a_million_sweeps_find_nothing(kernel: Kernel) -> Result {
    weather(kernel, Ram::File, 400_000)?;
    weather(kernel, Ram::Private, 100_000)
}

on_each_kernel!(
    #[ignore = "slow"]
    half_a_million_sweeps_find_nothing
);
