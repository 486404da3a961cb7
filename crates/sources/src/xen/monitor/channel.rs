//! Xen's libraries for event channels and for device models.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};

use crate::OpenError;
use crate::xen::library::{Connection, Library, exclude_fork};

const SELF: u32 = 0x7ff0;

type OnPort = unsafe extern "C" fn(Connection, u32) -> c_int;
type OnConnection = unsafe extern "C" fn(Connection) -> c_int;

/// libxenevtchn.
pub(super) struct Channels {
    connection: Connection,
    offer: OnPort,
    bind: unsafe extern "C" fn(Connection, u32, u32) -> c_int,
    notify: OnPort,
    descriptor: OnConnection,
    pending: OnConnection,
    unmask: OnPort,
    close: OnConnection,
}

/// libxendevicemodel.
pub(in crate::xen) struct DeviceModel {
    connection: Connection,
    inject: unsafe extern "C" fn(Connection, u16, c_int, u8, u8, u32, u8, u64) -> c_int,
    modified: unsafe extern "C" fn(Connection, u16, u64, u32) -> c_int,
    close: OnConnection,
}

fn checked(value: c_int) -> io::Result<u32> {
    value.try_into().map_err(|_| io::Error::last_os_error())
}

impl Channels {
    pub fn open() -> Result<Self, OpenError> {
        let library = Library::load("libxenevtchn.so.1")?;
        // SAFETY: the types are those of `xenevtchn.h`.
        unsafe {
            Ok(Self {
                offer: library.function("xenevtchn_bind_unbound_port")?,
                bind: library.function("xenevtchn_bind_interdomain")?,
                notify: library.function("xenevtchn_notify")?,
                descriptor: library.function("xenevtchn_fd")?,
                pending: library.function("xenevtchn_pending")?,
                unmask: library.function("xenevtchn_unmask")?,
                close: library.function("xenevtchn_close")?,
                connection: library.connect("xenevtchn_open", "xen-evtchn")?,
            })
        }
    }

    /// Returns our port for a domain's.
    pub fn bind(&self, domain: u32, port: u32) -> io::Result<u32> {
        // SAFETY: the connection is open.
        checked(unsafe { (self.bind)(self.connection, domain, port) })
    }

    /// A port whose signals come back to us. With it, a wait is one `read` and needs no `poll`.
    pub fn bind_loop(&self) -> io::Result<u32> {
        // SAFETY: the connection is open.
        self.bind(SELF, checked(unsafe { (self.offer)(self.connection, SELF) })?)
    }

    pub fn notify(&self, port: u32) -> io::Result<()> {
        // SAFETY: the connection is open.
        checked(unsafe { (self.notify)(self.connection, port) }).map(drop)
    }

    /// Whether [`Self::wait`] can return at once, within a time. A signal to this process ends that.
    pub fn is_signalled(&self, within: Duration) -> io::Result<bool> {
        // SAFETY: the connection is open, and its descriptor lasts as long.
        let descriptor = unsafe {
            BorrowedFd::borrow_raw(checked((self.descriptor)(self.connection))? as c_int)
        };
        let within = within.try_into().map_err(io::Error::other)?;
        match poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&within)) {
            Err(rustix::io::Errno::INTR) => Ok(false),
            ready => Ok(ready? > 0),
        }
    }

    /// Waits for a signal, and returns its port.
    pub fn wait(&self) -> io::Result<u32> {
        // SAFETY: the connection is open.
        unsafe {
            let port = checked((self.pending)(self.connection))?;
            checked((self.unmask)(self.connection, port)).map(|_| port)
        }
    }
}

impl DeviceModel {
    pub fn open() -> Result<Self, OpenError> {
        let library = Library::load("libxendevicemodel.so.1")?;
        // SAFETY: the types are those of `xendevicemodel.h`.
        unsafe {
            Ok(Self {
                inject: library.function("xendevicemodel_inject_event")?,
                modified: library.function("xendevicemodel_modified_memory")?,
                close: library.function("xendevicemodel_close")?,
                connection: library.connect("xendevicemodel_open", "xen-privcmd")?,
            })
        }
    }

    /// Has a vCPU take an exception: `#BP` after an instruction of this length, or else `#UD`.
    pub fn inject(&self, domain: u16, vcpu: u32, breakpoint: Option<u8>) -> io::Result<()> {
        const NO_ERROR_CODE: u32 = !0;
        let (vector, kind, len) = breakpoint.map_or((6, 3, 0), |len| (3, 6, len));
        // SAFETY: the connection is open.
        checked(unsafe {
            (self.inject)(
                self.connection,
                domain,
                vcpu as c_int,
                vector,
                kind,
                NO_ERROR_CODE,
                len,
                0,
            )
        })
        .map(drop)
    }

    /// Enters frames in the log of dirty ones, so that a migration that is under way sends them again.
    pub fn mark_changed(&self, domain: u16, first: u64, count: u32) -> io::Result<()> {
        // SAFETY: the connection is open.
        checked(unsafe { (self.modified)(self.connection, domain, first, count) }).map(drop)
    }
}

impl Drop for Channels {
    fn drop(&mut self) {
        let _alone = exclude_fork();
        // SAFETY: nothing uses the connection after this.
        unsafe { (self.close)(self.connection) };
    }
}

impl Drop for DeviceModel {
    fn drop(&mut self) {
        let _alone = exclude_fork();
        // SAFETY: nothing uses the connection after this.
        unsafe { (self.close)(self.connection) };
    }
}
