//! The hypercalls that breakpoints need. The structures are those of Xen's public `domctl.h`,
//! `memory.h` and `hvm_op.h`.
#![allow(unsafe_code)]

use std::io;

use super::frame::Frame;
use super::{Rights, View};
use crate::xen::control::HYPERCALL_MEMORY;
use crate::xen::host::Xen;
use crate::xen::pause::{PAUSE_DOMAIN, UNPAUSE_DOMAIN};

const MAX_MEMORY: u32 = 11;
const DEBUG: u32 = 54;
const EVENTS: u32 = 56;
const MONITOR: u32 = 77;
const MONITOR_RING: u32 = 2;

const DECREASE_RESERVATION: u64 = 1;
const POPULATE_PHYSMAP: u64 = 6;
const ACCESS: u64 = 21;

const HYPERCALL_HVM: u32 = 34;
const GET_PARAMETER: u64 = 1;
const RING_FRAME: u32 = 28;
const ALTP2M: u64 = 25;

/// `XEN_VM_EVENT_*`.
#[derive(Clone, Copy)]
pub(in crate::xen) enum RingOrder {
    Enable,
    Disable,
    Resume,
    Version,
}

/// `XEN_DOMCTL_MONITOR_EVENT_*`.
#[derive(Clone, Copy)]
pub(in crate::xen) enum Topic {
    Step = 2,
    Breakpoint = 3,
    Unemulated = 10,
}

/// `struct xen_memory_reservation`, with its one frame.
#[repr(C)]
struct Reservation {
    frames: *const u64,
    count: u64,
    order_and_flags: [u32; 2],
    domain: u16,
    frame: u64,
}

/// `struct xen_mem_access_op`.
#[repr(C)]
struct AccessRequest {
    is_query: u8,
    rights: u8,
    domain: u16,
    count: u32,
    frame: u64,
    lists: [u64; 2],
}

/// `struct xen_hvm_altp2m_op`.
#[repr(C)]
struct ViewRequest {
    version: u32,
    command: u32,
    domain: u64,
    body: [u64; 8],
}

/// One domain, over one connection.
#[derive(Clone, Copy)]
pub(in crate::xen) struct Calls {
    pub xen: &'static Xen,
    pub id: u16,
}

impl Calls {
    /// Only for commands whose body is plain numbers.
    fn domctl<T>(self, command: u32, body: T) -> io::Result<T> {
        // SAFETY: no caller's body names memory.
        Ok(unsafe { self.xen.control.domctl(command, self.id, |_: *mut ()| body) }?.0)
    }

    pub fn pause(self) -> io::Result<()> {
        self.domctl(PAUSE_DOMAIN, 0_u64).map(drop)
    }

    pub fn unpause(self) -> io::Result<()> {
        self.domctl(UNPAUSE_DOMAIN, 0_u64).map(drop)
    }

    /// Returns the port, or the version.
    pub fn ring(self, order: RingOrder) -> io::Result<u32> {
        Ok(self.domctl(EVENTS, [order as u32, MONITOR_RING, 0])?[2])
    }

    /// Whether anybody listens to the domain's events.
    pub fn has_ring(self) -> bool {
        self.ring(RingOrder::Resume).is_ok()
    }

    pub fn subscribe(self, topic: Topic, is_on: bool) -> io::Result<()> {
        self.domctl(MONITOR, [u32::from(!is_on), topic as u32]).map(drop)
    }

    pub fn offers(self, topic: Topic) -> io::Result<bool> {
        Ok(self.domctl(MONITOR, [2_u32, 0])?[1] >> topic as u32 & 1 != 0)
    }

    /// Has Xen's emulator do one round of a repeated instruction at a time.
    pub fn emulate_each_round(self) -> io::Result<()> {
        self.domctl(MONITOR, [3_u32, 1]).map(drop)
    }

    pub fn step(self, vcpu: u32, is_on: bool) -> io::Result<()> {
        self.domctl(DEBUG, [is_on.into(), vcpu]).map(drop)
    }

    pub fn set_page_limit(self, pages: u64) -> io::Result<()> {
        self.domctl(MAX_MEMORY, pages * 4).map(drop)
    }

    pub fn ring_frame(self) -> io::Result<u64> {
        self.parameter(RING_FRAME)
    }

    /// One of `HVM_PARAM_*`.
    pub fn parameter(self, index: u32) -> io::Result<u64> {
        let body = |_| [u64::from(index) << 32 | u64::from(self.id), 0];
        // SAFETY: this is `struct xen_hvm_param`.
        Ok(unsafe { self.xen.control.hypercall(HYPERCALL_HVM, GET_PARAMETER, body) }?.1[1])
    }

    pub fn map(self, frame: u64) -> io::Result<Frame> {
        Frame::map(&self.xen.foreign, self.id, frame)
    }

    /// The ring's frame has no page while, or since, somebody has listened.
    pub fn map_or_add(self, frame: u64) -> io::Result<Frame> {
        self.map(frame).or_else(|_| self.add_frame(frame).and_then(|()| self.map(frame)))
    }

    pub fn add_frame(self, frame: u64) -> io::Result<()> {
        self.reserve(POPULATE_PHYSMAP, frame)
    }

    pub fn remove_frame(self, frame: u64) -> io::Result<()> {
        self.reserve(DECREASE_RESERVATION, frame)
    }

    fn reserve(self, command: u64, frame: u64) -> io::Result<()> {
        let body = |place: *mut Reservation| Reservation {
            // SAFETY: only the member's address is taken.
            frames: unsafe { &raw const (*place).frame },
            count: 1,
            order_and_flags: [0; 2],
            domain: self.id,
            frame,
        };
        // SAFETY: the structure is this command's, and names only itself.
        match unsafe { self.xen.control.hypercall(HYPERCALL_MEMORY, command, body) }?.0 {
            1 => Ok(()),
            _ => Err(io::ErrorKind::OutOfMemory.into()),
        }
    }

    /// Whether frames can be given rights, which takes Intel's EPT.
    pub fn has_rights(self) -> bool {
        const DEFAULT: u64 = !0;
        // Xen looks at the processor first, and then for a listener.
        let error = self.access(true, DEFAULT, Rights::All).err();
        error.is_none_or(|error| error.raw_os_error() == Some(libc::ENODEV))
    }

    pub fn set_rights(self, view: View, frame: u64, rights: Rights) -> io::Result<()> {
        match view {
            View::Host => self.access(false, frame, rights),
            _ => self.altp2m(7, [(rights as u64) << 16 | view as u64, frame, 0]).map(drop),
        }
    }

    fn access(self, is_query: bool, frame: u64, rights: Rights) -> io::Result<()> {
        let (is_query, rights, domain) = (is_query.into(), rights as u8, self.id);
        let body = |_| AccessRequest { is_query, rights, domain, count: 1, frame, lists: [0; 2] };
        // SAFETY: the structure is this command's, and these two orders use no list.
        unsafe { self.xen.control.hypercall(HYPERCALL_MEMORY, ACCESS, body) }.map(drop)
    }

    pub fn are_views_on(self) -> io::Result<bool> {
        Ok(self.altp2m(1, [0; 3])? & 0xff != 0)
    }

    /// Switching them off destroys them all.
    pub fn switch_views(self, is_on: bool) -> io::Result<()> {
        self.altp2m(2, [is_on.into(), 0, 0]).map(drop)
    }

    /// Xen numbers them in order, from 1.
    pub fn create_view(self) -> io::Result<()> {
        self.altp2m(4, [(Rights::All as u64) << 16, 0, 0]).map(drop)
    }

    pub fn enter_view(self, view: View) -> io::Result<()> {
        self.altp2m(6, [view as u64, 0, 0]).map(drop)
    }

    /// Puts another frame's page and rights at a frame. With none, it is the host's again.
    pub fn redirect(self, view: View, frame: u64, to: Option<u64>) -> io::Result<()> {
        self.altp2m(8, [view as u64, frame, to.unwrap_or(!0)]).map(drop)
    }

    fn altp2m(self, command: u32, [a, b, c]: [u64; 3]) -> io::Result<u64> {
        let body = [a, b, c, 0, 0, 0, 0, 0];
        let request = |_| ViewRequest { version: 1, command, domain: self.id.into(), body };
        // SAFETY: the structure is this command's, and no caller's body names memory.
        Ok(unsafe { self.xen.control.hypercall(HYPERCALL_HVM, ALTP2M, request) }?.1.body[0])
    }
}
