//! The client's end of a vchan that a guest offers. libxenvchan takes the rings' sizes once, and
//! refuses indexes that make no sense.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int, c_void};
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::host::Xen;
use super::library::{Library, Logger, SILENT, exclude_fork};
use crate::OpenError;

/// The start of `struct libxenvchan`.
#[repr(C)]
struct Channel {
    handles: [*mut c_void; 3],
    port: u32,
    flags: u8,
}

const BLOCKING: u8 = 1 << 2;

type OnChannel<T> = unsafe extern "C" fn(NonNull<Channel>) -> T;
type Transfer<T> = unsafe extern "C" fn(NonNull<Channel>, T, usize) -> c_int;

/// A stream whose reads and writes never wait. While it is open, a destroyed guest stays a zombie.
pub struct Vchan {
    channel: NonNull<Channel>,
    read: Transfer<*mut u8>,
    write: Transfer<*const u8>,
    wait: OnChannel<c_int>,
    descriptor: OnChannel<c_int>,
    close: OnChannel<()>,
}

// SAFETY: the library ties a channel to no thread.
unsafe impl Send for Vchan {}

impl Vchan {
    /// Takes up the offer in a folder of the guest's part of XenStore, if there is a sound one.
    pub fn connect(domain: u16, folder: &str) -> Result<Option<Self>, OpenError> {
        type Connect = unsafe extern "C" fn(*const Logger, c_int, *const c_char) -> *mut Channel;
        let version = &Xen::get()?.version;
        let library = Library::load_from(
            &format!("libxenvchan.so.{version}"),
            format!("libxenmisc{version}"),
        )?;
        let path = CString::new(format!("/local/domain/{domain}/{folder}")).unwrap_or_default();
        // SAFETY: the types are those of `libxenvchan.h`.
        unsafe {
            let connect: Connect = library.function("libxenvchan_client_init")?;
            let (read, write) =
                (library.function("libxenvchan_read")?, library.function("libxenvchan_write")?);
            let (wait, close) =
                (library.function("libxenvchan_wait")?, library.function("libxenvchan_close")?);
            let descriptor = library.function("libxenvchan_fd_for_select")?;
            let _alone = exclude_fork();
            Ok(NonNull::new(connect(&SILENT, domain.into(), path.as_ptr())).map(|channel| {
                // The library leaves this flag as `malloc` gave it.
                (*channel.as_ptr()).flags &= !BLOCKING;
                Self { channel, read, write, wait, descriptor, close }
            }))
        }
    }

    /// Reads what is there, and asks for a signal if that is less.
    pub fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        // SAFETY: the channel is open, and the size is the slice's.
        moved(unsafe { (self.read)(self.channel, bytes.as_mut_ptr(), bytes.len()) })
    }

    /// Writes what fits, and asks for a signal if that is less.
    pub fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // SAFETY: as above.
        moved(unsafe { (self.write)(self.channel, bytes.as_ptr(), bytes.len()) })
    }

    /// Waits for a signal from the guest, but no longer than this.
    pub fn wait(&mut self, time: Duration) -> io::Result<()> {
        let time = Timespec::try_from(time).map_err(io::Error::other)?;
        // SAFETY: the channel is open, and keeps its descriptor. With a signal pending, nothing waits.
        unsafe {
            let signals = BorrowedFd::borrow_raw((self.descriptor)(self.channel));
            match poll(&mut [PollFd::new(&signals, PollFlags::IN)], Some(&time)) {
                Ok(1..) => moved((self.wait)(self.channel)).map(drop),
                _ => Ok(()),
            }
        }
    }
}

fn moved(count: c_int) -> io::Result<usize> {
    count.try_into().map_err(|_| io::Error::other("the guest has closed its channel"))
}

impl Drop for Vchan {
    fn drop(&mut self) {
        let _alone = exclude_fork();
        // SAFETY: nothing uses the channel after this.
        unsafe { (self.close)(self.channel) }
    }
}
