//! Addresses, page tables, and one trait for each thing that a source of guest memory can do.
//!
//! This crate knows no operating system and no hypervisor. It is internal to exoscope, and its
//! interface may change in any release.

mod address;
mod address_space;
mod buffer;
mod chunk;
mod error;
mod glance;
mod page;
mod paging;
mod plan;
mod record;
mod source;
mod trail;
mod view;
pub mod x86_64;

pub use address::{PAGE_SIZE, PhysAddr, VirtAddr};
pub use address_space::AddressSpace;
pub use buffer::{Buffer, Pool};
pub use chunk::{CHUNK_SIZE, Chunk, PageSet, Word};
pub use error::{ReadError, SourceLost};
pub use glance::{Glance, Regions};
pub use page::{Hold, Page};
pub use paging::{
    Architecture, Descent, LeafTable, Mapping, PageTables, Paging, Reach, Residence, Survey,
};
pub use plan::ReadPlan;
pub use record::Record;
pub use source::{
    Access, Account, BatchedMemory, BulkMemory, CpuClocks, CpuTime, MappedMemory, PagedMemory,
    Pause, Paused, PhysicalMemory, Piece, Presence, Refusal, Registers, Run, RunState, SinglePage,
    SinglePages, Source, Succession,
};
pub use view::View;
