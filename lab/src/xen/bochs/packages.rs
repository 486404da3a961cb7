//! Debian 13's Bochs, and what makes a CD for it.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::cache;
use crate::debian::Suite;

pub(in crate::xen) fn files() -> Result<PathBuf> {
    cache::folder("bochs", |into: &Path| {
        eprintln!("Fetching Bochs into {}", cache::root()?.display());
        let suite = Suite::open("trixie")?;
        suite.unpack_with_libraries(&["bochs", "bochs-term", "xorriso"], into)?;
        ["bochsbios", "vgabios", "ncurses-base", "isolinux", "syslinux-common"]
            .iter()
            .try_for_each(|package| suite.unpack(package, &["./usr/*"], into))
    })
}

/// The command that runs one of their programs, with its own loader and libraries.
pub(super) fn command(program: &str) -> Result<Command> {
    let root = files()?;
    let libraries = root.join("usr/lib/x86_64-linux-gnu");
    let mut command = Command::new(libraries.join("ld-linux-x86-64.so.2"));
    command.arg("--library-path").arg(&libraries).arg(root.join("usr/bin").join(program));
    command.env("LTDL_LIBRARY_PATH", libraries.join("bochs/plugins"));
    command.env("TERMINFO", root.join("usr/share/terminfo")).env("TERM", "vt100");
    Ok(command)
}
