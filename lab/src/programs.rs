//! Real programs from Debian, for a guest that otherwise has only busybox.

use std::path::Path;

use anyhow::Result;

use crate::debian::Suite;
use crate::host::{output, script};
use crate::{Kernel, Machine, cache};

/// This suite's runc always runs itself from a memfd.
const SUITE: &str = "trixie";
const PACKAGES: [&str; 6] = ["bash", "libjemalloc2", "libtinfo6", "luajit", "runc", "sudo"];
const MODULES: [&str; 2] = ["brd", "overlay"];

/// A machine whose `/usr` has bash, jemalloc, LuaJIT, runc and sudo, and whose `/modules` has those
/// for RAM disks and overlays.
pub fn real_programs(kernel: Kernel) -> Result<Machine> {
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
    let own = kernel.files_with("disks", &MODULES)?;
    files.push(own.modules);
    // These modules may be of a later point release than the kernel that the other tests boot.
    let qemu_arguments = vec!["-kernel".into(), own.vmlinuz.display().to_string()];
    Ok(Machine { mib: 512, files, qemu_arguments, ..Machine::new(kernel) })
}
