//! Boots a guest, watches it, tampers with it, and shows what exoscope reports.

use std::path::Path;
use std::process::{Child, Command, ExitCode, Stdio};

use anyhow::{Context, Result, ensure};
use exoscope_lab::{Guest, Kernel, Lines, Machine, ProcessTable, has_kvm};

/// `swapoff`, which the guest never calls.
const SYSCALL: u64 = 168;

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<()> {
    let exoscope = std::env::args_os().nth(1).context("give the path of the exoscope program")?;
    let how = if has_kvm() { "with KVM" } else { "emulated, since this host offers no KVM" };
    say(&format!("Booting Debian's Linux {} under QEMU ({how}).", Kernel::V6_12.name));
    let guest = Machine::new(Kernel::V6_12).boot()?;
    let memory = guest.memory()?;
    memory.look_up(&["init_task", "init_pid_ns", "sys_call_table", "__x64_sys_getpid"])?;

    say("Watching it from the host. Nothing is installed in it, and it is never paused.");
    println!("host$ exoscope watch {}", guest.name());
    let watch = Watch::start(exoscope.as_ref(), &guest)?;
    watch.show_until(&["attached"])?;

    say("Processes and modules come and go.");
    show(&guest, "sleep 0.3; insmod /modules/dummy.ko; sleep 0.2; rmmod dummy")?;
    watch.show_until(&["module-unload"])?;
    let pid = guest.start_idle("backdoor")?;
    watch.show_until(&["(backdoor)"])?;
    let list = "ps -o pid,comm | grep -e PID -e init -e backdoor";
    ensure!(show(&guest, list)?.contains("backdoor"), "the guest does not list the process");

    say(&format!(
        "The lab edits the guest's memory: it hides process {pid}, and redirects a system call."
    ));
    memory.hide_process(pid, &[ProcessTable::TaskList, ProcessTable::PidTable])?;
    memory.redirect_syscall(SYSCALL, memory.symbol("__x64_sys_getpid")?)?;
    say("The guest's own ps no longer shows it.");
    ensure!(!show(&guest, list)?.contains("backdoor"), "the guest still lists the process");
    say("exoscope reports both.");
    watch.show_until(&["hidden-process", "syscall-table", "technique", "technique"])?;

    drop((watch, memory));
    drop(guest);
    say("Done. The guest is gone. For your own guests, start with: exoscope vms");
    Ok(())
}

fn say(words: &str) {
    println!("\n== {words}");
}

fn show(guest: &Guest, line: &str) -> Result<String> {
    println!("guest# {line}");
    let output = guest.run(line)?;
    output.lines().for_each(|line| println!("{line}"));
    Ok(output)
}

struct Watch {
    child: Child,
    lines: Lines,
}

impl Watch {
    fn start(exoscope: &Path, guest: &Guest) -> Result<Self> {
        let mut child =
            Command::new(exoscope).args(["watch", guest.name()]).stdout(Stdio::piped()).spawn()?;
        let lines = Lines::new(child.stdout.take().context("exoscope has no output")?);
        Ok(Self { child, lines })
    }

    /// Shows its output until each of these words has been on a line of its own.
    fn show_until(&self, words: &[&str]) -> Result<()> {
        let mut awaited = words.to_vec();
        let show = |line: &str| {
            println!("{line}");
            if let Some(index) = awaited.iter().position(|word| line.contains(word)) {
                awaited.remove(index);
            }
            awaited.is_empty()
        };
        self.lines.until(show).map(drop)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
