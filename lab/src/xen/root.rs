//! dom0's whole file system: a lab guest's, with Xen's tools and what its guests boot.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::{Host, Processor, SHELL_PORT, release};
use crate::host::{output, script};
use crate::{Kernel, KernelFiles, initramfs};

/// In the order in which they load.
const MODULES: [&str; 12] = [
    "xen-privcmd",
    "xenfs",
    "xen-evtchn",
    "xen-gntdev",
    "xen-gntalloc",
    "xen-netback",
    "virtio_ring",
    "virtio",
    "virtio_pci_legacy_dev",
    "virtio_pci_modern_dev",
    "virtio_pci",
    "virtio_console",
];

pub(super) fn kernel() -> Result<KernelFiles> {
    Kernel::V6_1.files_with("xen-dom0", &MODULES)
}

/// Writes dom0's initramfs into `folder`.
pub(super) fn build(host: &Host, kernel: &KernelFiles, folder: &Path) -> Result<PathBuf> {
    let stage = tempfile::tempdir_in(folder)?;
    let root = stage.path();
    fs::write(root.join("dom0.sh"), include_str!("../../guest/dom0.sh"))?;
    fs::write(root.join("modules.order"), MODULES.join("\n") + "\n")?;
    fs::write(root.join("poke.c"), include_str!("../../guest/poke.c"))?;
    fs::create_dir(root.join("bin"))?;
    if host.processor == Processor::Intel {
        fs::write(root.join("ports.count"), SHELL_PORT.to_string())?;
        fs::write(root.join("ports.c"), include_str!("../../guest/ports.c"))?;
        fs::write(root.join("fixture.h"), include_str!("../../guest/fixture.h"))?;
    }
    for (program, name) in &host.programs {
        output(
            script(r#"strip "$1" -o "bin/$2""#)
                .arg(std::path::absolute(program)?)
                .arg(name)
                .current_dir(root),
        )?;
    }
    for guest_kernel in &host.kernels {
        let (files, into) = (guest_kernel.files()?, root.join("boot").join(guest_kernel.name));
        fs::create_dir_all(&into)?;
        initramfs::build(
            &files,
            &[&[guest_kernel.fixtures()?], &host.guest_files[..]].concat(),
            &into,
        )?;
        // Unpacking is slow under emulation, but the firmware of an HVM guest needs the packed form.
        fs::copy(&files.vmlinux, into.join("vmlinux"))?;
        if host.with_hvm {
            fs::copy(&files.vmlinuz, into.join("vmlinuz"))?;
        }
    }
    let mut install = script(include_str!("../../guest/install-dom0.sh"));
    install.arg(host.release.version).arg(release::c_library()?);
    install.arg(host.release.files()?.join("packages"));
    install.args(host.with_hvm.then(|| host.release.device_model()).transpose()?);
    output(install.current_dir(root))?;
    let entries = fs::read_dir(root)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    initramfs::build(kernel, &[&entries[..], &host.files].concat(), folder)
}
