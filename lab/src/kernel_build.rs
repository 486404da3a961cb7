//! Builds the kernels that Debian has only the source of.

use anyhow::Result;

use crate::debian::Suite;
use crate::host::{output, script};
use crate::{Architecture, Kernel, KernelFiles, cache};

const BUILD: &str = include_str!("../guest/build-kernel.sh");

impl Kernel {
    /// It takes some seven minutes on two cores, unless the cache has it.
    pub(crate) fn build(self) -> Result<KernelFiles> {
        let name = cache::name_for(&format!("built-{}", self.name), (BUILD, self.options));
        let folder = cache::folder(&name, |into| {
            eprintln!("Building Linux {} in {}", self.name, cache::root()?.display());
            let (suite, source) = (Suite::open(self.suite)?, tempfile::tempdir_in(into)?);
            let package = suite.newest(r"^linux-source-[\d.]+$")?;
            suite.unpack_one(
                &package,
                "./usr/src/linux-source-*",
                &source.path().join("archive"),
            )?;
            output(script("tar -xf archive --strip-components=1").current_dir(&source))?;
            let mut build = script(BUILD);
            build.env(
                "ARCH",
                if self.architecture == Architecture::Arm64 { "arm64" } else { "x86" },
            );
            build.env("CROSS_COMPILE", self.architecture.tool_prefix());
            output(build.arg(source.path()).args(self.options).current_dir(into)).map(drop)
        })?;
        let files = KernelFiles::within(&folder, self.architecture);
        Ok(KernelFiles { debug: Some(files.vmlinux.clone()), ..files })
    }
}
