//! Inert modules and a BPF loader, built against each kernel's own headers.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::debian::Suite;
use crate::host::{output, script};
use crate::{Kernel, cache};

const BUILD: &str = include_str!("../guest/build-fixtures.sh");
const SOURCES: [(&str, &str); 7] = [
    ("bpf.c", include_str!("../guest/bpf.c")),
    ("fixture.h", include_str!("../guest/modules/fixture.h")),
    ("lab_cpu.c", include_str!("../guest/modules/lab_cpu.c")),
    ("lab_hooks.c", include_str!("../guest/modules/lab_hooks.c")),
    ("lab_pages.c", include_str!("../guest/modules/lab_pages.c")),
    ("lab_patch.c", include_str!("../guest/modules/lab_patch.c")),
    ("lab_stall.c", include_str!("../guest/modules/lab_stall.c")),
];

impl Kernel {
    /// A folder for [`Machine::files`](crate::Machine::files), which a guest has as `/fixtures`.
    pub fn fixtures(self) -> Result<PathBuf> {
        let release = self.files()?.release()?;
        let headers = cache::folder(&format!("headers-{release}"), |into| {
            self.fetch_headers(&release, into)
        })?;
        let mut sources = DefaultHasher::new();
        (BUILD, SOURCES).hash(&mut sources);
        let built =
            cache::folder(&format!("fixtures-{release}-{:016x}", sources.finish()), |into| {
                SOURCES.iter().try_for_each(|(name, text)| fs::write(into.join(name), text))?;
                output(script(BUILD).arg(&headers).current_dir(into)).map(drop)
            })?;
        Ok(built.join("fixtures"))
    }

    fn fetch_headers(self, release: &str, into: &Path) -> Result<()> {
        let (suite, own) = (Suite::open(self.suite)?, format!("linux-headers-{release}"));
        let needed = (suite.dependencies(std::slice::from_ref(&own)))
            .with_context(|| format!("the mirror no longer has {own}; empty the lab's cache"))?;
        let shared = needed.into_iter().filter(|name| name.starts_with("linux-headers-"));
        shared.chain([own]).try_for_each(|package| suite.unpack(&package, &["./usr/src/*"], into))
    }
}
