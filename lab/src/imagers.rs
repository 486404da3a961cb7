//! The tools with which users make images of memory.

use std::fs;
use std::io::Seek;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use serde_json::json;

use crate::debian::{BASE_SUITE, Suite, unpacked_program};
use crate::host::{output, script};
use crate::{Guest, Kernel, cache};

const LONGEST_MIGRATION: Duration = Duration::from_secs(600);

impl Guest {
    /// Has QEMU write a dump in one of its formats, such as `kdump-zlib`.
    pub fn dump_as(&self, format: &str) -> Result<PathBuf> {
        let path = self.folder().join(format);
        let _ = fs::remove_file(&path);
        let protocol = format!("file:{}", path.display());
        // Packing gigabytes takes longer than an answer may.
        let detach = format != "elf";
        self.qmp(
            "dump-guest-memory",
            json!({"paging": false, "protocol": protocol, "format": format, "detach": detach}),
        )?;
        loop {
            match self.qmp("query-dump", json!({}))?["status"].as_str() {
                Some("active") => std::thread::sleep(Duration::from_millis(50)),
                Some("completed") => return Ok(path),
                status => bail!("the dump has ended as {status:?}"),
            }
        }
    }

    /// Migrates the guest into a file, and leaves it stopped. `meanwhile` is told of each round that
    /// begins.
    pub fn migrate(
        &self,
        capabilities: &[&str],
        mut meanwhile: impl FnMut(u64) -> Result<()>,
    ) -> Result<PathBuf> {
        let path = self.folder().join("migration");
        let set = |state: bool| {
            let all = capabilities.iter().map(|name| json!({"capability": name, "state": state}));
            self.qmp("migrate-set-capabilities", json!({"capabilities": Vec::from_iter(all)}))
        };
        set(true)?;

        // Only from QEMU 8.2 on can it write to a file itself.
        let scheme = if capabilities.contains(&"mapped-ram") { "file:" } else { "exec:cat >" };
        self.qmp("migrate", json!({"uri": format!("{scheme}{}", path.display())}))?;
        let (start, mut round) = (Instant::now(), 0);
        while start.elapsed() < LONGEST_MIGRATION {
            let state = self.qmp("query-migrate", json!({}))?;
            match state["status"].as_str() {
                Some("completed") => {
                    wait_for_writer(&path)?;
                    return set(false).map(|_| path);
                }
                Some("failed") => bail!("the migration failed: {state}"),
                _ => std::thread::sleep(Duration::from_millis(20)),
            }
            let now = state["ram"]["dirty-sync-count"].as_u64().unwrap_or(0);
            if now > round {
                round = now;
                meanwhile(round)?;
            }
        }
        bail!("the migration does not end")
    }
}

/// QEMU is done once the pipe has the last byte, and `cat` a moment later.
fn wait_for_writer(path: &Path) -> Result<()> {
    let wait = r#"for turn in {1..3000}; do
            [ -n "$(find /proc/[0-9]*/fd/1 -lname "$1" 2>/dev/null)" ] || exit 0
            sleep 0.02
        done
        exit 1"#;
    output(script(wait).arg(path)).map(drop)
}

/// Debian 13's `makedumpfile`, which has every codec but snappy.
pub fn makedumpfile() -> Result<Command> {
    let unpack =
        |into: &Path| Suite::open("trixie")?.unpack_with_libraries(&["makedumpfile"], into);
    unpacked_program(&cache::folder("makedumpfile", unpack)?, "usr/bin/makedumpfile")
}

/// Has AVML pack an image in LiME's format, as `avml convert` does.
pub fn pack_with_avml(lime: &Path, into: &Path) -> Result<()> {
    let mut image =
        avml::image::Image::<fs::File, fs::File>::new(avml::Format::AvmlCompressed, lime, into)?;
    while image.src.stream_position()? < lime.metadata()?.len() {
        image.convert_block()?;
    }
    Ok(())
}

impl Kernel {
    /// A folder for a guest's root, in which it has Debian's LiME as `/fixtures/lime.ko`.
    pub fn lime(self) -> Result<PathBuf> {
        let source = cache::folder("lime", |into| {
            Suite::open(BASE_SUITE)?.unpack("lime-forensics-dkms", &["./usr/src/*"], into)?;
            // Its files become one, in which a declaration must agree with its function.
            let arrange =
                "mv usr/src/*/* . && sed -i 's/int ldigest_clean/void ldigest_clean/' main.c";
            output(script(arrange).current_dir(into)).map(drop)
        })?;
        let parts = ["main", "tcp", "disk", "hash", "deflate"].map(|name| source.join(name));
        ensure!(parts[0].with_extension("c").exists(), "LiME's package has changed");
        let includes = parts.map(|part| format!("#include \"{}.c\"\n", part.display())).concat();
        let whole = includes + "#include \"fixture.h\"\n";
        let header = include_str!("../guest/modules/fixture.h");
        self.build_modules(&[("lime.c", &whole), ("fixture.h", header)], &["lime.c"])
    }
}
