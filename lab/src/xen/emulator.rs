//! The QEMU on which Xen runs. It is Debian 12's on every host, since under later ones PVH guests
//! do not boot.

use anyhow::Result;
use tempfile::TempDir;

use super::{Boot, PORTS, SHELL_PORT};
use crate::{Guest, QemuBuild, launch};

pub(super) const BUILD: QemuBuild = QemuBuild::Debian12;
/// With SMAP dom0 crashes at its entry, and with RDTSCP a PVH guest does.
const CPU: &str = "max,-smap,-rdtscp";

/// Starts it. It ends with the calling thread.
pub(super) fn start(boot: Boot, cpus: u32, folder: TempDir) -> Result<Guest> {
    let mut qemu = BUILD.command("x86_64")?;
    let name = launch::name(&mut qemu);
    let dir = folder.path().display();
    let accelerator = if cpus == 1 { "tcg,thread=single" } else { "tcg,thread=multi" };
    qemu.args(["-machine", "q35", "-accel", accelerator, "-cpu", CPU, "-no-reboot"]);
    qemu.args(["-smp", &cpus.to_string(), "-m", &format!("{}M", boot.mib)]);
    qemu.args(["-serial", "null", "-serial", &format!("file:{dir}/console")]);
    qemu.args(["-device", "virtio-serial-pci", "-chardev", "stdio,id=shell"]);
    qemu.args(["-device", &format!("virtserialport,chardev=shell,nr={SHELL_PORT}")]);
    for port in 1..=PORTS {
        let socket = format!("socket,id=port{port},path={dir}/port{port},server=on,wait=off");
        qemu.args(["-chardev", &socket]);
        qemu.args(["-device", &format!("virtserialport,chardev=port{port},nr={port}")]);
    }
    qemu.arg("-kernel").arg(&boot.xen).args(["-append", &boot.xen_arguments]);
    let (linux, initramfs) = (boot.kernel.vmlinux.display(), boot.initramfs.display());
    qemu.arg("-initrd").arg(format!("{linux} {},{initramfs}", boot.linux_arguments));
    launch::start(qemu, name, folder, Some(boot.kernel))
}
