//! A kernel's file, as distributions ship it, and what a boot makes of its code and constants.

mod boot_sites;
mod elf;
mod forms;
mod unpack;

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use exoscope_memory::VirtAddr;

use self::elf::Shipped;
use crate::code::listed_sites;
use crate::{GuestText, Kernel, Look, Site, Unreadable};

/// A kernel is some 15 MiB, and 70 unpacked. With its debugging information it is ten times that.
const MAX_BYTES: u64 = 1 << 30;
const MAX_BANNER: usize = 512;
const BANNER_START: &[u8] = b"Linux version ";

/// A kernel's file. Its clones share their memory.
#[derive(Clone)]
pub struct KernelFile(Arc<Shipped>);

/// Why a file cannot serve as a kernel's.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum KernelFileError {
    /// It cannot be read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// It is something else.
    #[error("it is no x86-64 Linux kernel: neither a vmlinuz nor the ELF file in one")]
    NoKernel,
    /// It is larger than any kernel.
    #[error("it exceeds the limit of {} MiB", MAX_BYTES >> 20)]
    TooLarge,
    /// It is a kernel, but not whole.
    #[error("it is cut off or damaged: {0}")]
    Damaged(String),
    /// It was built in a way that is not understood.
    #[error("it {0}, which is not supported")]
    Unsupported(&'static str),
}

/// A kernel's file is not the one that a guest booted.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum WrongKernel {
    /// It is another build.
    #[error(
        "the kernel file is not this guest's kernel: it is \"{file}\", and the guest runs \"{guest}\""
    )]
    OtherBuild {
        /// The file's line for `/proc/version`.
        file: GuestText,
        /// The guest's.
        guest: GuestText,
    },
    /// It is the right build, but cannot be moved to where the guest has it.
    #[error("the kernel's file has no relocations, and this guest's kernel was moved at boot")]
    NoRelocations,
}

/// A kernel's file, moved to where one boot has that kernel.
#[derive(Clone)]
pub struct Reference {
    file: Arc<Shipped>,
    slide: u64,
}

impl KernelFile {
    /// Reads a `vmlinuz`, or the ELF file in one.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, KernelFileError> {
        let (mut file, mut bytes) = (File::open(path)?, Vec::new());
        file.by_ref().take(unpack::HEADER as u64).read_to_end(&mut bytes)?;
        if !unpack::is_kernel(&bytes) {
            return Err(KernelFileError::NoKernel);
        }
        if file.metadata()?.len() > MAX_BYTES
            || file.take(MAX_BYTES).read_to_end(&mut bytes)? as u64 == MAX_BYTES
        {
            return Err(KernelFileError::TooLarge);
        }
        Ok(Self(Arc::new(Shipped::parse(&unpack::unpack(bytes)?)?)))
    }

    /// Its line for `/proc/version`.
    pub fn banner(&self) -> GuestText {
        // An earlier copy in the same data lacks the build's number.
        let found = self.0.parts.iter().filter_map(|(_, bytes)| {
            let starts = memchr::memmem::find_iter(bytes, BANNER_START);
            let lines = starts
                .map(|start| GuestText::from_c(&bytes[start..bytes.len().min(start + MAX_BANNER)]));
            lines.max_by_key(|line| line.as_bytes().len())
        });
        found.into_iter().next().unwrap_or_default().as_bytes().trim_ascii_end().into()
    }

    /// Moves it to where this kernel lies.
    ///
    /// An intruder can rewrite the banner, or the build id, so either one is proof enough.
    #[doc(hidden)]
    pub fn fit(&self, look: &Look<'_>) -> Result<Reference, WrongKernel> {
        let symbol = |name| look.kernel.symbols.address(name);
        let slide =
            symbol("_text").or_else(|| symbol("_stext")).map_or(0, |text| text - self.0.text);
        let reference = Reference { file: self.0.clone(), slide };
        let has_same = |start: Option<VirtAddr>, len: usize| {
            let mut live = vec![0; len];
            start.is_some_and(|start| {
                look.space.read(start, &mut live).is_ok() && reference.holds(start, &live)
            })
        };
        let guest = look.banner().unwrap_or_default();
        let has_same_notes = has_same(
            Some(self.0.build_id.start + slide),
            (self.0.build_id.end - self.0.build_id.start) as usize,
        );
        if !has_same_notes && !has_same(symbol("linux_banner"), guest.as_bytes().len() + 1) {
            return Err(WrongKernel::OtherBuild { file: self.banner(), guest });
        }
        if slide != 0 && self.0.relocations.is_empty() {
            return Err(WrongKernel::NoRelocations);
        }
        Ok(reference)
    }
}

impl fmt::Debug for KernelFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("KernelFile").field(&self.banner()).finish()
    }
}

impl Reference {
    /// What the file has in place of these bytes. Where it has nothing, they stay.
    pub fn shipped(&self, start: VirtAddr, live: &[u8]) -> Vec<u8> {
        let mut bytes = live.to_vec();
        self.file.overlay(start - self.slide, self.slide, &mut bytes);
        bytes
    }

    /// The kernel's jump labels and static calls, as the file lists them.
    pub fn listed_sites(&self, kernel: &Kernel) -> Result<Vec<Site>, Unreadable> {
        listed_sites(kernel, None, &|at, into| {
            self.file.overlay(at - self.slide, self.slide, into);
            Ok(())
        })
    }

    fn holds(&self, start: VirtAddr, live: &[u8]) -> bool {
        let unlike: Vec<u8> = live.iter().map(|byte| !byte).collect();
        !live.is_empty() && self.shipped(start, &unlike) == live
    }
}
