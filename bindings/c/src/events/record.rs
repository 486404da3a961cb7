//! `vmi_event_t`, which the program owns.

use std::ffi::c_void;
use std::ptr::NonNull;

use crate::failure::{Failure, Outcome, Status};
use crate::handles::Handle;
use crate::pointers::null;

pub const VERSION: u32 = 9;
pub const MEMORY: u16 = 1;
pub const STEP: u16 = 3;
pub const INTERRUPT: u16 = 4;
pub const INT3: u8 = 1;

pub const NO_ACCESS: u8 = 1 << 0;
pub const READ: u8 = 1 << 1;
pub const WRITE: u8 = 1 << 2;
pub const EXECUTE: u8 = 1 << 3;

pub type Callback = extern "C" fn(Handle, *mut Record) -> u32;
pub type Free = extern "C" fn(*mut Record, Status);

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Record {
    pub version: u32,
    pub kind: u16,
    pub views: [u16; 5],
    data: *mut c_void,
    pub callback: Option<Callback>,
    pub vcpu: u32,
    pub page_mode: u32,
    pub body: Body,
    /// The registers, which a callback may replace by bytes for the emulator.
    pub attachment: *mut c_void,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub union Body {
    pub memory: Memory,
    pub step: Step,
    pub interrupt: Interrupt,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Memory {
    pub frame: u64,
    pub is_generic: u8,
    pub wanted: u8,
    pub found: u8,
    pub is_table_walk: u8,
    pub has_address: u8,
    pub address: u64,
    pub offset: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Step {
    pub vcpus: u32,
    pub is_on: u8,
    pub site: Site,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Interrupt {
    pub kind: u8,
    _padding: [u8; 7],
    pub len: u32,
    pub reinject: i8,
    pub site: Site,
    _rest: u16,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Site {
    pub address: u64,
    pub frame: u64,
    pub offset: u64,
}

/// `emul_read_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ReadData {
    pub len: u32,
    pub is_kept: u8,
    _padding: [u8; 3],
    pub bytes: [u8; 256],
}

/// `emul_insn_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Instruction {
    pub is_kept: u8,
    _padding: [u8; 7],
    pub bytes: [u8; 16],
}

const _: () = assert!(size_of::<Record>() == 96);

/// A record that stays valid for as long as it is registered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Event(NonNull<Record>);

unsafe impl Send for Event {}

impl Event {
    pub fn new(record: *mut Record) -> Outcome<Self> {
        NonNull::new(record).map(Self).ok_or_else(null)
    }

    /// One that may be registered.
    pub fn checked(record: *mut Record) -> Outcome<Self> {
        let event = Self::new(record)?;
        match event.get() {
            Record { callback: None, .. } => Err(Failure::loud("the event has no callback")),
            Record { version: VERSION, .. } => Ok(event),
            Record { version, .. } => {
                Err(Failure::loud(format!("the event has version {version}, and not {VERSION}")))
            }
        }
    }

    pub fn as_ptr(self) -> *mut Record {
        self.0.as_ptr()
    }

    pub fn get(self) -> Record {
        unsafe { self.0.read() }
    }

    pub fn change(mut self, change: impl FnOnce(&mut Record)) {
        change(unsafe { self.0.as_mut() });
    }

    pub fn memory(self) -> Memory {
        unsafe { self.get().body.memory }
    }

    pub fn step(self) -> Step {
        unsafe { self.get().body.step }
    }

    pub fn interrupt(self) -> Interrupt {
        unsafe { self.get().body.interrupt }
    }
}
