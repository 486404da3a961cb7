//! Loads Xen's stable libraries. Their file names fix their functions' types.
#![allow(unsafe_code)]

use std::ffi::{c_uint, c_void};
use std::io;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::OpenError;

/// A library that stays loaded, so that its functions stay valid.
pub(super) struct Library {
    library: ManuallyDrop<libloading::Library>,
    package: String,
}

/// What a library's `open` gave. The libraries let threads share it.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Connection(NonNull<c_void>);

// SAFETY: libxencall locks its buffers, and the others keep only a descriptor.
unsafe impl Send for Connection {}
// SAFETY: as above.
unsafe impl Sync for Connection {}

/// `xentoollog_logger`. Without one, the libraries write to standard error.
#[repr(C)]
pub(super) struct Logger {
    message: extern "C" fn(),
    progress: Option<extern "C" fn()>,
    destroy: Option<extern "C" fn()>,
}

extern "C" fn ignore() {}

pub(super) static SILENT: Logger = Logger { message: ignore, progress: None, destroy: None };

/// The libraries have locks for the whole process, which they take for a buffer, and to open or close a
/// connection. A child that was forked meanwhile would wait for them for ever. So this is held around
/// each such call, and around the fork of a child that makes any.
pub(super) fn exclude_fork() -> MutexGuard<'static, ()> {
    static LOCK: Mutex<()> = Mutex::new(());
    LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Library {
    pub fn load(file: &str) -> Result<Self, OpenError> {
        // The number in a library's file name ends the name of its package.
        Self::load_from(file, file.replace(".so.", ""))
    }

    /// For a library that has no package of its own.
    pub fn load_from(file: &str, package: String) -> Result<Self, OpenError> {
        let _alone = exclude_fork();
        // SAFETY: Xen's libraries do nothing when they are loaded.
        let library =
            unsafe { libloading::Library::new(file) }.map_err(|error| lacking(&package, &error))?;
        Ok(Self { library: ManuallyDrop::new(library), package })
    }

    /// # Safety
    ///
    /// `F` must be the function's type.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, OpenError> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        let symbol = unsafe { self.library.get::<F>(name.as_bytes()) };
        Ok(*symbol.map_err(|error| lacking(&self.package, &error))?)
    }

    /// Opens the privileged device.
    ///
    /// # Safety
    ///
    /// The function must take a logger and flags, and return a handle.
    pub unsafe fn connect(&self, open: &str, driver: &str) -> Result<Connection, OpenError> {
        type Open = unsafe extern "C" fn(*const Logger, c_uint) -> Option<Connection>;
        let _alone = exclude_fork();
        // SAFETY: the caller vouches for the type, and the libraries only read the logger.
        unsafe { self.function::<Open>(open)?(&SILENT, 0) }.ok_or_else(|| {
            refused("Xen's privileged device", &format!("load its driver: modprobe {driver}"))
        })
    }
}

fn lacking(package: &str, error: &libloading::Error) -> OpenError {
    OpenError::unusable(
        format!("Xen's library cannot be loaded: {error}"),
        format!("install Xen's tools; on Debian and Ubuntu: apt-get install {package}"),
    )
}

/// Why the last call could not open something, where `hint` is for any cause but a lack of rights.
pub(super) fn refused(what: &str, hint: &str) -> OpenError {
    let error = io::Error::last_os_error();
    match error.kind() {
        io::ErrorKind::PermissionDenied => OpenError::denied(
            format!("permission denied: only root may open {what}"),
            "run as root",
        ),
        _ => OpenError::unusable(format!("{what} cannot be opened: {error}"), hint),
    }
}
