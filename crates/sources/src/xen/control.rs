//! The control calls that have no stable library: a domain's state, its registers, and its debt of
//! pages.
//!
//! The structures are those of Xen's public `domctl.h` and `memory.h`, which are the same in each
//! known release. Xen itself refuses a domctl that names another version of the interface than its own.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint, c_void};
use std::{io, ptr};

use exoscope_memory::Run;
use exoscope_memory::x86_64::Vcpu;

use super::library::{Connection, Library};
use crate::OpenError;

const HYPERCALL_MEMORY: c_uint = 12;
const GET_POD_TARGET: u64 = 17;
const HYPERCALL_DOMCTL: c_uint = 36;
const GET_DOMAIN_INFO: u32 = 5;
const GET_VCPU_CONTEXT: u32 = 13;

const DYING: u32 = 1 << 0;
const HVM: u32 = 1 << 1;
const SHUT_DOWN: u32 = 1 << 2;
const PAUSED: u32 = 1 << 3;
const BLOCKED: u32 = 1 << 4;
const VCPU_ONLINE: u64 = 1 << 5;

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
    other_counts: [u64; 5],
    cpu_time: u64,
    online_vcpus: u32,
    last_vcpu: u32,
    security_label: u32,
    pub uuid: [u8; 16],
}

/// `struct xen_domctl_vcpucontext`.
#[repr(C)]
struct ContextRequest {
    vcpu: u32,
    into: *mut VcpuContext,
}

/// `struct vcpu_guest_context`. That of a 32-bit PV guest ends before `control`.
#[repr(C)]
struct VcpuContext {
    fpu: [u8; 512],
    flags: u64,
    general_and_tables: [u8; 4464],
    control: [u64; 8],
    rest: [u8; 120],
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
struct Exchange<T> {
    request: Request<T>,
    rest_of_union: [u8; 128],
    context: VcpuContext,
}

const _: () = {
    assert!(std::mem::offset_of!(Request<DomainInfo>, body.cpu_time) == 72);
    assert!(std::mem::offset_of!(Request<DomainInfo>, body.uuid) == 92);
    assert!(std::mem::offset_of!(VcpuContext, control) == 4984 && size_of::<VcpuContext>() == 5168);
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
    interface: u32,
    call: unsafe extern "C" fn(Connection, c_uint, u64) -> c_int,
    call_with_two: unsafe extern "C" fn(Connection, c_uint, u64, u64) -> c_int,
    allocate: unsafe extern "C" fn(Connection, usize) -> *mut c_void,
    free: unsafe extern "C" fn(Connection, *mut c_void),
}

impl Control {
    pub fn open(interface: u32) -> Result<Self, OpenError> {
        let library = Library::load("libxencall.so.1")?;
        // SAFETY: the types are those of `xencall.h`.
        unsafe {
            Ok(Self {
                interface,
                call: library.function("xencall1")?,
                call_with_two: library.function("xencall2")?,
                allocate: library.function("xencall_alloc_buffer")?,
                free: library.function("xencall_free_buffer")?,
                connection: library.connect("xencall_open")?,
            })
        }
    }

    /// A domain's state, if it exists. This does not pause it.
    pub fn domain(&self, id: u16) -> io::Result<Option<DomainInfo>> {
        // SAFETY: the body is this command's, and it names no other memory.
        let info = unsafe {
            self.exchange(GET_DOMAIN_INFO, id, SMALL, |_| (), |exchange| (*exchange).request.body)
        };
        match info {
            // Before 4.18, Xen answers for the next domain if there is none of this id.
            Ok(info) => Ok(Some(info).filter(|info: &DomainInfo| info.id == id)),
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The registers of a vCPU that is online, which is paused while they are read.
    pub fn vcpu(&self, id: u16, vcpu: u32) -> Option<Vcpu> {
        // SAFETY: the body is this command's, and the context that it names is in the same buffer.
        let (flags, [cr0, _, _, cr3, cr4, ..]) = unsafe {
            self.exchange(
                GET_VCPU_CONTEXT,
                id,
                size_of::<Exchange<ContextRequest>>(),
                |exchange| {
                    (*exchange).request.body =
                        ContextRequest { vcpu, into: &raw mut (*exchange).context };
                },
                |exchange| ((*exchange).context.flags, (*exchange).context.control),
            )
        }
        .ok()?;
        (flags & VCPU_ONLINE != 0).then_some(Vcpu { cr0, cr3, cr4 })
    }

    /// Whether a domain has more frames that Xen backs on demand than Xen has pages left for.
    pub fn is_overcommitted(&self, domain: u16) -> bool {
        // SAFETY: the buffer holds the structure that this call takes.
        let target = self.with_buffer(size_of::<PodTarget>(), |target: *mut PodTarget| unsafe {
            target.write(PodTarget { domain, ..PodTarget::default() });
            let status = (self.call_with_two)(
                self.connection,
                HYPERCALL_MEMORY,
                GET_POD_TARGET,
                target as u64,
            );
            Ok((status >= 0).then(|| target.read()))
        });
        target.ok().flatten().is_some_and(|target| target.unbacked_frames > target.pages_in_reserve)
    }

    /// Makes a domctl, of which `size` bytes hold all that the command uses.
    unsafe fn exchange<T, R>(
        &self,
        command: u32,
        domain: u16,
        size: usize,
        fill: impl FnOnce(*mut Exchange<T>),
        read: impl FnOnce(*const Exchange<T>) -> R,
    ) -> io::Result<R> {
        // SAFETY: the caller has made the buffer large enough.
        self.with_buffer(size, |buffer: *mut Exchange<T>| unsafe {
            (*buffer).request.command = command;
            (*buffer).request.interface = self.interface;
            (*buffer).request.domain = domain;
            fill(buffer);
            match (self.call)(self.connection, HYPERCALL_DOMCTL, buffer as u64) {
                0.. => Ok(read(buffer)),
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
        // SAFETY: the buffer has this size, and is freed once.
        unsafe {
            let buffer = (self.allocate)(self.connection, size);
            if buffer.is_null() {
                return Err(io::Error::last_os_error());
            }
            ptr::write_bytes(buffer.cast::<u8>(), 0, size);
            let result = job(buffer.cast());
            (self.free)(self.connection, buffer);
            result
        }
    }
}

/// A call with no context. The library keeps buffers of one page, and maps larger ones each time.
const SMALL: usize = std::mem::offset_of!(Exchange<DomainInfo>, context);
