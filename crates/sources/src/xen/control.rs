//! The control calls that have no stable library: a domain's state, its frames and its debt of pages.
//!
//! The structures are those of Xen's public `domctl.h` and `memory.h`, which are the same in each
//! known release. Xen itself refuses a domctl that names another version of the interface than its own.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_long, c_uint, c_void};
use std::{io, ptr};

use exoscope_memory::Run;

use super::library::{Connection, Library, exclude_fork};
use crate::OpenError;

pub(super) const HYPERCALL_MEMORY: c_uint = 12;
const MAXIMUM_RAM_PAGE: u64 = 2;
const MAXIMUM_GPFN: u64 = 14;
const GET_POD_TARGET: u64 = 17;
const HYPERCALL_DOMCTL: c_uint = 36;
const GET_DOMAIN_INFO: u32 = 5;

const STACK_TRIES: usize = 100;

const DYING: u32 = 1 << 0;
const HVM: u32 = 1 << 1;
const SHUT_DOWN: u32 = 1 << 2;
const PAUSED: u32 = 1 << 3;
const BLOCKED: u32 = 1 << 4;

/// `struct xen_domctl`.
#[repr(C)]
struct Request<T> {
    command: u32,
    interface: u32,
    domain: u16,
    padding: [u16; 3],
    body: T,
}

/// `struct xen_domctl_getdomaininfo`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct DomainInfo {
    id: u16,
    flags: u32,
    /// How many pages it owns, with any that it gave back and that are still mapped.
    pub pages: u64,
    pub page_limit: u64,
    other_counts: [u64; 4],
    cpu_time: u64,
    online_vcpus: u32,
    last_vcpu: u32,
    security_label: u32,
    pub uuid: [u8; 16],
}

/// `struct xen_pod_target`.
#[derive(Default)]
#[repr(C)]
struct PodTarget {
    sizes: [u64; 2],
    pages_in_reserve: u64,
    unbacked_frames: u64,
    domain: u16,
}

/// All that one domctl reads or writes. Xen copies the whole union of bodies, whichever is used.
#[repr(C)]
struct Exchange<T, A> {
    request: Request<T>,
    rest_of_union: [u8; 128],
    answer: A,
}

const _: () = {
    assert!(std::mem::offset_of!(Request<DomainInfo>, body.cpu_time) == 72);
    assert!(std::mem::offset_of!(Request<DomainInfo>, body.uuid) == 92);
};

impl DomainInfo {
    pub fn is_dying(&self) -> bool {
        self.flags & DYING != 0
    }

    pub fn is_paravirtualized(&self) -> bool {
        self.flags & HVM == 0
    }

    pub fn run(&self) -> Run {
        if self.flags & SHUT_DOWN != 0 {
            // A guest can give any number as its reason.
            match (self.flags >> 16) as u8 {
                0 => Run::PoweredOff,
                // A soft reset is how a guest boots another kernel with kexec.
                1 | 5 => Run::Rebooting,
                2 => Run::Suspended,
                _ => Run::Crashed,
            }
        } else if self.flags & PAUSED != 0 {
            if self.cpu_time == 0 { Run::Unstarted } else { Run::Paused }
        } else if self.flags & BLOCKED != 0 {
            Run::Idle
        } else {
            Run::Running
        }
    }

    pub fn vcpus(&self) -> std::ops::Range<u32> {
        // The last id is all ones until the domain has vCPUs.
        0..self.last_vcpu.wrapping_add(1)
    }
}

/// libxencall.
pub(super) struct Control {
    connection: Connection,
    /// The privileged device, which the connection holds open.
    pub descriptor: c_int,
    interface: u32,
    call: unsafe extern "C" fn(Connection, c_uint, u64) -> c_int,
    call_with_two: unsafe extern "C" fn(Connection, c_uint, u64, u64) -> c_long,
    allocate: unsafe extern "C" fn(Connection, usize) -> *mut c_void,
    free: unsafe extern "C" fn(Connection, *mut c_void),
}

impl Control {
    pub fn open(interface: u32) -> Result<Self, OpenError> {
        let library = Library::load("libxencall.so.1")?;
        // SAFETY: the types are those of `xencall.h`.
        unsafe {
            let connection = library.connect("xencall_open", "xen-privcmd")?;
            let descriptor: unsafe extern "C" fn(Connection) -> c_int =
                library.function("xencall_fd")?;
            Ok(Self {
                connection,
                descriptor: descriptor(connection),
                interface,
                call: library.function("xencall1")?,
                call_with_two: library.function("xencall2L")?,
                allocate: library.function("xencall_alloc_buffer")?,
                free: library.function("xencall_free_buffer")?,
            })
        }
    }

    /// A domain's state, if it exists. This does not pause it.
    pub fn domain(&self, id: u16) -> io::Result<Option<DomainInfo>> {
        // SAFETY: the body is this command's, and it names no other memory.
        let info = unsafe { self.domctl(GET_DOMAIN_INFO, id, |_: *mut ()| DomainInfo::default()) };
        match info {
            // Before 4.18, Xen answers for the next domain if there is none of this id.
            Ok((info, ())) => Ok(Some(info).filter(|info| info.id == id)),
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Whether a domain has more frames that Xen backs on demand than Xen has pages left for.
    pub fn is_overcommitted(&self, domain: u16) -> bool {
        let body = |_| PodTarget { domain, ..PodTarget::default() };
        // SAFETY: this is the structure that the call takes.
        let target = unsafe { self.hypercall(HYPERCALL_MEMORY, GET_POD_TARGET, body) };
        target.is_ok_and(|(_, target)| target.unbacked_frames > target.pages_in_reserve)
    }

    /// Makes a hypercall that takes a command and a structure, which is told where it will lie.
    /// Returns the call's value, and the structure as Xen left it.
    ///
    /// # Safety
    ///
    /// The structure must be this command's and name no other memory. Any bytes must be a `T`.
    pub unsafe fn hypercall<T>(
        &self,
        call: c_uint,
        command: u64,
        body: impl FnOnce(*mut T) -> T,
    ) -> io::Result<(u64, T)> {
        // SAFETY: the buffer holds a `T`, and the caller vouches for the rest.
        self.with_buffer(size_of::<T>(), |buffer: *mut T| unsafe {
            buffer.write(body(buffer));
            let value = (self.call_with_two)(self.connection, call, command, buffer as u64);
            Ok((u64::try_from(value).map_err(|_| io::Error::last_os_error())?, buffer.read()))
        })
    }

    /// The highest frame that a domain can have. Those of a PV guest are the machine's.
    pub fn last_frame(&self, domain: u16, is_paravirtualized: bool) -> io::Result<u64> {
        // SAFETY: one call takes a domain's id, and the other nothing.
        self.with_buffer(size_of::<u16>(), |id: *mut u16| unsafe {
            id.write(domain);
            let (command, argument) =
                if is_paravirtualized { (MAXIMUM_RAM_PAGE, 0) } else { (MAXIMUM_GPFN, id as u64) };
            let frame = (self.call_with_two)(self.connection, HYPERCALL_MEMORY, command, argument);
            u64::try_from(frame).map_err(|_| io::Error::last_os_error())
        })
    }

    /// Makes a domctl that has no body, with no lock or allocation, as the child of a fork must.
    ///
    /// # Safety
    ///
    /// The command must take no body.
    pub unsafe fn bare_domctl(&self, command: u32, domain: u16) -> io::Result<()> {
        let mut tries = 0..STACK_TRIES;
        loop {
            let interface = self.interface;
            let request = Request { command, interface, domain, padding: [0; 3], body: 0_u64 };
            let mut exchange = Exchange { request, rest_of_union: [0; 128], answer: () };
            // SAFETY: the exchange outlives the call, and names no other memory.
            if unsafe { (self.call)(self.connection, HYPERCALL_DOMCTL, &raw mut exchange as u64) }
                >= 0
            {
                return Ok(());
            }
            let error = io::Error::last_os_error();
            // Xen cannot fault in a page of the stack that Linux is just moving.
            if error.raw_os_error() != Some(libc::EFAULT) || tries.next().is_none() {
                return Err(error);
            }
        }
    }

    /// Makes a domctl, whose body may name room for an answer. Returns both as Xen left them.
    ///
    /// # Safety
    ///
    /// The body must be this command's and name no other memory. Any bytes must be a `T` and an `A`.
    pub unsafe fn domctl<T, A>(
        &self,
        command: u32,
        domain: u16,
        body: impl FnOnce(*mut A) -> T,
    ) -> io::Result<(T, A)> {
        // SAFETY: the buffer holds an exchange, and the caller vouches for the rest.
        self.with_buffer(size_of::<Exchange<T, A>>(), |buffer: *mut Exchange<T, A>| unsafe {
            let (request, answer) = (&raw mut (*buffer).request, &raw mut (*buffer).answer);
            let (interface, body) = (self.interface, body(answer));
            request.write(Request { command, interface, domain, padding: [0; 3], body });
            match (self.call)(self.connection, HYPERCALL_DOMCTL, buffer as u64) {
                0.. => Ok((request.read().body, answer.read())),
                _ => Err(io::Error::last_os_error()),
            }
        })
    }

    /// Lends zeroed bytes, aligned to 16, that Xen can reach without a fault.
    fn with_buffer<T, R>(
        &self,
        size: usize,
        job: impl FnOnce(*mut T) -> io::Result<R>,
    ) -> io::Result<R> {
        job(self.buffer(size)?.start.cast())
    }

    /// The same, to keep.
    pub fn buffer(&self, size: usize) -> io::Result<Buffer<'_>> {
        let _alone = exclude_fork();
        // SAFETY: the connection is open, and what it gives has this size.
        unsafe {
            let start = (self.allocate)(self.connection, size);
            if start.is_null() {
                return Err(io::Error::last_os_error());
            }
            ptr::write_bytes(start.cast::<u8>(), 0, size);
            Ok(Buffer { control: self, start, size })
        }
    }
}

/// Bytes that Xen can reach without a fault.
pub(super) struct Buffer<'a> {
    control: &'a Control,
    pub start: *mut c_void,
    pub size: usize,
}

// SAFETY: it owns its bytes, and any thread may free them.
unsafe impl Send for Buffer<'_> {}

impl Drop for Buffer<'_> {
    fn drop(&mut self) {
        let _alone = exclude_fork();
        // SAFETY: it came from this connection, and is freed once.
        unsafe { (self.control.free)(self.control.connection, self.start) }
    }
}
