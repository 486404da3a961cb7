//! A running guest: its shell and its monitor.

use std::cell::RefCell;

use std::ops::Deref;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Child;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::kernel::KernelFiles;
use crate::lines::Lines;
use crate::qmp::Qmp;
use crate::shell::Shell;

/// A guest that the lab started. Dropping it ends QEMU and removes its files.
pub struct Guest {
    name: String,
    qemu: Child,
    pub(crate) shell: Shell,
    qmp: RefCell<Qmp>,
    folder: TempDir,
    kernel: Option<KernelFiles>,
}

impl Guest {
    pub(crate) fn new(
        name: String,
        mut qemu: Child,
        monitor: UnixStream,
        folder: TempDir,
        kernel: Option<KernelFiles>,
    ) -> Result<Self> {
        let input = qemu.stdin.take().context("QEMU has no input")?;
        let output = Lines::new(qemu.stdout.take().context("QEMU has no output")?);
        let shell = Shell::new(input, output, folder.path());
        let qmp = Qmp::new(monitor).with_context(|| shell.diagnosis())?.into();
        Ok(Self { name, qemu, shell, qmp, folder, kernel })
    }

    /// QEMU's `-name`, which no other guest on the host has.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// QEMU's process id.
    pub fn pid(&self) -> u32 {
        self.qemu.id()
    }

    /// A folder that goes when the guest does.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// The socket of [`Monitor::Free`](crate::Monitor::Free).
    pub fn qmp_socket(&self) -> PathBuf {
        self.folder().join("qmp")
    }

    /// The file of [`Ram::File`](crate::Ram::File).
    pub fn ram_file(&self) -> PathBuf {
        self.folder().join("ram")
    }

    /// The files of the kernel that it boots.
    pub fn kernel(&self) -> Result<&KernelFiles> {
        self.kernel.as_ref().context("this guest has no kernel")
    }

    /// Has the kernel restart the machine, and waits for the next shell.
    pub fn reboot(&self) -> Result<()> {
        self.exchange("reboot -f", "@@ready").map(drop)
    }

    /// Has the kernel boot `/vmlinuz` in its own place, with no reset, and waits for the next shell.
    pub fn kexec(&self) -> Result<()> {
        self.run("cd / && (find init bin modules; echo dev; echo proc; echo sys; echo tmp) | cpio -o -H newc >/tmp/next")?;
        self.exchange(r#"kexec /vmlinuz /tmp/next "$(cat /proc/cmdline)""#, "@@ready").map(drop)
    }

    /// Crashes the kernel, and waits for the shell of the one that it had loaded for that case, which
    /// is `/vmlinuz` with these folders of the first one's.
    pub fn crash_into_kdump(&self, folders: &str) -> Result<()> {
        self.run(&format!("cd / && (find init bin {folders}; echo dev; echo proc; echo sys; echo tmp) | cpio -o -H newc >/tmp/next"))?;
        self.run(
            r#"kexec /vmlinuz /tmp/next "$(cat /proc/cmdline) nr_cpus=1 reset_devices" crash"#,
        )?;
        self.exchange("echo c >/proc/sysrq-trigger", "@@ready").map(drop)
    }

    /// Resets the machine with no warning to the kernel, and waits for the next shell.
    pub fn reset(&self) -> Result<()> {
        self.qmp("system_reset", json!({}))?;
        self.wait_for_shell()
    }

    /// Ends QEMU at once, and leaves its files.
    pub fn kill(&mut self) -> Result<()> {
        self.qemu.kill()?;
        self.qemu.wait()?;
        Ok(())
    }

    /// Runs a QMP command.
    pub fn qmp(&self, command: &str, arguments: Value) -> Result<Value> {
        self.qmp.borrow_mut().execute(command, arguments)
    }

    /// Runs a command of the human monitor.
    pub fn hmp(&self, line: &str) -> Result<String> {
        let reply = self.qmp("human-monitor-command", json!({"command-line": line}))?;
        Ok(reply.as_str().unwrap_or_default().trim().to_owned())
    }

    /// The names of all the events that QEMU has sent.
    pub fn events(&self) -> Result<Vec<String>> {
        self.qmp("query-status", json!({}))?;
        Ok(self.qmp.borrow().events.clone())
    }

    /// Has QEMU write an ELF dump.
    pub fn dump_elf(&self) -> Result<PathBuf> {
        self.dump_as("elf")
    }

    /// Has QEMU write the first `mib` of physical addresses as a raw image.
    pub fn dump_raw(&self, mib: u64) -> Result<PathBuf> {
        let path = self.folder().join("raw");
        self.qmp("stop", json!({}))?;
        self.qmp("pmemsave", json!({"val": 0, "size": mib << 20, "filename": path}))?;
        self.qmp("cont", json!({}))?;
        Ok(path)
    }
}

impl Deref for Guest {
    type Target = Shell;

    fn deref(&self) -> &Shell {
        &self.shell
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        let _ = self.kill();
    }
}
