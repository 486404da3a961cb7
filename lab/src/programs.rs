//! Real programs from Debian, for a guest that otherwise has only busybox.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::debian::Suite;
use crate::host::{output, script};
use crate::{Kernel, cache};

/// This suite's runc always runs itself from a memfd.
const SUITE: &str = "trixie";
const PACKAGES: [&str; 6] = ["bash", "libjemalloc2", "libtinfo6", "luajit", "runc", "sudo"];
const MODULES: [&str; 2] = ["brd", "overlay"];

/// Files for the root of a guest of this kernel: `/usr` with bash, jemalloc, LuaJIT, runc and
/// sudo, and in `/modules` those for RAM disks and overlays.
pub fn real_programs(kernel: Kernel) -> Result<Vec<PathBuf>> {
    let unpack = |into: &Path| {
        Suite::open(SUITE)?.unpack_with_libraries(&PACKAGES, into)?;
        let mut arrange = script(
            r#"rm -rf usr/share/{doc,info,locale,man} usr/include usr/lib/x86_64-linux-gnu/gconv
            ln -s usr/lib usr/lib64 ."#,
        );
        output(arrange.current_dir(into)).map(drop)
    };
    let root = cache::folder("real-programs", unpack)?;
    let mut files = Vec::from(["usr", "lib", "lib64"].map(|name| root.join(name)));
    files.push(kernel.files_with("disks", &MODULES)?.modules);
    Ok(files)
}
