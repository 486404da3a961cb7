//! For exoscope's own service and bindings. It is no part of the library, and may change in any release.

pub mod bare;

use std::ffi::OsStr;
use std::fs::File;
use std::ops::ControlFlow;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use exoscope_detect::WatchError;
use exoscope_memory::Source;
use exoscope_sources::Opened;

use crate::draft::Draft;
use crate::error::Problem;
use crate::{Dump, DumpOptions, Error, Result, dump, guest};

/// Opens a target, and reads none of its memory.
pub fn open(target: &OsStr) -> Result<Opened> {
    let (mut opened, _) = guest::open(target)?;
    opened.find_writer();
    Ok(opened)
}

/// The error with its hint.
pub fn explain(error: WatchError, name: &str) -> Error {
    Problem::from(error).at(&name.into())
}

/// An image and its manifest, which one process can make and another can fill.
pub struct DumpFiles {
    pub(crate) image: Draft,
    pub(crate) manifest: Draft,
}

impl DumpFiles {
    /// Both are empty, and have no names yet.
    pub fn new(path: &Path) -> Result<Self> {
        Ok(Self { image: Draft::new(path)?, manifest: Draft::new(&manifest_path(path))? })
    }

    /// What [`Self::adopt`] takes.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.image.file.as_fd(), self.manifest.file.as_fd()]
    }

    /// Those of another process.
    pub fn adopt([image, manifest]: [File; 2], path: &Path) -> Self {
        Self {
            image: Draft::adopt(image, path.into()),
            manifest: Draft::adopt(manifest, manifest_path(path)),
        }
    }

    /// Writes both, with no pause.
    pub fn fill(&self, source: &Source) -> Result<Dump> {
        let (name, options) = (source.name.as_str().into(), DumpOptions::default());
        dump::fill(source, name, self, &options, &mut |_| ControlFlow::Continue(()))
    }

    /// Gives both their names, or neither.
    pub fn publish(self) -> Result<()> {
        self.image.publish_with(self.manifest)
    }
}

fn manifest_path(image: &Path) -> PathBuf {
    let mut path = image.to_owned();
    path.as_mut_os_string().push(".manifest.json");
    path
}
