//! What a tracer has changed in a guest. It is written before each change, so that another process
//! can undo them all, and can tell them from an intruder's.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, thread};

use exoscope_memory::Refusal;
use rustix::process::geteuid;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;
/// The guardian of a tracer that has just been killed needs a moment.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);
const LOCK_RETRY: Duration = Duration::from_millis(20);

/// Each entry may be true of the guest, and nothing else is.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Record {
    version: u32,
    /// The guest's own byte, for each physical address that holds an `int3` of ours.
    pub patches: BTreeMap<u64, u8>,
    /// Whether we hold the guest still.
    pub paused: bool,
    /// Whether we listen to Xen's events, or QEMU's stub has answered us.
    pub listening: bool,
    /// The frames whose rights or bytes we have changed.
    pub frames: BTreeSet<u64>,
    /// The frames that we have added.
    pub shadows: BTreeSet<u64>,
    /// Whether we have switched Xen's views on.
    pub views: bool,
    /// The domain's limit of pages before we raised it.
    pub page_limit: Option<u64>,
    /// The socket of a stub that was there before us. With none, the stub is ours.
    pub socket: Option<PathBuf>,
}

/// Where one machine's record lies.
#[derive(Clone)]
pub(crate) struct Shelf {
    pub path: PathBuf,
}

/// The sole right to trace a machine, which a child process shares.
pub(crate) struct Claim {
    pub shelf: Shelf,
    record: Record,
    lock: File,
}

impl Shelf {
    /// `machine` must mean no other machine until the host reboots.
    pub fn of(machine: &str) -> Self {
        let user = geteuid();
        let folder = match env::var_os("EXOSCOPE_RUN_DIR") {
            Some(folder) => folder.into(),
            None if user.is_root() => "/run/exoscope".into(),
            None => PathBuf::from(format!("/tmp/exoscope-{}", user.as_raw())),
        };
        Self { path: folder.join(format!("{machine}.json")) }
    }

    fn folder(&self) -> &Path {
        self.path.parent().expect("it was joined to one")
    }

    /// A forged record could hide a change, or have us write to the guest.
    fn ensure_private(&self) -> io::Result<()> {
        let folder = fs::symlink_metadata(self.folder())?;
        if folder.is_dir() && folder.uid() == geteuid().as_raw() && folder.mode() & 0o022 == 0 {
            return Ok(());
        }
        Err(io::Error::other("its folder is a link, or others can write to it"))
    }

    /// Makes the folder if need be. The handle tells when it changed, and nothing of what it holds.
    pub fn open_folder(&self) -> io::Result<File> {
        DirBuilder::new().recursive(true).mode(0o700).create(self.folder())?;
        self.ensure_private()?;
        File::options().read(true).custom_flags(libc::O_PATH).open(self.folder())
    }

    /// The guest's own bytes, where the record can be believed.
    pub fn originals(&self) -> BTreeMap<u64, u8> {
        self.load().ok().flatten().unwrap_or_default().patches
    }

    pub fn load(&self) -> io::Result<Option<Record>> {
        let bytes = match fs::read(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            bytes => bytes?,
        };
        self.ensure_private()?;
        match serde_json::from_slice::<Record>(&bytes)? {
            record if record.version == VERSION => Ok(Some(record)),
            Record { version, .. } => {
                Err(io::Error::other(format!("it has version {version}, and not {VERSION}")))
            }
        }
    }

    /// Says that the guest is as it was.
    pub fn clear(&self) -> io::Result<()> {
        fs::remove_file(&self.path).or_else(|error| match error.kind() {
            ErrorKind::NotFound => Ok(()),
            _ => Err(error),
        })
    }

    /// Whether there is a record that no tracer or guardian looks after.
    pub fn is_orphaned(&self) -> bool {
        let lock = || File::open(self.path.with_extension("lock"));
        self.path.exists() && lock().is_ok_and(|lock| lock.try_lock_shared().is_ok())
    }

    /// Takes the machine over, with whatever an earlier tracer has left.
    pub fn claim(&self) -> Result<Claim, Refusal> {
        let open = || {
            self.open_folder()?;
            File::create(self.path.with_extension("lock"))
        };
        let lock = open().map_err(|error| self.trouble(&error))?;
        let deadline = Instant::now() + LOCK_PATIENCE;
        while let Err(error) = lock.try_lock() {
            match error {
                TryLockError::Error(error) => return Err(self.trouble(&error)),
                TryLockError::WouldBlock if Instant::now() < deadline => thread::sleep(LOCK_RETRY),
                TryLockError::WouldBlock => return Err(super::taken()),
            }
        }
        let record = Record { version: VERSION, ..Record::default() };
        Ok(Claim { shelf: self.clone(), record, lock })
    }

    pub fn trouble(&self, error: &io::Error) -> Refusal {
        Refusal::new(
            format!("the record of its breakpoints, {}, is unusable: {error}", self.path.display()),
            "mend that, or set EXOSCOPE_RUN_DIR to a folder that only this user can write to",
        )
    }
}

impl Claim {
    pub fn record(&self) -> &Record {
        &self.record
    }

    /// Changes the record, which others see whole or not at all.
    pub fn note<T>(&mut self, change: impl FnOnce(&mut Record) -> T) -> Result<T, Refusal> {
        let outcome = change(&mut self.record);
        let draft = self.shelf.path.with_extension("new");
        let save = || {
            fs::write(&draft, serde_json::to_vec(&self.record)?)?;
            fs::rename(&draft, &self.shelf.path)
        };
        save().map(|()| outcome).map_err(|error| self.shelf.trouble(&error))
    }

    /// Says whether we hold the guest still, unless the record says so already.
    pub fn note_paused(&mut self, is_paused: bool) -> Result<(), Refusal> {
        if self.record.paused == is_paused {
            Ok(())
        } else {
            self.note(|record| record.paused = is_paused)
        }
    }

    pub fn descriptor(&self) -> RawFd {
        self.lock.as_raw_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    fn shelf_with(text: &str) -> (tempfile::TempDir, Shelf) {
        let folder = tempfile::tempdir().unwrap();
        let shelf = Shelf { path: folder.path().join("xen-1.json") };
        fs::write(&shelf.path, text).unwrap();
        (folder, shelf)
    }

    #[test]
    fn a_record_of_the_first_version_opens_whole() {
        let (_folder, shelf) = shelf_with(
            r#"{"version":1,"patches":{"4097":15},"paused":true,"listening":true,"frames":[1],
            "shadows":[2359296],"views":true,"page_limit":65792,"socket":"/run/web.gdb"}"#,
        );
        let expected = Record {
            version: 1,
            patches: [(4097, 15)].into(),
            paused: true,
            listening: true,
            frames: [1].into(),
            shadows: [2_359_296].into(),
            views: true,
            page_limit: Some(65_792),
            socket: Some("/run/web.gdb".into()),
        };
        assert_eq!(shelf.load().unwrap(), Some(expected));
    }

    #[test]
    fn a_record_that_is_newer_damaged_or_open_to_others_is_not_believed() {
        for (text, cause) in [(r#"{"version":2}"#, "version 2"), (r#"{"vers"#, "EOF")] {
            let error = shelf_with(text).1.load().unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
        let (folder, shelf) = shelf_with(r#"{"version":1}"#);
        fs::set_permissions(&folder, PermissionsExt::from_mode(0o777)).unwrap();
        assert!(shelf.load().unwrap_err().to_string().contains("others can write"));
    }
}
