//! The guest's whole file system: busybox, the workload, the fixtures and a few modules.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::debian::{BASE_SUITE, Suite};
use crate::host::{output, script};
use crate::{Architecture, KernelFiles, cache};

const INIT: &str = include_str!("../guest/init");
/// Each `.c` file becomes a program.
const SOURCES: [(&str, &str); 9] = [
    ("bpbench.c", include_str!("../guest/bpbench.c")),
    ("calls.c", include_str!("../guest/calls.c")),
    ("cipher.c", include_str!("../guest/cipher.c")),
    ("fixture.h", include_str!("../guest/fixture.h")),
    ("holder.c", include_str!("../guest/holder.c")),
    ("kexec.c", include_str!("../guest/kexec.c")),
    ("marks.c", include_str!("../guest/marks.c")),
    ("uses.c", include_str!("../guest/uses.c")),
    ("workload.c", include_str!("../guest/workload.c")),
];
/// The others are for x86-64 alone.
const PORTABLE: [&str; 4] = ["fixture.h", "holder.c", "marks.c", "workload.c"];

/// Writes an initramfs for this kernel into `folder`, with `extra` files at its root.
pub(crate) fn build(kernel: &KernelFiles, extra: &[PathBuf], folder: &Path) -> Result<PathBuf> {
    let mut pack = script(
        r#"cp -r "$1" root
        cp -r "${@:2}" root
        (cd root && find . | cpio --create --format=newc --owner=0:0 --quiet) >initramfs
        rm -r root"#,
    );
    output(
        pack.arg(programs(kernel.architecture)?)
            .arg(&kernel.modules)
            .args(extra)
            .current_dir(folder),
    )?;
    Ok(folder.join("initramfs"))
}

fn programs(architecture: Architecture) -> Result<PathBuf> {
    let unpack = |into: &Path| {
        Suite::open_for(BASE_SUITE, architecture)?.unpack(
            "busybox-static",
            &["./bin/busybox"],
            into,
        )
    };
    let machine = architecture.name();
    let busybox = cache::folder(&format!("busybox-{machine}"), unpack)?.join("bin/busybox");
    let is_wanted = |name: &str| architecture == Architecture::Amd64 || PORTABLE.contains(&name);
    let sources = Vec::from_iter(SOURCES.into_iter().filter(|(name, _)| is_wanted(name)));
    cache::folder(&cache::name_for(&format!("programs-{machine}"), (INIT, &sources)), |into| {
        fs::write(into.join("init"), INIT)?;
        sources.iter().try_for_each(|(name, text)| fs::write(into.join(name), text))?;
        let mut build = script(
            r#"mkdir bin dev proc sys tmp
            cp "$1" bin
            for source in *.c; do
                "${2}gcc" -static -s -O2 -Wall -Wextra -Werror -pthread "$source" -o "bin/${source%.c}"
            done
            rm ./*.[ch]
            chmod 755 . init"#,
        );
        output(build.arg(&busybox).arg(architecture.tool_prefix()).current_dir(into))?;
        Ok(())
    })
}
