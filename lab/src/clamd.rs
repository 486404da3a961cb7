//! Debian's ClamAV daemon, with signatures that the caller makes.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::debian::{BASE_SUITE, Suite, unpacked_program};
use crate::{Lines, cache, launch};

/// A daemon that runs. Dropping it ends it.
pub struct Clamd {
    process: Child,
    folder: TempDir,
    _log: Lines,
}

impl Clamd {
    /// Fetches it, unless the cache has it.
    pub fn files() -> Result<PathBuf> {
        let unpack =
            |into: &Path| Suite::open(BASE_SUITE)?.unpack_with_libraries(&["clamav-daemon"], into);
        cache::folder("clamd", unpack)
    }

    /// Starts one that knows each of these texts under its name, and takes files of up to `mib`.
    pub fn start(signatures: &[(&str, &str)], mib: u64) -> Result<Self> {
        let (root, folder) = (Self::files()?, launch::folder()?);
        let line = |(name, text): &(&str, &str)| {
            let digits: String = text.bytes().map(|byte| format!("{byte:02x}")).collect();
            format!("{name}:0:*:{digits}\n")
        };
        fs::write(folder.path().join("lab.ndb"), signatures.iter().map(line).collect::<String>())?;
        let (dir, settings) = (folder.path().display(), folder.path().join("clamd.conf"));
        let text = format!(
            "Foreground yes\nDatabaseDirectory {dir}\nTemporaryDirectory {dir}\nLocalSocket {dir}/socket\n\
            StreamMaxLength {mib}M\n"
        );
        fs::write(&settings, text)?;
        let mut clamd = unpacked_program(&root, "usr/sbin/clamd")?;
        launch::tie_to_thread(&mut clamd);
        let mut process = clamd.arg("-c").arg(settings).stdout(Stdio::piped()).spawn()?;
        let log = Lines::new(process.stdout.take().context("clamd has no output")?);
        log.until(|line| line.contains("Self checking"))?;
        Ok(Self { process, folder, _log: log })
    }

    /// Where it listens.
    pub fn socket(&self) -> PathBuf {
        self.folder.path().join("socket")
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.process.id()
    }
}

impl Drop for Clamd {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
