//! Debian 13's Bochs, and what makes a CD for it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::cache;
use crate::debian::Suite;
use crate::host::{output, script};
use crate::xen::epml;

const SUITE: &str = "trixie";
const BUILD: &str = include_str!("../../../build-bochs.sh");

/// Its firmware, the boot loader and xorriso.
pub(super) fn files() -> Result<PathBuf> {
    cache::folder("bochs-media", |into: &Path| {
        let suite = Suite::open(SUITE)?;
        suite.unpack_with_libraries(&["xorriso"], into)?;
        ["bochsbios", "vgabios", "isolinux", "syslinux-common"]
            .iter()
            .try_for_each(|package| suite.unpack(package, &["./usr/*"], into))
    })
}

/// Builds the emulator, unless the cache has it.
pub(in crate::xen) fn program(patch: Option<&str>) -> Result<PathBuf> {
    let name = cache::name_for("bochs", [BUILD, patch.unwrap_or_default()].concat());
    let folder = cache::folder(&name, |into: &Path| {
        eprintln!("Building Bochs in {}, which takes minutes", cache::root()?.display());
        let source = tempfile::tempdir_in(into)?;
        Suite::open(SUITE)?.unpack_source("bochs", source.path())?;
        patch.map(|patch| epml::apply(patch, source.path())).transpose()?;
        output(script(BUILD).current_dir(&source))?;
        Ok(fs::rename(source.path().join("bochs"), into.join("bochs"))?)
    })?;
    Ok(folder.join("bochs"))
}
