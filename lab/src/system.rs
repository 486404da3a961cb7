//! A whole Debian system, with systemd and sshd, that boots from a disk.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;

use crate::debian::Suite;
use crate::host::{output, script};
use crate::{Guest, Kernel, Machine, Ram, cache, launch};

const SUITE: &str = "trixie";
const BUILD: &str = include_str!("../guest/build-debian.sh");
const SHELL: &str = include_str!("../guest/debian-shell.sh");
const WORK: &str = include_str!("../guest/debian-work.sh");

/// Debian 13, on its own kernel.
pub struct System {
    folder: PathBuf,
}

impl System {
    /// Builds it, unless the cache has it.
    pub fn get() -> Result<Self> {
        let folder = cache::folder(&cache::name_for("debian", (SUITE, BUILD, SHELL)), |into| {
            eprintln!("Building a Debian system in {}", cache::root()?.display());
            let source = Suite::open(SUITE)?.source;
            output(script(BUILD).args([SUITE, &source, SHELL]).current_dir(into)).map(drop)
        })?;
        Ok(Self { folder })
    }

    /// The file of the kernel that it boots.
    pub fn vmlinuz(&self) -> PathBuf {
        self.folder.join("vmlinuz")
    }

    /// Boots it on two vCPUs, and waits until systemd has started everything. Its disk forgets
    /// what is written. Its shell is bash, and has the command `work` of `debian-work.sh`.
    pub fn boot(&self) -> Result<Guest> {
        let machine = Machine {
            cpus: 2,
            mib: 1024,
            ram: Ram::Memfd,
            // Nobody is at the console, and the disk needs none of the chores of a first boot. At a new
            // address, a program must be translated anew, which makes emulation five times slower.
            kernel_arguments: "root=/dev/vda rw norandmaps systemd.getty_auto=no systemd.ssh_auto=no \
                systemd.condition_first_boot=no systemd.condition_needs_update=no",
            ..Machine::new(Kernel::V6_12)
        };
        let (mut qemu, name, folder) = machine.hardware()?;
        machine.load(&mut qemu, &self.vmlinuz(), &self.folder.join("initrd"));
        let (disk, work) = (self.folder.join("disk"), folder.path().join("work"));
        qemu.args(["-drive", &format!("file={},format=raw,if=virtio,snapshot=on", disk.display())]);
        qemu.args(["-device", "virtio-rng-pci"]);
        // It comes by the firmware's files, so that a change to it needs no new disk.
        fs::write(&work, WORK)?;
        qemu.args(["-fw_cfg", &format!("name=opt/work,file={}", work.display())]);
        let mut guest = launch::start(qemu, name, folder, None)?;
        guest.shell.output.patience *= 4;
        guest.wait_for_shell()?;
        guest.run("modprobe qemu_fw_cfg && install /sys/firmware/qemu_fw_cfg/by_name/opt/work/raw /usr/local/bin/work")?;
        Ok(guest)
    }
}
