//! The guest's whole file system: busybox, the workload and a few modules.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::cache;
use crate::debian::{BASE_SUITE, Suite};
use crate::host::{output, script};
use crate::kernel::KernelFiles;

const INIT: &str = include_str!("../guest/init");
const WORKLOAD: &str = include_str!("../guest/workload.c");

/// Writes an initramfs for this kernel into `folder`, with `extra` files at its root.
pub(crate) fn build(kernel: &KernelFiles, extra: &[PathBuf], folder: &Path) -> Result<PathBuf> {
    let mut pack = script(
        r#"cp -r "$1" root
        cp -r "${@:2}" root
        (cd root && find . | cpio --create --format=newc --owner=0:0 --quiet) >initramfs
        rm -r root"#,
    );
    output(pack.arg(programs()?).arg(&kernel.modules).args(extra).current_dir(folder))?;
    Ok(folder.join("initramfs"))
}

fn programs() -> Result<PathBuf> {
    let unpack =
        |into: &Path| Suite::open(BASE_SUITE)?.unpack("busybox-static", &["./bin/busybox"], into);
    let busybox = cache::folder("busybox", unpack)?.join("bin/busybox");
    let mut sources = DefaultHasher::new();
    (INIT, WORKLOAD).hash(&mut sources);
    cache::folder(&format!("programs-{:016x}", sources.finish()), |into| {
        fs::write(into.join("init"), INIT)?;
        fs::write(into.join("workload.c"), WORKLOAD)?;
        let mut build = script(
            r#"mkdir bin dev proc sys tmp
            cp "$1" bin
            gcc -static -O2 -Wall -Wextra -Werror -pthread workload.c -o bin/workload
            rm workload.c
            chmod 755 . init"#,
        );
        output(build.arg(&busybox).current_dir(into))?;
        Ok(())
    })
}
