//! Guests for dirty-page tracking: libooh and its module, CRIU, Boehm's collector, and the programs in
//! `guest/ooh` that test and measure them.

mod builds;
mod switches;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::TempDir;

pub use self::switches::Switches;
use crate::host::{output, script};
use crate::xen::{Dom0, Host, Job, Release, release};
use crate::{Kernel, Lines, launch};

/// A line of shell that gives a guest swap, huge pages of both kinds, pages that merge, and the loopback
/// interface that CRIU wants.
pub const PREPARE_MEMORY: &str = "insmod /drivers/brd.ko rd_nr=1 rd_size=32768 && mkswap /dev/ram0 && \
    swapon /dev/ram0 && mount -t tmpfs tmpfs /tmp && echo 2 >/proc/sys/vm/nr_hugepages && cd /sys/kernel/mm && \
    { [ ! -d transparent_hugepage ] || echo madvise >transparent_hugepage/enabled; } && \
    echo 200 >ksm/sleep_millisecs && echo 1 >ksm/run && cd / && \
    ip link set lo up";

const SWAP_DRIVER: &str = "brd";

/// The files of such a guest, for one kernel. They go when this does.
pub struct Kit {
    kernel: Kernel,
    command: PathBuf,
    folder: TempDir,
}

impl Kit {
    /// Takes libooh from beside the command `exoscope-ooh`, as Cargo has built them.
    pub fn new(command: impl AsRef<Path>, kernel: Kernel) -> Result<Self> {
        let (command, folder) = (std::path::absolute(command)?, launch::folder()?);
        let (prefix, root) = (folder.path().join("prefix"), folder.path().join("root"));
        // With a root named, the host's own list of libraries is left alone.
        let mut install = script(r#"DESTDIR=/ PREFIX=$3 "$1" "$2""#);
        output(
            install
                .arg(builds::product().join("install.sh"))
                .arg(command.parent().context("no folder")?)
                .arg(&prefix),
        )?;
        let collector = builds::collector()?;
        let libraries = [prefix.join("lib"), collector.join("usr/lib/x86_64-linux-gnu")];
        fs::create_dir_all(root.join("bin"))?;
        let mut copy = script(include_str!("../../guest/ooh/install.sh"));
        copy.arg(release::c_library()?)
            .arg(std::env::join_paths(libraries)?)
            .arg(prefix.join("bin"));
        copy.arg(builds::programs(&prefix, &collector)?).arg(builds::criu(&prefix)?);
        output(copy.current_dir(&root))?;
        Ok(Self { kernel, command, folder })
    }

    /// For a guest's root. The modules are `ooh.ko` and `epml.ko` in `/fixtures`, from Linux 6.1.
    pub fn files(&self) -> Result<Vec<PathBuf>> {
        let mut files = Vec::from(
            ["bin", "lib", "lib64"].map(|name| self.folder.path().join("root").join(name)),
        );
        files.push(self.kernel.drivers_named(SWAP_DRIVER)?);
        files.extend(
            (self.kernel != Kernel::V5_10).then(|| builds::modules(self.kernel)).transpose()?,
        );
        Ok(files)
    }

    /// A host whose dom0 has the command, and whose guests have the files.
    pub fn host(&self, release: Release) -> Result<Host> {
        let programs = vec![(self.command.clone(), "exoscope-ooh")];
        Ok(Host { programs, guest_files: self.files()?, ..Host::new(release, self.kernel, "") })
    }
}

/// Fetches all that a kit for Linux 6.12 needs, unless the cache has it.
pub fn fetch() -> Result<()> {
    Kernel::V6_12.drivers_named(SWAP_DRIVER)?;
    builds::criu_source()?;
    builds::collector().map(drop)
}

/// Starts the service with these arguments, and waits until it serves so many guests.
pub fn serve<'a>(dom0: &'a Dom0, arguments: &str, guests: usize) -> Result<(Job<'a>, Lines)> {
    let (job, lines) = dom0.spawn(&format!("exoscope-ooh serve {arguments}"))?;
    for _ in 0..guests {
        let said =
            lines.until(|line| line.contains(": serving domain") || line.starts_with("@@exit"))?;
        anyhow::ensure!(!said.concat().contains("@@exit"), "the service ended: {said:?}");
    }
    Ok((job, lines))
}
