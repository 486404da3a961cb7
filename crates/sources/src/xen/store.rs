//! The guests, as XenStore lists them. A guest cannot write the keys that are read here.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_uint, c_ulong, c_void};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::time::Duration;
use std::{slice, thread};

use super::library::{Library, refused};
use crate::OpenError;

/// The library waits for ever if the daemon does not answer.
const PATIENCE: Duration = Duration::from_secs(5);
const DAEMON_HINT: &str = "check that xenstored runs: `xl list` must work";

/// One guest.
#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub id: u16,
    pub name: String,
    pub uuid: Option<String>,
    /// `PV`, `PVH` or `HVM`, if the toolstack says.
    pub kind: Option<String>,
}

/// Every domain but dom0 and those that serve another's devices, by id.
pub(super) fn guests() -> Result<Vec<Entry>, OpenError> {
    ask(|store| {
        let ids = store.list("/local/domain").into_iter().filter_map(|id| id.parse().ok());
        let mut guests: Vec<Entry> = ids.filter_map(|id| store.guest(id)).collect();
        guests.sort_by_key(|entry| entry.id);
        guests
    })
}

/// Whether the toolstack has removed a domain's keys, as it does just before destroying it.
pub(super) fn has_dropped(id: u16) -> bool {
    ask(move |store| store.guest(id).is_none()).unwrap_or(false)
}

fn ask<T: Send + 'static>(
    question: impl FnOnce(&Store) -> T + Send + 'static,
) -> Result<T, OpenError> {
    /// While a thread that was given up on still waits, no more are left waiting beside it.
    static IS_STUCK: AtomicBool = AtomicBool::new(false);
    let silent = || OpenError::unusable("XenStore does not answer", DAEMON_HINT);
    if IS_STUCK.load(Ordering::SeqCst) {
        return Err(silent());
    }
    let (sender, receiver) = mpsc::channel();
    let asker = thread::Builder::new().spawn(move || {
        let _ = sender.send(Store::open().map(|store| question(&store)));
    });
    let asker = asker.map_err(|error| OpenError::unusable(error.to_string(), "try again"))?;
    receiver.recv_timeout(PATIENCE).unwrap_or_else(|_| {
        IS_STUCK.store(true, Ordering::SeqCst);
        let _ = thread::Builder::new().spawn(move || {
            let _ = asker.join();
            IS_STUCK.store(false, Ordering::SeqCst);
        });
        Err(silent())
    })
}

type Fetch<T> = unsafe extern "C" fn(*mut c_void, u32, *const c_char, *mut c_uint) -> *mut T;

/// One connection of libxenstore's.
struct Store {
    handle: *mut c_void,
    read: Fetch<u8>,
    directory: Fetch<*const c_char>,
    close: unsafe extern "C" fn(*mut c_void),
}

impl Store {
    fn open() -> Result<Self, OpenError> {
        let library = Library::load("libxenstore.so.4")?;
        // SAFETY: the types are those of `xenstore.h`.
        unsafe {
            let (read, directory) =
                (library.function("xs_read")?, library.function("xs_directory")?);
            let close = library.function("xs_close")?;
            let handle =
                library.function::<unsafe extern "C" fn(c_ulong) -> *mut c_void>("xs_open")?(0);
            if handle.is_null() {
                return Err(refused("XenStore", DAEMON_HINT));
            }
            Ok(Self { handle, read, directory, close })
        }
    }

    fn guest(&self, id: u16) -> Option<Entry> {
        let key = |name: &str| self.text(&format!("/local/domain/{id}/{name}"));
        (id != 0 && key("target").is_none()).then_some(())?;
        Some(Entry {
            id,
            name: key("name")?,
            uuid: key("vm").and_then(|path| Some(path.strip_prefix("/vm/")?.to_owned())),
            kind: self.text(&format!("/libxl/{id}/type")).map(|kind| kind.to_uppercase()),
        })
    }

    fn text(&self, path: &str) -> Option<String> {
        self.fetch(self.read, path, |bytes| String::from_utf8_lossy(bytes).into_owned())
    }

    fn list(&self, path: &str) -> Vec<String> {
        // SAFETY: the names are strings within the block that `fetch` holds.
        let name =
            |&name: &*const c_char| unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned();
        self.fetch(self.directory, path, |names| names.iter().map(name).collect())
            .unwrap_or_default()
    }

    fn fetch<T, R>(&self, call: Fetch<T>, path: &str, copy: impl FnOnce(&[T]) -> R) -> Option<R> {
        let (path, mut count) = (CString::new(path).ok()?, 0);
        // SAFETY: outside a transaction, both calls give null or `count` items that we must free.
        unsafe {
            let items = call(self.handle, 0, path.as_ptr(), &mut count);
            let copied =
                (!items.is_null()).then(|| copy(slice::from_raw_parts(items, count as usize)));
            libc::free(items.cast());
            copied
        }
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        // SAFETY: the handle is open, and is not used again.
        unsafe { (self.close)(self.handle) }
    }
}
