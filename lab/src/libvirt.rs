//! The host's libvirtd, as the system's daemon. It covers the folders that it writes to, so the caller
//! must be root, in a namespace of processes and mounts of its own.

use std::fs;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::host::{output, script};
use crate::{IN_NAMESPACE, Kernel, Lines, Shell, initramfs, launch};

const FOLDER: &str = "/run/lab";

/// A daemon that runs. Its guests end with the namespace.
pub struct Libvirt {
    process: Child,
    _log: Lines,
}

impl Libvirt {
    /// Starts it, with QEMU under a user of its own if the namespace has more than one.
    pub fn start() -> Result<Self> {
        ensure!(std::env::var_os(IN_NAMESPACE).is_some(), "libvirtd needs a namespace of its own");
        let prepare = r#"mount -t tmpfs lab /run
            mkdir -m 777 "$1" "$1/settings"
            id=64055
            chown $id "$1/settings" 2>/dev/null || id=0
            cp -a /etc "$1/etc" 2>/dev/null || true
            sed -i '/^libvirt-qemu:/d' "$1/etc/passwd" "$1/etc/group"
            echo "libvirt-qemu:x:$id:$id::/:/bin/false" >>"$1/etc/passwd"
            echo "libvirt-qemu:x:$id:" >>"$1/etc/group"
            rm -rf "$1/etc/libvirt"
            mkdir "$1/etc/libvirt"
            printf '%s\n' 'security_driver = "none"' 'stdio_handler = "file"' 'cgroup_controllers = []' \
                'namespaces = []' 'remember_owner = 0' >"$1/etc/libvirt/qemu.conf"
            printf '%s\n' 'auth_unix_ro = "none"' 'auth_unix_rw = "none"' \
                'log_outputs = "2:stderr"' 'log_filters = "2:rpc.netdaemon 3:*"' >"$1/etc/libvirt/libvirtd.conf"
            mount --bind "$1/etc" /etc
            for folder in /var/lib /var/log /var/cache /sys/fs/cgroup; do mount -t tmpfs -o mode=755 lab $folder; done"#;
        output(script(prepare).arg(FOLDER))?;
        // It tells systemd once it listens.
        let notices = std::os::unix::net::UnixDatagram::bind(Path::new(FOLDER).join("notices"))?;
        notices.set_read_timeout(Some(crate::lines::PATIENCE))?;
        let mut daemon = Command::new("/usr/sbin/libvirtd");
        launch::tie_to_thread(&mut daemon);
        daemon.env("NOTIFY_SOCKET", format!("{FOLDER}/notices")).stderr(Stdio::piped());
        let mut process = daemon.spawn().context("cannot run libvirtd; `make test` installs it")?;
        let log = Lines::new(process.stderr.take().context("libvirtd has no output")?);
        notices
            .recv(&mut [0; 64])
            .with_context(|| format!("libvirtd does not start: {:?}", log.rest()))?;
        Ok(Self { process, _log: log })
    }

    /// Runs `virsh`, and returns what it printed.
    pub fn virsh(&self, words: &[&str]) -> Result<String> {
        output(Command::new("virsh").args(["--connect", "qemu:///system"]).args(words))
    }

    /// Starts a domain of 384 MiB, with room for more, and waits for its shell.
    pub fn boot(&self, name: &str, kernel: Kernel) -> Result<Shell> {
        let (files, folder) = (kernel.files()?, Path::new(FOLDER));
        fs::copy(&files.vmlinuz, folder.join("vmlinuz"))?;
        initramfs::build(&files, &[], folder)?;
        let description = format!(
            r#"<domain type="qemu"><name>{name}</name>
            <maxMemory slots="2" unit="MiB">1024</maxMemory><memory unit="MiB">384</memory>
            <cpu><numa><cell cpus="0" memory="384" unit="MiB"/></numa></cpu><features><acpi/></features>
            <os><type arch="x86_64" machine="q35">hvm</type>
            <kernel>{FOLDER}/vmlinuz</kernel><initrd>{FOLDER}/initramfs</initrd>
            <cmdline>console=ttyS1 quiet cryptomgr.notests no_timer_check mitigations=off</cmdline></os>
            <devices><serial type="unix"><source mode="bind" path="{FOLDER}/shell"/></serial>
            <serial type="file"><source path="{FOLDER}/console"/></serial>
            <controller type="usb" model="none"/><memballoon model="none"/></devices></domain>"#
        );
        fs::write(folder.join("domain.xml"), description)?;
        self.virsh(&["create", "--paused", &format!("{FOLDER}/domain.xml")])?;
        let port = UnixStream::connect(folder.join("shell"))?;
        let shell = Shell::new(port.try_clone()?, Lines::new(port), folder);
        self.virsh(&["resume", name])?;
        shell.wait_for_shell().map(|()| shell)
    }

    /// Gives a domain a DIMM.
    pub fn plug(&self, name: &str, mib: u64) -> Result<()> {
        let path = format!("{FOLDER}/dimm.xml");
        fs::write(
            &path,
            format!(
                r#"<memory model="dimm"><target><size unit="MiB">{mib}</size><node>0</node></target></memory>"#
            ),
        )?;
        self.virsh(&["attach-device", name, &path]).map(drop)
    }
}

impl Drop for Libvirt {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
