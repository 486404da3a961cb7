//! The builds of QEMU that the lab runs.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::cache;
use crate::debian::{BASE_SUITE, Suite, unpacked_program};

/// Which QEMU runs a machine. One that is fetched runs under a loader's name, so that only its QMP
/// socket leads to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QemuBuild {
    /// The one that is installed.
    Installed,
    /// Debian 12's, which is 7.2.
    Debian12,
    /// The one among Debian 13's backports.
    Newest,
}

impl QemuBuild {
    /// Fetches it, unless the host or the cache has it.
    pub fn files(self) -> Result<Option<PathBuf>> {
        let (name, suite) = match self {
            Self::Installed => return Ok(None),
            Self::Debian12 => ("qemu", BASE_SUITE),
            Self::Newest => ("qemu-newest", "trixie-backports"),
        };
        let packages = ["qemu-system-x86", "qemu-system-common", "qemu-system-data", "seabios"];
        let unpack = |into: &Path| Suite::open(suite)?.unpack_with_libraries(&packages, into);
        cache::folder(name, unpack).map(Some)
    }

    /// The command that runs it. One that was fetched has its own loader, libraries and firmware.
    pub(crate) fn command(self, target: &str) -> Result<Command> {
        let program = format!("qemu-system-{target}");
        let Some(root) = self.files()? else { return Ok(Command::new(program)) };
        let mut qemu = unpacked_program(&root, &format!("usr/bin/{program}"))?;
        qemu.env("QEMU_MODULE_DIR", root.join("usr/lib/x86_64-linux-gnu/qemu"));
        for firmware in ["usr/share/qemu", "usr/share/seabios"] {
            qemu.arg("-L").arg(root.join(firmware));
        }
        Ok(qemu)
    }
}
