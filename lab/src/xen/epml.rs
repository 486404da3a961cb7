//! The processor and the hypervisor with the patches of `ooh/epml`.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::Release;
use super::bochs::packages;
use crate::cache;
use crate::debian::Suite;
use crate::host::{output, script};

const BOCHS_PATCH: &str = include_str!("../../../ooh/epml/bochs.patch");
const XEN_PATCH: &str = include_str!("../../../ooh/epml/xen.patch");
const BUILD_XEN: &str = include_str!("../../build-xen.sh");

/// Which parts of a host on Bochs have EPML.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Epml {
    /// Bochs.
    pub processor: bool,
    /// Xen, which must be 4.17.
    pub hypervisor: bool,
}

impl Epml {
    /// Both.
    pub const WHOLE: Self = Self { processor: true, hypervisor: true };
    /// The setting of `xl` that lets a guest use it.
    pub const ALLOW: &str = r#"cpuid=["7,0:edx=xxxxxxxxxx1xxxxxxxxxxxxxxxxxxxxx"];"#;

    /// Builds both, unless the cache has them.
    pub fn fetch(self) -> Result<()> {
        self.bochs()?;
        self.xen(Release::V4_17).map(drop)
    }

    pub(super) fn bochs(self) -> Result<PathBuf> {
        packages::program(self.processor.then_some(BOCHS_PATCH))
    }

    pub(super) fn xen(self, release: Release) -> Result<PathBuf> {
        let stock = release.files()?;
        if !self.hypervisor {
            return Ok(stock.join("xen"));
        }
        ensure!(release == Release::V4_17, "the patch for EPML is for Xen 4.17");
        let name = cache::name_for("xen-epml", (BUILD_XEN, XEN_PATCH));
        let folder = cache::folder(&name, |into| {
            eprintln!("Building Xen in {}, which takes minutes", cache::root()?.display());
            let source = tempfile::tempdir_in(into)?;
            Suite::open(release.suite)?.unpack_source("xen", source.path())?;
            apply(XEN_PATCH, source.path())?;
            let configuration = stock.join("packages/boot/xen-4.17-amd64.config");
            output(script(BUILD_XEN).arg(configuration).current_dir(&source))?;
            Ok(fs::rename(source.path().join("xen/xen"), into.join("xen"))?)
        })?;
        Ok(folder.join("xen"))
    }
}

pub(super) fn apply(patch: &str, source: &Path) -> Result<()> {
    fs::write(source.join("epml.patch"), patch)?;
    output(script("patch -p1 --fuzz=0 --input epml.patch").current_dir(source)).map(drop)
}
