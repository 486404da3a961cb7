//! Lends a source to a process that has no right to open it.
//!
//! RAM in files goes over as read-only descriptors. Any other is read on request, a batch at a time,
//! into a window that both processes map. A borrower can ask about its own guest, and can change nothing.

mod borrower;
mod lender;
mod seat;

use std::ops::Range;

use exoscope_memory::{Account, PhysAddr, Piece, SourceLost};
use serde::{Deserialize, Serialize};

pub use self::borrower::Borrower;
pub use self::lender::{Lender, Lent};
use crate::ram::Layout;

/// Room for the longest slice of code.
const WINDOW: usize = 256 << 10;

#[derive(Serialize, Deserialize)]
struct Request {
    loan: u32,
    ask: Ask,
    /// The processor that the borrower keeps to for now.
    cpu: Option<usize>,
}

#[derive(Serialize, Deserialize)]
enum Ask {
    /// Gives the terms of a new loan of the same machine.
    Open,
    /// The same, of the machine that has taken its place.
    Successor,
    Return,
    Vcpus,
    Run,
    CpuTimes,
    Presence,
    Patches,
    Survey,
    Bulk(PhysAddr, usize),
    /// Of one layout.
    Memory(usize, Fetch),
}

#[derive(Debug, Serialize, Deserialize)]
enum Fetch {
    Size,
    Populated(Range<PhysAddr>),
    Read { at: PhysAddr, len: usize, is_often: bool },
    Batch(Vec<Piece>),
}

/// The answer to a [`Fetch`], with the source's health after it.
type Fetched<T> = (T, Result<(), SourceLost>);

/// What a borrower is told of a source. The descriptors that come with it are the window, then any
/// files, then the folder of breakpoints' records if it needs that.
#[derive(Serialize, Deserialize)]
struct Terms {
    loan: u32,
    name: String,
    uuid: Option<String>,
    description: String,
    is_paravirtualized: bool,
    account: Account,
    ram: Ram,
    /// If it gives registers, whether that pauses a vCPU.
    registers_pause: Option<bool>,
    has_run_state: bool,
    has_cpu_clocks: bool,
    has_bulk: bool,
    has_presence: bool,
    has_succession: bool,
}

#[derive(Serialize, Deserialize)]
enum Ram {
    Files {
        count: usize,
        layouts: Vec<Layout>,
    },
    /// The ranges of each layout.
    OnRequest(Vec<Vec<Range<PhysAddr>>>),
}
