//! A private, sparse file that gets its name only when it is whole.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use exoscope_linux::GuestText;
use rustix::fs::{AtFlags, CWD, Mode, OFlags, fstatvfs, linkat, open};
use rustix::process::{Resource, getrlimit};
use sha2::{Digest, Sha256};
use tempfile::TempPath;

use crate::error::Problem;
use crate::{Error, ErrorKind, Result};

const BLOCK: usize = 4096;
const MIB: u64 = 1 << 20;
/// Room for the headers, the manifest and the file system's own records.
const MARGIN: u64 = 8 * MIB;

pub(crate) struct Draft {
    pub file: File,
    pub path: PathBuf,
    /// Its name meanwhile, on a file system whose files must have one.
    interim: Option<TempPath>,
}

impl Draft {
    pub fn new(path: &Path) -> Result<Self> {
        let create = || {
            match fs::symlink_metadata(path) {
                Ok(found) if found.is_dir() => return Err(io::ErrorKind::IsADirectory.into()),
                Ok(_) => return Err(io::ErrorKind::AlreadyExists.into()),
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                Err(error)
                    if path.file_name().is_none()
                        || path.as_os_str().as_encoded_bytes().ends_with(b"/") =>
                {
                    return Err(error);
                }
                Err(_) => {}
            }
            // With no name, it is gone however this process ends.
            let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
            match open(folder(path), flags, Mode::RUSR | Mode::WUSR) {
                Ok(file) => Ok(Self { file: file.into(), path: path.into(), interim: None }),
                Err(rustix::io::Errno::OPNOTSUPP) => Self::named(path),
                Err(error) => Err(error.into()),
            }
        };
        create().map_err(|error| failure(path, &error))
    }

    /// One that another process has made, and will publish.
    pub fn adopt(file: File, path: PathBuf) -> Self {
        Self { file, path, interim: None }
    }

    fn named(path: &Path) -> io::Result<Self> {
        let interim = tempfile::Builder::new()
            .prefix("exoscope-")
            .suffix(".partial")
            .tempfile_in(folder(path));
        let (file, interim) = interim?.into_parts();
        Ok(Self { file, path: path.into(), interim: Some(interim) })
    }

    /// Fails unless the file may grow to `size`, of which `stored` bytes are not holes.
    pub fn ensure_room(&self, stored: u64, size: u64) -> Result<()> {
        let lack = |needed: u64, has: u64, limit: &str, hint: &str| {
            let cause = format!(
                "it needs up to {} MiB, and {limit} {} MiB",
                (needed + MARGIN).div_ceil(MIB),
                has / MIB
            );
            if needed + MARGIN > has { Err(unwritable(&self.path, cause, hint)) } else { Ok(()) }
        };
        let limit = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
        lack(size, limit, "this process may write files of", "raise the limit with `ulimit -f`")?;
        // Some file systems in user space give no figures.
        let Some(space) = fstatvfs(&self.file).ok().filter(|space| space.f_blocks > 0) else {
            return Ok(());
        };
        lack(
            stored,
            space.f_bavail.saturating_mul(space.f_frsize),
            "its file system has room for",
            NO_ROOM,
        )
    }

    /// Writes its first bytes, and makes the rest a hole.
    pub fn start(&self, bytes: &[u8], size: u64) -> Result<()> {
        self.checked(self.file.set_len(size))?;
        self.write(0, bytes)
    }

    /// Writes all but the blocks of zeros, which stay holes.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let is_data: Vec<bool> =
            bytes.chunks(BLOCK).map(|block| *block != [0; BLOCK][..block.len()]).collect();
        let mut start = 0;
        for run in is_data.chunk_by(bool::eq) {
            let end = bytes.len().min(start + run.len() * BLOCK);
            if run[0] {
                self.checked(self.file.write_all_at(&bytes[start..end], offset + start as u64))?;
            }
            start = end;
        }
        Ok(())
    }

    /// Reads it back, and tells `progress` how far that has come.
    pub fn sha256(&self, mut progress: impl FnMut(u64) -> Result<()>) -> Result<String> {
        let size = self.checked(self.file.metadata())?.len();
        let (mut hash, mut buffer) = (Sha256::new(), vec![0; MIB as usize]);
        for offset in (0..size).step_by(buffer.len()) {
            progress(offset)?;
            let part = &mut buffer[..MIB.min(size - offset) as usize];
            self.checked(self.file.read_exact_at(part, offset))?;
            hash.update(part);
        }
        Ok(format!("{:x}", hash.finalize()))
    }

    /// Waits until it is on disk, and returns how much room it takes there.
    pub fn settle(&self) -> Result<u64> {
        self.checked(self.file.sync_all())?;
        Ok(self.checked(self.file.metadata())?.blocks() * 512)
    }

    /// Gives both their names, or neither. Whoever sees this one can count on the other.
    pub fn publish_with(self, companion: Self) -> Result<()> {
        let other = companion.path.clone();
        companion.publish()?;
        self.publish().inspect_err(|_| drop(fs::remove_file(other)))
    }

    /// Gives it its name, unless another file has taken that since.
    pub fn publish(self) -> Result<()> {
        let Self { file, path, interim } = self;
        let named = match interim {
            Some(interim) => interim.persist_noclobber(&path).map_err(|failed| failed.error),
            None => {
                let own = format!("/proc/self/fd/{}", file.as_raw_fd());
                linkat(CWD, own, CWD, &path, AtFlags::SYMLINK_FOLLOW).map_err(Into::into)
            }
        };
        named.map_err(|error| failure(&path, &error))?;
        // A folder may be writable and not readable. The name then reaches the disk a little later.
        let _ = File::open(folder(&path)).and_then(|folder| folder.sync_all());
        Ok(())
    }

    fn checked<T>(&self, outcome: io::Result<T>) -> Result<T> {
        outcome.map_err(|error| failure(&self.path, &error))
    }
}

const NO_ROOM: &str = "free some space, or write to another file system";

fn folder(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn failure(path: &Path, error: &io::Error) -> Error {
    use io::ErrorKind::{
        AlreadyExists, FileTooLarge, IsADirectory, NotFound, PermissionDenied, QuotaExceeded,
        ReadOnlyFilesystem, StorageFull,
    };
    let (cause, hint) = match error.kind() {
        AlreadyExists => ("it exists already".into(), "choose another name, or remove it first"),
        IsADirectory => ("it is a folder".into(), "give the name of a new file"),
        NotFound => ("there is no such folder".into(), "create the folder, or check the path"),
        PermissionDenied | ReadOnlyFilesystem => {
            (error.to_string(), "choose a folder that you may write to")
        }
        StorageFull | QuotaExceeded | FileTooLarge => (error.to_string(), NO_ROOM),
        _ => (error.to_string(), "check the path, and the disk that holds it"),
    };
    unwritable(path, cause, hint)
}

fn unwritable(path: &Path, cause: String, hint: &str) -> Error {
    Problem::new(ErrorKind::Unwritable, cause, hint)
        .at(&GuestText::from(path.as_os_str().as_encoded_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const WAYS: [fn(&Path) -> Draft; 2] =
        [|path| Draft::new(path).unwrap(), |path| Draft::named(path).unwrap()];

    #[test]
    fn either_kind_of_draft_is_private_and_has_holes() {
        for way in WAYS {
            let folder = tempfile::tempdir().unwrap();
            let [path, other] = ["image", "other"].map(|name| folder.path().join(name));
            let mut bytes = vec![0; 100 * BLOCK + 5];
            (bytes[BLOCK - 1], bytes[50 * BLOCK], bytes[100 * BLOCK + 4]) = (1, 2, 3);
            let draft = way(&path);
            draft.start(&bytes, bytes.len() as u64).unwrap();
            assert!(draft.settle().unwrap() < bytes.len() as u64 / 2 && !path.exists());
            draft.publish_with(way(&other)).unwrap();
            assert_eq!(fs::read(&path).unwrap(), bytes);
            assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o600);
            assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
        }
    }

    #[test]
    fn a_name_that_was_taken_meanwhile_is_not_replaced() {
        for way in WAYS {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("image");
            let (draft, companion) = (way(&path), way(&folder.path().join("other")));
            fs::write(&path, "theirs").unwrap();
            assert_eq!(draft.publish_with(companion).unwrap_err().cause(), "it exists already");
            assert_eq!(fs::read(&path).unwrap(), b"theirs");
            assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
        }
    }
}
