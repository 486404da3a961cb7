//! Debian with systemd and QEMU, in a container that forgets what is written to it. It needs root.

use std::fs;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::debian::Suite;
use crate::host::output;
use crate::lines::PATIENCE;
use crate::{Kernel, cache, initramfs, launch};

const SUITE: &str = "trixie";
const PACKAGES: &str = "systemd,dbus,procps,adduser,man-db,qemu-system-x86";

/// A system that has booted. Dropping it ends it.
pub struct Container {
    nspawn: Child,
    init: String,
    folder: TempDir,
}

impl Container {
    /// In `/lab` it has these files, and a guest's `vmlinuz` and `initramfs`.
    pub fn boot(kernel: Kernel, files: &[&Path]) -> Result<Self> {
        let root = cache::folder(&cache::name_for("container", (SUITE, PACKAGES)), |into| {
            let mut build = Command::new("mmdebstrap");
            build.args([
                "--quiet",
                "--variant=apt",
                "--dpkgopt=force-unsafe-io",
                "--include",
                PACKAGES,
                SUITE,
            ]);
            build.arg(r#"--aptopt=APT::Sandbox::User "root""#);
            output(build.arg(into.join("root")).arg(Suite::open(SUITE)?.source)).map(drop)
        })?;
        let (folder, kernel) = (launch::folder()?, kernel.files()?);
        let (dir, lab) = (folder.path(), folder.path().join("lab"));
        fs::create_dir(&lab)?;
        initramfs::build(&kernel, &[], &lab)?;
        output(Command::new("cp").args(files).arg(&kernel.vmlinuz).arg(&lab))?;
        output(Command::new("cp").arg("-a").arg(root.join("root")).arg(dir))?;
        let notices = UnixDatagram::bind(dir.join("notices"))?;
        notices.set_read_timeout(Some(PATIENCE))?;
        let mut nspawn = Command::new("systemd-nspawn");
        nspawn.args([
            "--boot",
            "--register=no",
            "--keep-unit",
            "--private-network",
            "--notify-ready=yes",
        ]);
        nspawn.args([
            "--quiet",
            "--console=passive",
            "--capability=CAP_IPC_LOCK",
            "--link-journal=no",
            "--resolv-conf=off",
        ]);
        nspawn
            .arg(format!("--bind-ro={}:/lab", lab.display()))
            .arg("--directory")
            .arg(dir.join("root"));
        launch::tie_to_thread(&mut nspawn);
        nspawn
            .env("NOTIFY_SOCKET", dir.join("notices"))
            .env("SYSTEMD_NSPAWN_UNIFIED_HIERARCHY", "1");
        let nspawn = nspawn
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(fs::File::create(dir.join("log"))?)
            .spawn()
            .context("cannot run systemd-nspawn; `make test-slow` installs it")?;
        let mut container = Self { nspawn, init: String::new(), folder };
        loop {
            let mut notice = [0; 1024];
            let log =
                || fs::read_to_string(container.folder.path().join("log")).unwrap_or_default();
            let len = notices
                .recv(&mut notice)
                .with_context(|| format!("the container does not boot: {}", log()))?;
            let notice = String::from_utf8_lossy(&notice[..len]);
            let init = notice.lines().find_map(|line| line.strip_prefix("X_NSPAWN_LEADER_PID="));
            container.init = init.unwrap_or(&container.init).to_owned();
            if notice.contains("READY=1") {
                return Ok(container);
            }
        }
    }

    /// Runs a line of shell as root, and returns its output if it succeeds.
    pub fn run(&self, line: &str) -> Result<String> {
        let mut enter = Command::new("nsenter");
        enter.args(["--all", "--target", &self.init, "bash", "-euo", "pipefail", "-c", line]);
        Ok(output(&mut enter).with_context(|| line.to_owned())?.trim_end().to_owned())
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        if let Some(init) = self.init.parse().ok().and_then(Pid::from_raw) {
            let _ = kill_process(init, Signal::KILL);
        } else {
            let _ = self.nspawn.kill();
        }
        let _ = self.nspawn.wait();
    }
}
