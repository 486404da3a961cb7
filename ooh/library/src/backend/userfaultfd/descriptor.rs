//! A userfaultfd. Its requests touch no `errno`, so a bare thread may make them.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use linux_raw_sys::general::{
    UFFD_FEATURE_MINOR_HUGETLBFS, UFFD_FEATURE_PAGEFAULT_FLAG_WP, UFFD_FEATURE_WP_ASYNC,
    UFFD_USER_MODE_ONLY, uffdio_api, uffdio_continue, uffdio_range, uffdio_register,
    uffdio_writeprotect,
};
use linux_raw_sys::ioctl::{
    UFFDIO_API, UFFDIO_CONTINUE, UFFDIO_REGISTER, UFFDIO_UNREGISTER, UFFDIO_WAKE,
    UFFDIO_WRITEPROTECT,
};
use rustix::io::{self, Errno};
use rustix::ioctl::{Opcode, Updater, ioctl};
use rustix::mm::{UserfaultfdFlags, userfaultfd};

use crate::error::{Error, ErrorKind, Result};
use crate::forks::ParentOnly;
use crate::process::Process;
use crate::ptrace::descriptor_from;

const API: u64 = 0xaa;
const REGISTER_MODE_WP: u64 = 1 << 1;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    /// A thread that writes to a protected page waits for a handler.
    Blocking,
    Asynchronous,
}

pub(super) struct Descriptor(pub ParentOnly);

impl Descriptor {
    pub fn open(process: &Process, mode: Mode) -> Result<Self> {
        // The asynchronous mode serves the kernel's own writes even so, and then needs no privilege.
        let reach = if mode == Mode::Asynchronous { UFFD_USER_MODE_ONLY } else { 0 };
        let flags = UserfaultfdFlags::CLOEXEC
            | UserfaultfdFlags::NONBLOCK
            | UserfaultfdFlags::from_bits_retain(reach);
        // SAFETY: a descriptor with nothing registered changes no memory.
        let own = unsafe { userfaultfd(flags) };
        // The other process is left alone unless this kernel has the mode.
        let own = Self::handshake(own, mode)?;
        if process.is_own {
            return Ok(own);
        }
        Self::handshake(descriptor_from(process, libc::SYS_userfaultfd, flags.bits().into())?, mode)
    }

    fn handshake(made: io::Result<OwnedFd>, mode: Mode) -> Result<Self> {
        let (features, release) = match mode {
            // The second came with the bit in `pagemap`, and with `UFFDIO_CONTINUE`.
            Mode::Blocking => {
                (UFFD_FEATURE_PAGEFAULT_FLAG_WP | UFFD_FEATURE_MINOR_HUGETLBFS, "5.13")
            }
            Mode::Asynchronous => (UFFD_FEATURE_WP_ASYNC, "6.7"),
        };
        let mut api = uffdio_api { api: API, features: features.into(), ioctls: 0 };
        let descriptor = made
            .map(ParentOnly::new)
            .map(Self)
            .and_then(|own| own.request::<UFFDIO_API, _>(&mut api).map(|()| own));
        descriptor.map_err(|errno| match errno {
            Errno::NOSYS | Errno::INVAL => {
                Error::unavailable(format!("it takes Linux {release} or later, with userfaultfd"))
            }
            Errno::PERM if mode == Mode::Blocking => Error::new(
                ErrorKind::Denied,
                "both processes need CAP_SYS_PTRACE, unless vm.unprivileged_userfaultfd is 1",
            ),
            _ => Error::of("make a userfaultfd")(errno),
        })
    }

    /// No page is protected afterwards. One that `mremap` took out of a registration may have kept the mark
    /// of protection, though it can be written.
    pub fn register(&self, range: &Range<u64>) -> io::Result<()> {
        self.take(range)?;
        self.protect(range, false)
    }

    /// Linux may let one userfaultfd end another's registration, but never lets it take one over.
    pub fn unregister(&self, range: &Range<u64>) -> io::Result<()> {
        self.take(range)?;
        self.request::<UFFDIO_UNREGISTER, _>(&mut span(range))
    }

    fn take(&self, range: &Range<u64>) -> io::Result<()> {
        let mut request = uffdio_register { range: span(range), mode: REGISTER_MODE_WP, ioctls: 0 };
        self.request::<UFFDIO_REGISTER, _>(&mut request)
    }

    /// Ends all protection, by putting another file in its place.
    pub fn give_up(&self, other: &OwnedFd) {
        // SAFETY: the number stays open, and its owner's.
        unsafe { libc::dup3(other.as_raw_fd(), self.0.as_fd().as_raw_fd(), libc::O_CLOEXEC) };
    }

    /// No request asks this. But this one finds the registration before it refuses anonymous memory.
    pub fn is_registered(&self, range: &Range<u64>) -> bool {
        let mut request = uffdio_continue { range: span(range), mode: 0, mapped: 0 };
        self.request::<UFFDIO_CONTINUE, _>(&mut request) == Err(Errno::INVAL)
    }

    /// Lifting the protection wakes whoever waits.
    pub fn protect(&self, range: &Range<u64>, is_on: bool) -> io::Result<()> {
        let mut request = uffdio_writeprotect { range: span(range), mode: is_on.into() };
        self.request::<UFFDIO_WRITEPROTECT, _>(&mut request)
    }

    pub fn wake(&self, range: &Range<u64>) {
        let _ = self.request::<UFFDIO_WAKE, _>(&mut span(range));
    }

    fn request<const CODE: Opcode, T>(&self, argument: &mut T) -> io::Result<()> {
        // SAFETY: each caller passes its request's structure, and none changes the bytes of a page.
        unsafe { ioctl(&self.0, Updater::<CODE, T>::new(argument)) }
    }
}

fn span(range: &Range<u64>) -> uffdio_range {
    uffdio_range { start: range.start, len: range.end - range.start }
}
