//! The two ways in which RAM reaches this process, and where it lies in the guest.

mod board;
mod file;
mod layout;
mod mapped;
mod remote;
mod sigbus;
mod single;

pub(crate) use board::{Board, pci_hole_starts};
pub(crate) use file::{RamFile, lost_file};
pub(crate) use layout::{GIB, Layout, MIB, Region};
pub(crate) use mapped::RamFiles;
pub(crate) use remote::RemoteRam;

pub(crate) type Memories = Vec<Box<dyn exoscope_memory::PhysicalMemory>>;
