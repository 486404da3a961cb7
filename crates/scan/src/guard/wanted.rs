//! The content that a thread is about to use, if the policy covers it.

use exoscope_detect::FileUse;
use exoscope_linux::{Files, GuestText, Intent, Look, Purpose, Stance, Stored, Unreadable};
use exoscope_memory::VirtAddr;
use exoscope_memory::x86_64::Context;

use super::job::Origin;
use super::known::KnownFiles;
use super::{OpenFilter, Policy};

pub(super) struct Wanted {
    pub origin: Origin,
    pub size: u64,
    pub stored: Option<Stored>,
    pub stance: Stance,
    purpose: Purpose,
    /// The `struct file` whose path the thread knows it by.
    file: Option<VirtAddr>,
}

impl Wanted {
    /// Stands for one whose structures cannot be read.
    pub const UNKNOWN: Self = Self::in_memory(VirtAddr(0), 0, Purpose::Open);

    const fn in_memory(at: VirtAddr, size: u64, purpose: Purpose) -> Self {
        Self {
            origin: Origin::Memory(at),
            size,
            stored: None,
            stance: Stance::Free,
            purpose,
            file: None,
        }
    }

    /// Forgets the file too, if the thread may change it unseen.
    pub fn of(
        look: &Look<'_>,
        intent: Intent,
        policy: &Policy,
        known: &mut KnownFiles,
    ) -> Result<Option<Self>, Unreadable> {
        let (file, purpose, may_write, stance) = match intent {
            Intent::File { file, purpose, may_write, stance } => (file, purpose, may_write, stance),
            Intent::Module(at, size) => {
                return Ok(Some(Self::in_memory(at, size, Purpose::Module)));
            }
            Intent::Nothing | Intent::Unmount(_) => return Ok(None),
        };
        let files = look.files()?;
        let filter = policy.opens.as_ref().filter(|_| purpose == Some(Purpose::Open));
        let purpose = purpose.filter(|_| filter.is_none_or(|filter| passes(&files, file, filter)));
        if purpose.is_none() && !may_write {
            return Ok(None);
        }
        let Some(stored) = files.stored(file)? else { return Ok(None) };
        if may_write {
            known.forget(stored.contents);
        }
        let (size, largest) = (stored.size, filter.and_then(|filter| filter.max_size));
        let is_covered = (1..=largest.unwrap_or(u64::MAX)).contains(&size);
        Ok(purpose.filter(|_| is_covered).map(|purpose| Self {
            origin: Origin::Cache(stored.contents),
            size,
            stored: Some(stored),
            stance,
            purpose,
            file: Some(file),
        }))
    }

    pub fn describe(&self, look: &Look<'_>, context: &Context) -> FileUse {
        let path = match (self.file, self.purpose) {
            (Some(file), _) => look.files().ok().and_then(|files| path(&files, file)),
            (None, Purpose::Module) => Some("[module in memory]".into()),
            (None, _) => None,
        };
        let caller = look.caller(context).unwrap_or_default();
        FileUse::new(caller, path.unwrap_or_else(|| "[unknown]".into()), self.size, self.purpose)
    }
}

fn path(files: &Files<'_, '_>, file: VirtAddr) -> Option<GuestText> {
    files.path(files.file(file).ok()?.place).ok()
}

/// A file whose name cannot be read passes.
fn passes(files: &Files<'_, '_>, file: VirtAddr, filter: &OpenFilter) -> bool {
    let name = || files.name(files.file(file).ok()?.place.dentry).ok();
    (filter.extensions.is_empty() || name().is_none_or(|name| filter.passes_name(name.as_bytes())))
        && (!filter.needs_path()
            || path(files, file).is_none_or(|path| filter.passes_path(path.as_bytes())))
}
