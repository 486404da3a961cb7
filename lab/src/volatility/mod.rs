//! Volatility 3, from PyPI, as a second reader of an image.

mod isf;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;
use tempfile::TempDir;

use crate::debian::{BASE_SUITE, Suite};
use crate::host::{output, script};
use crate::{KernelFiles, Shell, cache};

/// The release that the lab installs.
pub const VERSION: &str = "2.28.2";
/// `check_syscall` finds the size of the table with it.
const DISASSEMBLER: &str = "capstone>=5.0.3,<6";

/// Volatility 3, with the symbol table of one kernel.
pub struct Volatility {
    environment: PathBuf,
    folder: TempDir,
}

impl Volatility {
    /// Installs it, unless the cache has it, and describes to it the kernel that this guest runs.
    /// The types are `bpftool`'s reading of the kernel's file, and the symbols the guest's own.
    pub fn for_guest(guest: &Shell, kernel: &KernelFiles) -> Result<Self> {
        let environment = cache::folder(&format!("volatility-{VERSION}"), |into| {
            eprintln!("Installing Volatility {VERSION} into {}", cache::root()?.display());
            let mut install =
                script(r#"python3 -m venv . && bin/python -m pip install --quiet "$@""#);
            output(
                install.args([&format!("volatility3=={VERSION}"), DISASSEMBLER]).current_dir(into),
            )
            .map(drop)
        })?;
        let symbols = cache::folder(&table_name(guest)?, |into| {
            // A serial port is slow.
            let packed = guest.run("grep -v ']$' /proc/kallsyms | gzip -1 | base64")?;
            fs::write(into.join("packed"), packed)?;
            output(script("base64 -d packed | gunzip >kallsyms; rm packed").current_dir(into))
                .map(drop)
        })?;
        let table = isf::table(
            &types(&kernel.vmlinux)?,
            &fs::read_to_string(symbols.join("kallsyms"))?,
            &output(
                script(r#"printf '%s\n\0' "$1" | base64 -w 0"#)
                    .arg(guest.run("cat /proc/version")?),
            )?,
        )?;
        let folder = tempfile::tempdir()?;
        fs::create_dir_all(folder.path().join("symbols/linux"))?;
        let volatility = Self { environment, folder };
        fs::write(volatility.table(), table.to_string())?;
        Ok(volatility)
    }

    /// The file of its symbol table.
    pub fn table(&self) -> PathBuf {
        self.folder.path().join("symbols/linux/kernel.json")
    }

    /// The rows that a plugin, such as `linux.pslist`, gives for an image. It fetches nothing.
    pub fn run(&self, plugin: &str, image: &Path) -> Result<Vec<Value>> {
        // The first line of `vol` names the folder of its install, which has since been renamed.
        let mut command = Command::new(self.environment.join("bin/python"));
        command.arg(self.environment.join("bin/vol"));
        command.args(["--quiet", "--offline", "--renderer", "json", "--symbol-dirs", "symbols"]);
        command.args(["--cache-path", ".", "--file"]).arg(std::path::absolute(image)?).arg(plugin);
        let text = output(command.current_dir(&self.folder)).context(plugin.to_owned())?;
        serde_json::from_str(&text).with_context(|| format!("{plugin} printed {text}"))
    }
}

/// Symbols differ between boots only by KASLR, which the table takes out.
fn table_name(guest: &Shell) -> Result<String> {
    Ok(format!("kallsyms-{}", &guest.run("sha256sum /proc/version")?[..16]))
}

fn types(vmlinux: &Path) -> Result<Value> {
    let unpack = |into: &Path| Suite::open(BASE_SUITE)?.unpack_with_libraries(&["bpftool"], into);
    let root = cache::folder("bpftool", unpack)?;
    let libraries = ["lib", "usr/lib"].map(|folder| root.join(folder).join("x86_64-linux-gnu"));
    let mut bpftool = Command::new(libraries[0].join("ld-linux-x86-64.so.2"));
    bpftool.arg("--library-path").arg(std::env::join_paths(&libraries)?);
    bpftool.arg(root.join("usr/sbin/bpftool")).args(["--json", "btf", "dump", "file"]).arg(vmlinux);
    Ok(serde_json::from_str(&output(&mut bpftool)?)?)
}
