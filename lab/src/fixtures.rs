//! Inert modules and a BPF loader, built against each kernel's own headers.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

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
        let modules = SOURCES.iter().map(|(name, _)| *name).filter(|name| name.starts_with("lab_"));
        self.build_modules(&SOURCES, &Vec::from_iter(modules))
    }

    /// The same, of any files. Each module is one of them.
    pub(crate) fn build_modules(
        self,
        sources: &[(&str, &str)],
        modules: &[&str],
    ) -> Result<PathBuf> {
        let files = self.files()?;
        let (release, headers) = (files.release()?, files.vmlinuz.parent().context("no folder")?);
        let name = cache::name_for(&format!("fixtures-{release}"), (BUILD, sources));
        let built = cache::folder(&name, |into| {
            for (name, text) in sources {
                let path = into.join(name);
                fs::create_dir_all(path.parent().context("no folder")?)?;
                fs::write(path, text)?;
            }
            output(script(BUILD).arg(headers).args(modules).current_dir(into)).map(drop)
        })?;
        Ok(built.join("fixtures"))
    }
}
