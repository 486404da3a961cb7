//! The kernels that the lab boots.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::debian::Suite;
use crate::host::{output, script};
use crate::{Architecture, cache};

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
    /// What it runs on.
    pub architecture: Architecture,
    /// What the names of its packages end in.
    flavour: &'static str,
    /// If there are any, it is built from Debian's source, with these lines of `.config`.
    pub(crate) options: &'static [&'static str],
}

/// Where a fetched kernel lies.
#[derive(Clone, Debug)]
pub struct KernelFiles {
    /// The file that boots.
    pub vmlinuz: PathBuf,
    /// The ELF file inside it, which holds the BTF. For arm64 it is the BTF alone.
    pub vmlinux: PathBuf,
    /// An ELF file with DWARF and every symbol, if one was asked for.
    pub debug: Option<PathBuf>,
    /// What it runs on.
    pub architecture: Architecture,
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
    /// Every x86-64 kernel that Debian has built for the lab.
    pub const ALL: [Self; 5] = [Self::V5_10, Self::V6_1, Self::V6_12, Self::V6_12_RT, Self::V7];

    /// Debian 12's kernel for arm64, which has BTF but names no data.
    pub const ARM64_6_1: Self = Self::V6_1.on("6.1-arm64", Architecture::Arm64, "arm64");
    /// Debian 13's kernel for arm64, which can use 52-bit addresses.
    pub const ARM64_6_12: Self = Self::V6_12.on("6.12-arm64", Architecture::Arm64, "arm64");
    /// The newest kernel for arm64, with pages of 16 KiB.
    pub const ARM64_16K: Self = Self::V7.on("7.x-arm64-16k", Architecture::Arm64, "arm64-16k");
    /// A small kernel for arm64 with pages of 64 KiB, of which Debian ships none.
    pub const ARM64_64K: Self = Self {
        options: &[
            "ARM64_64K_PAGES=y",
            "ARM64_VA_BITS_48=y",
            "BPF_SYSCALL=y",
            "DEBUG_INFO_BTF=y",
            "KALLSYMS_ALL=y",
        ],
        ..Self::V6_1.on("6.1-arm64-64k", Architecture::Arm64, "")
    };
    /// Debian 12's kernel for 32-bit x86 without PAE. It has no BTF and names no data.
    pub const I386: Self = Self::V6_1.on("6.1-686", Architecture::I386, "686");
    /// The same with PAE.
    pub const I386_PAE: Self = Self::V6_1.on("6.1-686-pae", Architecture::I386, "686-pae");
    /// Debian 11's kernel for 32-bit x86 with PAE.
    pub const I386_5_10: Self = Self::V5_10.on("5.10-686-pae", Architecture::I386, "686-pae");
    /// A small x86-64 kernel that has no BTF and names no data.
    pub const BARE: Self = Self {
        options: &["DEBUG_INFO_BTF=n", "KALLSYMS_ALL=n"],
        ..Self::V6_1.on("6.1-bare", Architecture::Amd64, "")
    };

    /// The suite's newest kernel whose release, less `-amd64`, matches a regular expression.
    pub const fn new(name: &'static str, suite: &'static str, release: &'static str) -> Self {
        Self {
            name,
            suite,
            release,
            architecture: Architecture::Amd64,
            flavour: "amd64",
            options: &[],
        }
    }

    const fn on(
        self,
        name: &'static str,
        architecture: Architecture,
        flavour: &'static str,
    ) -> Self {
        Self { name, architecture, flavour, ..self }
    }

    /// Fetches the kernel, unless the cache has it.
    pub fn files(self) -> Result<KernelFiles> {
        if self.options.is_empty() { self.files_with(GUEST, &MODULES) } else { self.build() }
    }

    /// The same, with its DWARF, for which Debian's package has some 800 MB. The types then come from that.
    pub fn files_with_debug_info(self) -> Result<KernelFiles> {
        let files = self.files()?;
        let (package, stem) =
            (format!("linux-image-{}-dbg", files.release()?), format!("debug-{}", self.name));
        let folder = cache::folder(&cache::name_for(&stem, (&package, &files.debug)), |into| {
            let vmlinux = into.join("vmlinux");
            match &files.debug {
                Some(own) => std::os::unix::fs::symlink(own, &vmlinux)?,
                None => self.suite()?.unpack_one(
                    &package,
                    "./usr/lib/debug/boot/vmlinux-*",
                    &vmlinux,
                )?,
            }
            let mut encode =
                script("pahole -j --skip_encoding_btf_vars --btf_encode_detached=btf vmlinux");
            output(encode.current_dir(into)).map(drop)
        })?;
        Ok(KernelFiles {
            vmlinux: folder.join("btf"),
            debug: Some(folder.join("vmlinux")),
            ..files
        })
    }

    pub(crate) fn suite(self) -> Result<Suite> {
        Suite::open_for(self.suite, self.architecture)
    }

    /// The kernel with other modules, under another name in the cache.
    pub(crate) fn files_with(self, role: &str, modules: &[&str]) -> Result<KernelFiles> {
        let folder = cache::folder(&format!("{role}-{}", self.name), |into| {
            self.fetch(role, modules, into)
        })?;
        Ok(KernelFiles::within(&folder, self.architecture))
    }

    fn fetch(self, role: &str, modules: &[&str], into: &Path) -> Result<()> {
        let suite = self.suite()?;
        let image = suite.newest(&format!("^linux-image-{}-{}$", self.release, self.flavour))?;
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
        if self.architecture == Architecture::Arm64 {
            carve_btf(into)
        } else {
            unpack_vmlinux(into)
        }
    }
}

impl KernelFiles {
    pub(crate) fn within(folder: &Path, architecture: Architecture) -> Self {
        let [vmlinuz, vmlinux, modules] =
            ["vmlinuz", "vmlinux", "modules"].map(|name| folder.join(name));
        Self { vmlinuz, vmlinux, modules, debug: None, architecture }
    }

    /// What `uname -r` prints, from `kernel_version` of the x86 boot protocol, or from the banner.
    pub fn release(&self) -> Result<String> {
        let file = fs::read(&self.vmlinuz)?;
        let start = match self.architecture {
            Architecture::Arm64 => after(&file, b"Linux version ")?,
            _ => 0x200 + usize::from(u16::from_le_bytes([file[0x20e], file[0x20f]])),
        };
        let word = file[start..].split(|&byte| byte == b' ').next().context("it has no version")?;
        Ok(String::from_utf8(word.into())?)
    }
}

fn after(file: &[u8], mark: &[u8]) -> Result<usize> {
    Ok(memchr::memmem::find(file, mark).context("the kernel's file lacks a mark")? + mark.len())
}

/// An arm64 kernel is a flat image. The strings come last in its BTF.
fn carve_btf(folder: &Path) -> Result<()> {
    let file = fs::read(folder.join("vmlinuz"))?;
    let is_header =
        |&at: &usize| [24, 32].contains(&file[at + 4]) && file[at + 5..at + 12] == [0; 7];
    let start = memchr::memmem::find_iter(&file, b"\x9f\xeb\x01\0")
        .find(is_header)
        .context("it has no BTF")?;
    let field = |index: usize| u32::from_le_bytes(file[start..].as_chunks().0[index]) as usize;
    Ok(fs::write(folder.join("vmlinux"), &file[start..][..field(1) + field(4) + field(5)])?)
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
