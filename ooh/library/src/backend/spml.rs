//! Xen's log of dirty frames, which the module turns into addresses.
#![allow(unsafe_code)]

use std::os::fd::AsRawFd;

use rustix::fs::OFlags;
use rustix::ioctl::{NoArg, Opcode, Updater, ioctl, opcode};

use super::Backend;
use super::device::{self, GROUP};
use crate::Changes;
use crate::error::{Error, Result};
use crate::forks::ParentOnly;
use crate::layout::Layout;
use crate::pages::Pages;
use crate::process::Process;

const TRACK: Opcode = opcode::write::<i32>(GROUP, 0x40);
const FETCH: Opcode = opcode::none(GROUP, 0x41);
const RESOLVE: Opcode = opcode::read_write::<Resolution>(GROUP, 0x42);
const TAKE: Opcode = opcode::write::<u64>(GROUP, 0x43);

/// `struct ooh_resolution`.
#[repr(C)]
struct Resolution {
    start: u64,
    end: u64,
    count: u64,
    lapse: u64,
}

pub(super) struct Spml(ParentOnly);

impl Spml {
    pub fn open(process: &Process) -> Result<Self> {
        let device = device::open("ooh")?;
        // To have this file open is the proof that the caller may read the process.
        let memory = process.file("mem", OFlags::RDONLY)?;
        // SAFETY: the request reads one descriptor.
        let tracked = unsafe { ioctl(&device, Updater::<TRACK, _>::new(&mut memory.as_raw_fd())) };
        tracked.map(|()| Self(device)).map_err(device::refusal("ask the module to track"))
    }
}

impl Backend for Spml {
    fn collect(&mut self, layout: &Layout, _is_held: bool) -> Result<Changes> {
        let hull = layout.pages().hull().unwrap_or_default();
        let mut found = Resolution { start: hull.start, end: hull.end, count: 0, lapse: 0 };
        let mut ranges = Vec::<[u64; 2]>::new();
        // SAFETY: each request has its own structure, and the last fills `count` ranges.
        let mut ask = || unsafe {
            ioctl(&self.0, NoArg::<FETCH>::new())?;
            ioctl(&self.0, Updater::<RESOLVE, _>::new(&mut found))?;
            ranges.reserve_exact(found.count as usize);
            ioctl(&self.0, Updater::<TAKE, _>::new(&mut (ranges.as_mut_ptr() as u64)))
                .map(|()| ranges.set_len(found.count as usize))
        };
        ask().map_err(Error::of("ask the module for changes"))?;
        Ok(Changes {
            pages: Pages::from_iter(ranges.into_iter().map(|[start, end]| start..end)),
            lapse: device::lapse(found.lapse),
        })
    }
}
