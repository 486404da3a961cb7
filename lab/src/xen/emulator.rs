//! The QEMU on which Xen runs. It is Debian 12's on every host, since under later ones PVH guests
//! do not boot.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::cache;
use crate::debian::{BASE_SUITE, Suite};

pub(super) fn files() -> Result<PathBuf> {
    let packages = ["qemu-system-x86", "qemu-system-common", "qemu-system-data", "seabios"];
    let unpack = |into: &Path| Suite::open(BASE_SUITE)?.unpack_with_libraries(&packages, into);
    cache::folder("qemu", unpack)
}

/// The command that runs it, with its own loader, libraries and firmware.
pub(super) fn command() -> Result<Command> {
    let root = files()?;
    let libraries = ["lib", "usr/lib"].map(|folder| root.join(folder).join("x86_64-linux-gnu"));
    let mut qemu = Command::new(libraries[0].join("ld-linux-x86-64.so.2"));
    qemu.arg("--library-path").arg(std::env::join_paths(&libraries)?);
    qemu.arg(root.join("usr/bin/qemu-system-x86_64"));
    qemu.env("QEMU_MODULE_DIR", libraries[1].join("qemu"));
    for firmware in ["usr/share/qemu", "usr/share/seabios"] {
        qemu.arg("-L").arg(root.join(firmware));
    }
    Ok(qemu)
}
