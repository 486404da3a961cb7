//! The kernels that the lab boots.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::cache;
use crate::debian::Suite;
use crate::host::{output, script};

/// Small modules that need no other. A guest has each as `/modules/NAME.ko`.
pub const MODULES: [&str; 4] = ["dummy", "nls_utf8", "nls_cp850", "nls_cp852"];

/// The role of a kernel that comes with its headers.
const GUEST: &str = "guest";

/// One of Debian's kernels, at whichever point release the mirror has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kernel {
    /// The lab's name for it, such as `6.12-rt`.
    pub name: &'static str,
    pub(crate) suite: &'static str,
    release: &'static str,
}

/// Where a fetched kernel lies.
#[derive(Clone, Debug)]
pub struct KernelFiles {
    /// The file that boots.
    pub vmlinuz: PathBuf,
    /// The ELF file inside it, which holds the BTF.
    pub vmlinux: PathBuf,
    /// The folder of [`MODULES`].
    pub modules: PathBuf,
}

impl Kernel {
    /// Debian 11's kernel.
    pub const V5_10: Self = Self::new("5.10", "bullseye", r"5\.10\.0-\d+");
    /// Debian 12's kernel.
    pub const V6_1: Self = Self::new("6.1", "bookworm", r"6\.1\.0-\d+");
    /// Debian 13's kernel.
    pub const V6_12: Self = Self::new("6.12", "trixie", r"6\.12\.\d+\+deb13");
    /// Debian 13's real-time kernel, in which every lock has another size.
    pub const V6_12_RT: Self = Self::new("6.12-rt", "trixie", r"6\.12\.\d+\+deb13-rt");
    /// The newest 7.x kernel among Debian 13's backports.
    pub const V7: Self = Self::new("7.x", "trixie-backports", r"7\.[\d.]+\+deb13");
    /// Every kernel of the lab.
    pub const ALL: [Self; 5] = [Self::V5_10, Self::V6_1, Self::V6_12, Self::V6_12_RT, Self::V7];

    /// The suite's newest kernel whose release, less `-amd64`, matches a regular expression.
    pub const fn new(name: &'static str, suite: &'static str, release: &'static str) -> Self {
        Self { name, suite, release }
    }

    /// Fetches the kernel, unless the cache has it.
    pub fn files(self) -> Result<KernelFiles> {
        self.files_with(GUEST, &MODULES)
    }

    /// The kernel with other modules, under another name in the cache.
    pub(crate) fn files_with(self, role: &str, modules: &[&str]) -> Result<KernelFiles> {
        let folder = cache::folder(&format!("{role}-{}", self.name), |into| {
            self.fetch(role, modules, into)
        })?;
        Ok(KernelFiles {
            vmlinuz: folder.join("vmlinuz"),
            vmlinux: folder.join("vmlinux"),
            modules: folder.join("modules"),
        })
    }

    fn fetch(self, role: &str, modules: &[&str], into: &Path) -> Result<()> {
        let suite = Suite::open(self.suite)?;
        let image = suite.newest(&format!("^linux-image-{}-amd64$", self.release))?;
        eprintln!("Fetching {image} into {}", cache::root()?.display());
        let unpacked = tempfile::tempdir_in(into)?;
        let patterns: Vec<String> = modules.iter().map(|name| format!("*/{name}.ko*")).collect();
        let modules: Vec<&str> = patterns.iter().map(String::as_str).collect();
        // From 6.19 the image package is empty, and depends on the two parts.
        let parts = suite.dependencies(std::slice::from_ref(&image))?;
        let part = |prefix: &str| parts.iter().find(|name| name.starts_with(prefix));
        if let (Some(binary), Some(all_modules)) = (part("linux-binary-"), part("linux-modules-")) {
            suite.unpack(binary, &["*/vmlinuz*"], unpacked.path())?;
            suite.unpack(all_modules, &modules, unpacked.path())?;
        } else {
            suite.unpack(&image, &[&modules[..], &["*/vmlinuz*"]].concat(), unpacked.path())?;
        }
        // The mirror may have moved on by the time that they are wanted.
        if role == GUEST {
            let own = image.replace("linux-image-", "linux-headers-");
            let needed = suite.dependencies(std::slice::from_ref(&own))?;
            let shared = needed.into_iter().filter(|name| name.starts_with("linux-headers-"));
            shared
                .chain([own])
                .try_for_each(|package| suite.unpack(&package, &["./usr/src/*"], into))?;
        }
        let mut arrange = script(
            r#"mkdir modules
            find "$1" -type f -name '*.ko*' -exec mv -t modules {} +
            find modules -name '*.xz' -exec unxz {} +
            find "$1" -type f -name 'vmlinuz*' -exec mv {} vmlinuz \;"#,
        );
        output(arrange.arg(unpacked.path()).current_dir(into))?;
        unpack_vmlinux(into)
    }
}

impl KernelFiles {
    /// What `uname -r` prints, from `kernel_version` of the x86 boot protocol.
    pub fn release(&self) -> Result<String> {
        let file = fs::read(&self.vmlinuz)?;
        let start = 0x200 + usize::from(u16::from_le_bytes([file[0x20e], file[0x20f]]));
        let word = file[start..].split(|&byte| byte == b' ').next().context("it has no version")?;
        Ok(String::from_utf8(word.into())?)
    }
}

/// Follows `payload_offset` and `payload_length` of the x86 boot protocol.
fn unpack_vmlinux(folder: &Path) -> Result<()> {
    let file = fs::read(folder.join("vmlinuz"))?;
    let field = |at: usize| {
        u32::from_le_bytes([file[at], file[at + 1], file[at + 2], file[at + 3]]) as usize
    };
    let start = (usize::from(file[0x1f1]) + 1) * 512 + field(0x248);
    // The payload ends with its unpacked size, which the decompressors would take for rubbish.
    let payload = file.get(start..start + field(0x24c) - 4).context("vmlinuz is cut off")?;
    let packed = tempfile::NamedTempFile::new_in(folder)?;
    fs::write(&packed, payload)?;
    let mut unpack = Command::new(if payload.starts_with(b"\xfd7zXZ") { "xz" } else { "zstd" });
    output(
        unpack.arg("-dc").stdin(packed.reopen()?).stdout(File::create(folder.join("vmlinux"))?),
    )?;
    Ok(())
}
