use serde::{Deserialize, Serialize};

use crate::{PhysAddr, VirtAddr};

/// Why some bytes could not be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum ReadError {
    /// The page tables map nothing at this address.
    #[error("nothing is mapped at {0}")]
    Unmapped(VirtAddr),
    /// The source has no memory at this address.
    #[error("there is no memory at physical address {0}")]
    Absent(PhysAddr),
}

/// The source can no longer be read, and what was last read from it means nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[error("{0}")]
pub struct SourceLost(pub String);
