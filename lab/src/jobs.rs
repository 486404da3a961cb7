//! Real programs with inputs, on which to measure what scanning costs a guest.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::debian::Suite;
use crate::host::{output, script};
use crate::{Kernel, cache};

const BUILD: &str = include_str!("../guest/build-jobs.sh");

/// Files for a guest's root: 7-Zip, the Tiny C Compiler and FLAC, and their inputs under `/jobs`.
pub fn jobs() -> Result<Vec<PathBuf>> {
    let kernel = Kernel::V6_1.files()?;
    let headers = kernel.vmlinuz.parent().context("no folder")?;
    let root = cache::folder(&cache::name_for("jobs", BUILD), |into: &Path| {
        Suite::open("trixie")?.unpack_with_libraries(&["7zip", "tcc", "flac"], into)?;
        output(script(BUILD).arg(headers).current_dir(into)).map(drop)
    })?;
    Ok(["usr", "lib", "lib64", "jobs"].map(|name| root.join(name)).into())
}
