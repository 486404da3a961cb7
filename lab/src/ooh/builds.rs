//! What is built for a [`Kit`](super::Kit), once for each state of its sources.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::debian::{BASE_SUITE, Suite};
use crate::host::{output, script};
use crate::{Kernel, cache};

const BUILD_CRIU: &str = include_str!("../../guest/ooh/build-criu.sh");
const BUILD_PROGRAMS: &str = include_str!("../../guest/ooh/build-programs.sh");

/// Kbuild's objtool would turn each static key's jump into the no-op that the kernel expects.
const PRELUDE: &str = "#undef CONFIG_HAVE_JUMP_LABEL_HACK\n";

pub(super) fn product() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("ooh")
}

fn guest() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("guest")
}

/// The name and the text of each C file and header in a folder.
fn sources(folder: &Path) -> Result<Vec<(String, String)>> {
    let mut sources = Vec::new();
    for entry in fs::read_dir(folder)? {
        let (path, name) =
            entry.map(|entry| (entry.path(), entry.file_name().to_string_lossy().into_owned()))?;
        if (name.ends_with(".c") || name.ends_with(".h")) && !name.ends_with(".mod.c") {
            sources.push((name, fs::read_to_string(path)?));
        }
    }
    sources.sort();
    Ok(sources)
}

/// A folder with `ooh.ko`, `epml.ko`, and the fixtures `lab_babble.ko` and `lab_epml.ko`.
pub(super) fn modules(kernel: Kernel) -> Result<PathBuf> {
    let (mut files, mut wholes) = (Vec::new(), Vec::new());
    for (whole, folder) in [("ooh.c", ""), ("epml.c", "epml/")] {
        let own = sources(&product().join("module").join(folder))?;
        let parts = own.iter().filter(|(name, _)| name.ends_with(".c"));
        let text = parts.map(|(name, _)| format!("#include \"{folder}{name}\"\n")).collect();
        wholes.push((whole, text));
        files.extend(own.into_iter().map(|(name, text)| (format!("{folder}{name}"), text)));
    }
    for name in ["lab_babble.c", "lab_epml.c"] {
        wholes.push((name, fs::read_to_string(guest().join("modules").join(name))?));
    }
    for (name, text) in &wholes {
        files.push(((*name).into(), format!("{PRELUDE}{text}#include \"fixture.h\"\n")));
    }
    files.push(("fixture.h".into(), fs::read_to_string(guest().join("modules/fixture.h"))?));
    let files: Vec<_> = files.iter().map(|(name, text)| (name.as_str(), text.as_str())).collect();
    kernel.build_modules(&files, &Vec::from_iter(wholes.iter().map(|(name, _)| *name)))
}

/// Debian's packages of the collector, with its source in `source`.
pub(super) fn collector() -> Result<PathBuf> {
    cache::folder("collector", |into| {
        let suite = Suite::open(BASE_SUITE)?;
        ["libgc1", "libgc-dev"]
            .iter()
            .try_for_each(|name| suite.unpack(name, &["./usr/*"], into))?;
        fs::create_dir(into.join("source"))?;
        suite.unpack_source("libgc", &into.join("source"))
    })
}

/// A folder of programs, which load whichever libooh they find.
pub(super) fn programs(prefix: &Path, collector: &Path) -> Result<PathBuf> {
    let mut files = sources(&guest().join("ooh"))?;
    for path in [guest().join("fixture.h"), product().join("module/uapi.h")] {
        files.push((
            path.file_name().unwrap_or_default().to_string_lossy().into(),
            fs::read_to_string(&path)?,
        ));
    }
    let name = cache::name_for(
        "ooh-programs",
        (BUILD_PROGRAMS, &files, sources(&prefix.join("include"))?),
    );
    let folder = cache::folder(&name, |into| {
        files.iter().try_for_each(|(name, text)| fs::write(into.join(name), text))?;
        output(script(BUILD_PROGRAMS).arg(prefix).arg(collector).current_dir(into)).map(drop)
    })?;
    Ok(folder.join("bin"))
}

pub(super) fn criu_source() -> Result<PathBuf> {
    cache::folder("criu-source", |into| Suite::open("trixie")?.unpack_source("criu", into))
}

/// A folder with Debian 13's CRIU as `criu-unpatched`, and with the patch as `criu`.
pub(super) fn criu(prefix: &Path) -> Result<PathBuf> {
    let patch = product().join("criu/ooh.patch");
    cache::folder(&cache::name_for("criu", (BUILD_CRIU, fs::read(&patch)?)), |into| {
        eprintln!("Building CRIU in {}, which takes minutes", cache::root()?.display());
        let source = tempfile::tempdir_in(cache::root()?)?;
        output(Command::new("cp").arg("-aT").arg(criu_source()?).arg(source.path()))?;
        output(script(BUILD_CRIU).arg(&patch).arg(prefix).arg(into).current_dir(&source)).map(drop)
    })
}
