//! Boots a guest, watches it, tampers with it, and shows what exoscope reports.
//!
//! Its arguments are the path of exoscope, and `xen` for a guest of Xen's.

use std::ffi::OsStr;
use std::process::{Child, Command, ExitCode, Stdio};

use anyhow::{Context, Result, ensure};
use exoscope_lab::xen::{Config, GuestType, Host, Release};
use exoscope_lab::{Kernel, KernelMemory, Lines, Machine, ProcessTable, Shell, Words, has_kvm};

/// `swapoff`, which the guest never calls.
const SYSCALL: u64 = 168;
const OTHER_HANDLER: &str = "__x64_sys_getpid";
const KERNEL: Kernel = Kernel::V6_12;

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
    if std::env::args().nth(2).as_deref() == Some("xen") {
        on_xen(&exoscope)?
    } else {
        on_qemu(&exoscope)?
    }
    say("Done. The guest is gone. For your own guests, start with: exoscope vms");
    Ok(())
}

fn on_qemu(exoscope: &OsStr) -> Result<()> {
    let how = if has_kvm() { "with KVM" } else { "emulated, since this host offers no KVM" };
    say(&format!("Booting Debian's Linux {} under QEMU ({how}).", KERNEL.name));
    let guest = Machine::new(KERNEL).boot()?;
    let memory = guest.memory()?;
    memory.prepare_marks(&[OTHER_HANDLER])?;

    say("Watching it from the host. Nothing is installed in it, and it is never paused.");
    println!("host$ exoscope watch {}", guest.name());
    let mut watch = Command::new(exoscope);
    let mut watch = Running(watch.args(["watch", guest.name()]).stdout(Stdio::piped()).spawn()?);
    tamper(&guest, &memory, &Lines::new(watch.0.stdout.take().context("exoscope has no output")?))
}

fn on_xen(exoscope: &OsStr) -> Result<()> {
    let release = Release::V4_17;
    say(&format!("Booting Xen {} and its dom0, on an emulated machine.", release.version));
    let dom0 = Host::new(release, KERNEL, exoscope).boot()?;
    say(&format!("Booting Debian's Linux {} as a PVH guest.", KERNEL.name));
    let guest =
        dom0.create(&Config { name: "web-1".into(), ..Config::new(GuestType::Pvh, KERNEL) })?;
    let memory = guest.memory()?;
    memory.prepare_marks(&[OTHER_HANDLER])?;
    show("dom0", &dom0, "exoscope vms")?;

    say("Watching it from dom0. Nothing is installed in it, and once attached it is never paused.");
    let command = format!("exoscope watch xen:{}", guest.name());
    println!("dom0# {command}");
    let (_watch, lines) = dom0.spawn(&command)?;
    tamper(&guest, &memory, &lines)
}

fn tamper(guest: &Shell, memory: &KernelMemory<'_, impl Words>, watch: &Lines) -> Result<()> {
    show_until(watch, &["attached"])?;

    say("Processes and modules come and go.");
    show("guest", guest, "sleep 0.3; insmod /modules/dummy.ko; sleep 0.2; rmmod dummy")?;
    show_until(watch, &["module-unload"])?;
    let pid = guest.start_idle("backdoor")?;
    show_until(watch, &["(backdoor)"])?;
    let list = "ps -o pid,comm | grep -e PID -e init -e backdoor";
    ensure!(
        show("guest", guest, list)?.contains("backdoor"),
        "the guest does not list the process"
    );

    say(&format!(
        "The lab edits the guest's memory: it hides process {pid}, and redirects a system call."
    ));
    memory.hide_process(pid, &[ProcessTable::TaskList, ProcessTable::PidTable])?;
    memory.redirect_syscall(SYSCALL, memory.symbol(OTHER_HANDLER)?)?;
    say("The guest's own ps no longer shows it.");
    ensure!(!show("guest", guest, list)?.contains("backdoor"), "the guest still lists the process");
    say("exoscope reports both.");
    show_until(watch, &["hidden-process", "syscall-table", "technique", "technique"])
}

fn say(words: &str) {
    println!("\n== {words}");
}

fn show(prompt: &str, shell: &Shell, line: &str) -> Result<String> {
    println!("{prompt}# {line}");
    let output = shell.run(line)?;
    output.lines().for_each(|line| println!("{line}"));
    Ok(output)
}

/// Shows the watch's output until each of these words has been on a line of its own.
fn show_until(watch: &Lines, words: &[&str]) -> Result<()> {
    let mut awaited = words.to_vec();
    let show = |line: &str| {
        println!("{line}");
        if let Some(index) = awaited.iter().position(|word| line.contains(word)) {
            awaited.remove(index);
        }
        awaited.is_empty()
    };
    watch.until(show).map(drop)
}

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
