//! Xen's log-dirty mode, which uses the processor's page-modification log where there is one.
//! A domain has one log, and Xen does not record who switched it on.
#![allow(unsafe_code)]

use std::ops::Range;
use std::{io, ptr, slice};

use exoscope_memory::PAGE_SIZE;

use super::Lookout;
use super::control::Buffer;
use super::domain::Domain;
use super::host::Xen;
use super::monitor::calls::Calls;
use super::monitor::channel::DeviceModel;
use crate::OpenError;

const SHADOW_OPERATION: u32 = 10;
const OFF: u32 = 0;
const ON: u32 = 2;
const CLEAN: u32 = 11;
const PEEK: u32 = 12;
const IDENTITY_TABLE: u32 = 12;

/// A guest chooses its highest frame, and with it the size of the bitmap. This much lies above four
/// times its RAM, for devices.
const ROOM_FOR_DEVICES: u64 = (64 << 30) / PAGE_SIZE;

/// `struct xen_domctl_shadow_op`.
#[repr(C)]
struct Operation {
    order: u32,
    mode_and_size: [u32; 2],
    bitmap: *mut u64,
    frames: u64,
    faults: u32,
    dirty: u32,
}

/// The log of one PVH or HVM domain.
pub struct DirtyLog {
    domain: Domain,
    device_model: DeviceModel,
    bitmap: Option<Buffer<'static>>,
}

/// What the log held.
pub struct LogReading<'a> {
    /// A bit for each frame.
    pub words: &'a [u64],
    /// How many bits Xen has set since the log was last emptied. Switching the log off drops the
    /// bits, but not this count.
    pub count: u64,
}

impl DirtyLog {
    /// Touches nothing yet.
    pub fn open(id: u16) -> Result<Self, OpenError> {
        let domain = Domain::open(Xen::get()?, id)?;
        if domain.info().is_paravirtualized() {
            return Err(OpenError::unusable("it is a PV guest", "run it as PVH or HVM"));
        }
        Ok(Self { domain, device_model: DeviceModel::open()?, bitmap: None })
    }

    /// Whether the domain has gone.
    pub fn has_ended(&self) -> bool {
        self.domain.check().is_err()
    }

    /// Whether it has other views of its memory, with which the log would crash it.
    pub fn has_views(&self) -> bool {
        self.calls().are_views_on().unwrap_or(false)
    }

    /// Looks out for its migration.
    pub fn lookout(&self) -> Lookout {
        Lookout::new(self.domain.id)
    }

    /// A frame that the domain has, and that nothing writes once it is built.
    pub fn idle_frame(&self) -> io::Result<u64> {
        Ok(self.calls().parameter(IDENTITY_TABLE)? / PAGE_SIZE)
    }

    /// Switching it on fails if it is on, or if the domain has a PCI device of the host's.
    pub fn switch(&self, is_on: bool) -> io::Result<()> {
        self.operate(if is_on { ON } else { OFF }, ptr::null_mut(), 0).map(drop)
    }

    /// Pauses the domain for a moment. A log that is off reads as empty.
    pub fn read(&mut self, and_empty: bool) -> io::Result<LogReading<'_>> {
        let (frames, control) = (self.last_frame()? + 1, &self.domain.xen.control);
        let words = frames.div_ceil(64) as usize;
        let bitmap = match self.bitmap.take() {
            Some(bitmap) if bitmap.size >= words * 8 => bitmap,
            _ if frames > 4 * self.domain.info().page_limit + ROOM_FOR_DEVICES => {
                return Err(io::Error::other("the guest has mapped a frame far above its RAM"));
            }
            _ => control.buffer(words * 8)?,
        };
        let start = self.bitmap.insert(bitmap).start.cast();
        let count = self.operate(if and_empty { CLEAN } else { PEEK }, start, words as u64 * 64)?;
        // SAFETY: the buffer has this many words, and stays untouched while it is borrowed.
        Ok(LogReading { words: unsafe { slice::from_raw_parts(start, words) }, count })
    }

    /// Enters frames in the log, if it is on.
    pub fn mark(&self, frames: Range<u64>) -> io::Result<()> {
        // Xen refuses a range that holds the very last frame.
        let mark = |end: u64| match u32::try_from(end.saturating_sub(frames.start)) {
            Ok(0) => Ok(()),
            count => self.device_model.mark_changed(
                self.domain.id,
                frames.start,
                count.map_err(io::Error::other)?,
            ),
        };
        mark(frames.end).or_else(|_| mark(frames.end.min(self.last_frame()?)))
    }

    fn last_frame(&self) -> io::Result<u64> {
        self.domain.xen.control.last_frame(self.domain.id, false)
    }

    fn calls(&self) -> Calls {
        Calls { xen: self.domain.xen, id: self.domain.id }
    }

    fn operate(&self, order: u32, bitmap: *mut u64, frames: u64) -> io::Result<u64> {
        let body = |_: *mut ()| Operation {
            order,
            mode_and_size: [0; 2],
            bitmap,
            frames,
            faults: 0,
            dirty: 0,
        };
        // SAFETY: the body is this command's, and its bitmap has a bit for each of the frames.
        let (answer, ()) =
            unsafe { self.domain.xen.control.domctl(SHADOW_OPERATION, self.domain.id, body) }?;
        Ok(answer.dirty.into())
    }
}
