//! The baseline for the cost of a breakpoint: `guest/xen/bare.c`, which says how to run it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::Release;
use crate::cache;
use crate::debian::Suite;
use crate::host::{output, script};

const SOURCE: &str = include_str!("../../guest/xen/bare.c");

impl Release {
    /// Builds it for this release's dom0, unless the cache has it. It is one for `Host::programs`.
    pub fn bare_loop(self) -> Result<PathBuf> {
        let unpack =
            |into: &Path| Suite::open(self.suite)?.unpack("libxen-dev", &["./usr/include/*"], into);
        let headers = cache::folder(&format!("xen-{}-headers", self.version), unpack)?;
        let libraries = self.files()?.join("packages/usr/lib/x86_64-linux-gnu");
        let name = cache::name_for(&format!("xen-{}-bare", self.version), SOURCE);
        let folder = cache::folder(&name, |into| {
            fs::write(into.join("bare.c"), SOURCE)?;
            // Xen's libraries may want a newer C library than this host's, and dom0 has one.
            let mut build = script(
                r#"gcc -O2 -Wall -Wextra -Werror -isystem "$1/usr/include" bare.c -o bare \
                    "$2/libxenctrl.so.$3" "$2"/libxen{evtchn,devicemodel}.so.1 \
                    -Wl,--allow-shlib-undefined"#,
            );
            output(build.arg(&headers).arg(&libraries).arg(self.version).current_dir(into))
                .map(drop)
        })?;
        Ok(folder.join("bare"))
    }
}
