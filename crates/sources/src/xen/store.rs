//! The guests, as XenStore lists them. A guest cannot write the keys that are read here.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char, c_uint, c_ulong, c_void};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::time::{Duration, SystemTime};
use std::{io, slice, thread};

use super::library::{Library, exclude_fork, refused};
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
    /// When the toolstack had built it, if it says.
    pub started: Option<SystemTime>,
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

/// One of those. The toolstack removes a domain's keys just before it destroys the domain.
pub(super) fn guest(id: u16) -> Result<Option<Entry>, OpenError> {
    ask(move |store| store.guest(id))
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
        let _ = sender.send(Store::open().and_then(|store| store.answer(question)));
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
    /// Why a request failed, other than for a key that is not there.
    failure: Cell<Option<io::Error>>,
}

impl Store {
    fn open() -> Result<Self, OpenError> {
        let library = Library::load("libxenstore.so.4")?;
        // SAFETY: the types are those of `xenstore.h`.
        unsafe {
            let (read, directory) =
                (library.function("xs_read")?, library.function("xs_directory")?);
            let close = library.function("xs_close")?;
            let _alone = exclude_fork();
            let handle =
                library.function::<unsafe extern "C" fn(c_ulong) -> *mut c_void>("xs_open")?(0);
            if handle.is_null() {
                return Err(refused("XenStore", DAEMON_HINT));
            }
            Ok(Self { handle, read, directory, close, failure: Cell::new(None) })
        }
    }

    fn answer<T>(&self, question: impl FnOnce(&Self) -> T) -> Result<T, OpenError> {
        let answer = question(self);
        let failed = |error| OpenError::unusable(format!("XenStore failed: {error}"), DAEMON_HINT);
        self.failure.take().map(failed).map_or(Ok(answer), Err)
    }

    fn guest(&self, id: u16) -> Option<Entry> {
        let key = |name: &str| self.text(&format!("/local/domain/{id}/{name}"));
        (id != 0 && key("target").is_none()).then_some(())?;
        let (name, home) = (key("name")?, key("vm").unwrap_or_default());
        let uuid = home.strip_prefix("/vm/").map(str::to_owned);
        let started = uuid.as_ref().and_then(|_| {
            let seconds = self.text(&format!("{home}/start_time"))?.parse().ok()?;
            SystemTime::UNIX_EPOCH.checked_add(Duration::try_from_secs_f64(seconds).ok()?)
        });
        let kind = self.text(&format!("/libxl/{id}/type")).map(|kind| kind.to_uppercase());
        Some(Entry { id, name, uuid, kind, started })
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
            if items.is_null() {
                let error = io::Error::last_os_error();
                if error.kind() != io::ErrorKind::NotFound {
                    self.failure.set(Some(error));
                }
                return None;
            }
            let copied = copy(slice::from_raw_parts(items, count as usize));
            libc::free(items.cast());
            Some(copied)
        }
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        let _alone = exclude_fork();
        // SAFETY: the handle is open, and is not used again.
        unsafe { (self.close)(self.handle) }
    }
}
