//! Keeps what was fetched or built between runs.

use std::env;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub(crate) fn root() -> Result<PathBuf> {
    let root = env::var_os("EXOSCOPE_LAB_CACHE")
        .map(PathBuf::from)
        .or_else(|| Some(Path::new(&env::var_os("XDG_CACHE_HOME")?).join("exoscope-lab")))
        .or_else(|| Some(env::home_dir()?.join(".cache/exoscope-lab")))
        .context("no home folder for the lab's cache; set EXOSCOPE_LAB_CACHE")?;
    fs::create_dir_all(&root).with_context(|| format!("cannot create {}", root.display()))?;
    Ok(std::path::absolute(root)?)
}

/// A name for what is built from `source`, which changes when that does.
pub(crate) fn name_for(stem: &str, source: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    source.hash(&mut hasher);
    format!("{stem}-{:016x}", hasher.finish())
}

/// The folder of this name, which `fill` makes once, whole or not at all, however many ask at once.
pub(crate) fn folder(name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let root = root()?;
    let folder = root.join(name);
    let lock = File::create(root.join(format!("{name}.lock")))?;
    lock.lock()?;
    if !folder.exists() {
        let draft = tempfile::tempdir_in(&root)?;
        fill(draft.path())?;
        fs::rename(draft.path(), &folder)?;
    }
    Ok(folder)
}
