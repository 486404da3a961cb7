//! exoscope's Python package and C library, installed as a user would.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;

use crate::host::{output, script};

/// A file under the project's `bindings` folder.
pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("bindings").join(path)
}

/// The `bin` folder of an environment that has the package, built with this profile of Cargo's.
pub fn python(profile: &str) -> Result<PathBuf> {
    let mut install = Command::new(source("python/environment.sh"));
    // Cargo gives these to tests, and would rebuild whatever reads them.
    let is_for_tests =
        |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_for_tests))
    {
        install.env_remove(name);
    }
    Ok(Path::new(output(install.arg(profile))?.trim()).join("bin"))
}

/// The C library and its headers, under a prefix of their own.
pub struct Libvmi(TempDir);

impl Libvmi {
    /// Installs them from the folder in which Cargo has put this program.
    pub fn install(beside: impl AsRef<Path>) -> Result<Self> {
        let (prefix, mut install) = (tempfile::tempdir()?, Command::new(source("c/install.sh")));
        output(install.arg(beside.as_ref().with_file_name("")).env("PREFIX", prefix.path()))?;
        Ok(Self(prefix))
    }

    /// The library.
    pub fn file(&self) -> PathBuf {
        self.0.path().join("lib/exoscope/libvmi.so.0")
    }

    /// Builds a program, such as `examples/process-list`, with what `pkg-config` says of LibVMI.
    pub fn build(&self, program: &str, options: &str) -> Result<PathBuf> {
        let built = self.0.path().join(Path::new(program).file_name().unwrap_or_default());
        let mut compile = script(
            r#"gcc -O2 -g -Wall -Wextra -Werror $1 "$2" -o "$3" $(pkg-config --cflags --libs libvmi)"#,
        );
        compile.env("PKG_CONFIG_PATH", self.0.path().join("lib/exoscope/pkgconfig"));
        output(compile.arg(options).arg(source(&format!("c/{program}.c"))).arg(&built))?;
        Ok(built)
    }
}
