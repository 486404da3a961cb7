//! Bochs, which emulates Intel's virtualization with its single steps and views of memory.

mod disc;
mod kernel;
pub(super) mod packages;
mod ports;

use std::fs::{self, File};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use tempfile::TempDir;

use self::ports::Ports;
use super::{Boot, SHELL_PORT};
use crate::host::output;
use crate::{Lines, Shell, launch};

/// Only a failure waits this long: a command that stops its guest at every call takes minutes.
pub(super) const PATIENCE: Duration = Duration::from_secs(20 * 60);

/// A Bochs that runs. Dropping it ends it and removes its files.
pub(super) struct Bochs {
    process: Child,
    ports: Ports,
    pub(super) shell: Shell,
    folder: TempDir,
}

impl Bochs {
    /// Starts it. It ends with the calling thread.
    pub(super) fn start(program: &Path, boot: &Boot, rate: u32, folder: TempDir) -> Result<Self> {
        let dir = folder.path();
        disc::build(boot, dir)?;
        fs::write(dir.join("bochsrc"), settings(boot.mib, rate)?)?;
        output(Command::new("mkfifo").arg(dir.join("serial")))?;
        let serial_line = File::options().read(true).write(true).open(dir.join("serial"))?;
        let mut bochs = Command::new(program);
        bochs.args(["-q", "-f", "bochsrc"]).current_dir(dir);
        bochs.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(File::create(dir.join("stderr"))?);
        launch::tie_to_thread(&mut bochs);
        let mut process = bochs.spawn().context("cannot run Bochs")?;
        let ports = Ports::new(serial_line, process.stdout.take().context("Bochs has no output")?);
        let stream = ports.connect(SHELL_PORT)?;
        let lines = Lines::new(stream.try_clone()?).with_patience(PATIENCE);
        Ok(Self { process, ports, shell: Shell::new(stream, lines, dir), folder })
    }

    pub(super) fn connect(&self, port: usize) -> Result<UnixStream> {
        self.ports.connect(port)
    }

    pub(super) fn folder(&self) -> &Path {
        self.folder.path()
    }
}

impl Drop for Bochs {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn settings(mib: u64, rate: u32) -> Result<String> {
    let firmware = packages::files()?.join("usr/share");
    let firmware = firmware.display();
    Ok(format!(
        r#"memory: guest={mib}, host={mib}
cpu: model=corei7_skylake_x, count=1, ips={rate}, reset_on_triple_fault=0, ignore_bad_msrs=1
clock: sync=none, time0=utc
romimage: file="{firmware}/bochs/BIOS-bochs-latest", options=fastboot
vgaromimage: file="{firmware}/vgabios/vgabios.bin"
display_library: nogui
speaker: enabled=0
ata0-master: type=cdrom, path=boot.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=term, dev=serial
com2: enabled=1, mode=file, dev=console
port_e9_hack: enabled=1
log: -
panic: action=fatal
error: action=report, cpu0=ignore
info: action=ignore
"#
    ))
}
