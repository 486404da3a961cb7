//! The releases of Xen that the lab boots.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::cache;
use crate::debian::Suite;
use crate::host::{output, script};

/// One of Debian's builds of Xen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Release {
    /// Its number, such as `4.17`.
    pub version: &'static str,
    pub(super) suite: &'static str,
}

impl Release {
    /// Debian 12's.
    pub const V4_17: Self = Self { version: "4.17", suite: "bookworm" };
    /// Debian 13's.
    pub const V4_20: Self = Self { version: "4.20", suite: "trixie" };

    /// Fetches all that a host of this release needs, unless the cache has it.
    pub fn fetch(self) -> Result<()> {
        super::root::kernel()?;
        super::emulator::BUILD.files()?;
        c_library()?;
        self.files().map(drop)
    }

    /// A folder with the hypervisor as `xen`, and the tools' packages unpacked in `packages`.
    pub(super) fn files(self) -> Result<PathBuf> {
        cache::folder(&format!("xen-{}", self.version), |into| {
            eprintln!("Fetching Xen {} into {}", self.version, cache::root()?.display());
            let [hypervisor, tools] = ["xen-hypervisor-{}-amd64", "xen-utils-{}"]
                .map(|name| name.replace("{}", self.version));
            let packages = [&hypervisor, &tools, "xenstore-utils", "strace"];
            Suite::open(self.suite)?.unpack_with_libraries(&packages, &into.join("packages"))?;
            output(script("zcat packages/boot/xen-*-amd64.gz >xen").current_dir(into)).map(drop)
        })
    }

    /// A folder with the packages of the QEMU in dom0 that serves HVM guests.
    pub(super) fn device_model(self) -> Result<PathBuf> {
        cache::folder(&format!("xen-{}-device-model", self.version), |into| {
            let packages = ["qemu-system-xen", "qemu-system-data", "seabios"];
            Suite::open(self.suite)?.unpack_with_libraries(&packages, into)
        })
    }
}

/// A C library that is new enough for every release's tools, and for what this host builds.
pub(crate) fn c_library() -> Result<PathBuf> {
    let unpack =
        |into: &Path| Suite::open(Release::V4_20.suite)?.unpack_with_libraries(&["libc6"], into);
    Ok(cache::folder("c-library", unpack)?.join("usr/lib/x86_64-linux-gnu"))
}
